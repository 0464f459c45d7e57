package main

import (
	"encoding/json"
	"io"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/ib-cni/ib-cni/pkg/api"
)

// previousResult returns the result of the chain so far, which may be empty. Every
// version that we speak decodes as the current one.
func previousResult(config *api.Config) (*current.Result, error) {
	result := new(current.Result)
	if err := config.PrevResult(result); err != nil {
		return nil, err
	}
	if slices.Contains(result.Interfaces, nil) || slices.Contains(result.IPs, nil) || slices.Contains(result.Routes, nil) {
		return nil, api.Errorf(types.ErrDecodingFailure, `"prevResult" has a null entry`)
	}
	result.CNIVersion = current.ImplementedSpecVersion
	return result, nil
}

// extend adds an attachment to a result.
func extend(result *current.Result, made *api.Attachment, sandbox string, dns types.DNS) {
	if host := made.Host; host != nil {
		result.Interfaces = append(result.Interfaces, &current.Interface{Name: host.Name, Mac: host.MAC, Mtu: host.MTU})
	}
	pod, index := made.Interface, len(result.Interfaces)
	result.Interfaces = append(result.Interfaces, &current.Interface{Name: pod.Name, Mac: pod.MAC, Mtu: pod.MTU, Sandbox: sandbox})
	for _, address := range made.Addresses {
		result.IPs = append(result.IPs, &current.IPConfig{Interface: &index, Address: ipNet(address.Prefix), Gateway: address.Gateway.AsSlice()})
	}
	for _, route := range made.Routes {
		result.Routes = append(result.Routes, &types.Route{
			Dst: ipNet(route.Dst), GW: route.Gateway.AsSlice(),
			MTU: route.MTU, AdvMSS: route.AdvMSS, Priority: route.Priority, Table: route.Table, Scope: route.Scope,
		})
	}
	if !dns.IsEmpty() {
		result.DNS = dns
	}
}

// rehearse reads and prints a made-up answer. A new process is slow at that the first
// time, which is better spent while the agent works.
func rehearse() {
	var response api.Response
	result := new(current.Result)
	_ = json.Unmarshal([]byte(`{"attachment": {"interface": {}, "addresses": [{"address": "192.0.2.1/24"}]}}`), &response)
	extend(result, response.Attachment, "", types.DNS{})
	_ = result.PrintTo(io.Discard)
}

func ipNet(prefix netip.Prefix) net.IPNet {
	return net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}

// listedAddresses returns those that prevResult gives our interface.
func listedAddresses(config *api.Config, args *skel.CmdArgs) (addresses []api.Address, err error) {
	var result struct {
		Interfaces []current.Interface
		IPs        []struct {
			api.Address
			Interface *int
		}
	}
	if err := config.PrevResult(&result); err != nil {
		return nil, err
	}
	index := slices.IndexFunc(result.Interfaces, func(link current.Interface) bool { return link.Name == args.IfName && link.Sandbox != "" })
	if index < 0 {
		return nil, api.Errorf(types.ErrInvalidNetworkConfig, `"prevResult" does not list the interface %q: CHECK needs the result of ADD`, args.IfName)
	}
	for _, ip := range result.IPs {
		if ip.Interface != nil && *ip.Interface == index {
			addresses = append(addresses, ip.Address)
		}
	}
	return addresses, nil
}
