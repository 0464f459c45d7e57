package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// add gives a pod an interface, or leaves nothing behind.
func (a *Agent) add(ctx context.Context, request *api.Request, namespace *os.File) (_ *attachment, err error) {
	network, id := request.Network, request.Key.ID()
	mac, err := wishedMAC(request.MAC)
	if err = errors.Join(err, a.checkSource(network)); err != nil {
		return nil, err
	}
	unlock, err := a.attachmentLocks.lock(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if a.attachment(id) != nil {
		return nil, api.Errorf(api.CodeInterfaceExists, "the container has %q on the network %q already: call DEL first", request.Key.IfName, network.Name)
	}

	var steps undo.Stack
	defer steps.UnwindOnError(&err)
	// A pod that may not use a partition must not make the node join it either.
	if key, err := a.choose(network); err == nil {
		if err := a.permit(request, key); err != nil {
			return nil, err
		}
	}
	site, err := a.enter(ctx, network)
	if err != nil {
		return nil, err
	}
	steps.Push(func() error { a.leave(site); return a.closeIfIdle(site) })
	if err := a.permit(request, site.key); err != nil { // the port may only now have come up
		return nil, err
	}

	made := &attachment{record{Key: request.Key, Pod: request.Pod, Network: network, Partition: site.key}, site}
	prefixes, err := a.claimAddresses(ctx, made, request.Addresses)
	if err != nil {
		return nil, a.nameHolder(site, err)
	}
	steps.Push(func() error { site.book.free(prefixes...); return nil })
	made.layOut(request, prefixes)

	steps.Push(func() error { return site.countPromiscuous(network, -1) })
	if err := site.countPromiscuous(network, +1); err != nil {
		return nil, err
	}

	a.attaching.RLock()
	defer a.attaching.RUnlock()
	made.Link, err = site.plumbing.Attach(ctx, partition.Request{
		Netns: namespace, IfName: request.Key.IfName, Routed: network.Attach == api.Routed, MAC: mac, MTU: network.MTU,
		Addresses: prefixes, Routes: kernelRoutes(made.Routes), Allowed: network.AllowedAddresses, Ethernet: ethernetOf(network),
	})
	if errors.Is(err, partition.ErrInUse) {
		return nil, api.Typed(err, api.CodeInterfaceExists)
	} else if err != nil {
		return nil, err
	}
	steps.Push(func() error { return site.plumbing.Detach(made.Link) })
	if err := a.records.write(made.record); err != nil {
		return nil, api.Typed(err, types.ErrIOFailure)
	}
	a.register(made)
	a.logFor(made.Key, made.Pod).WithField("addresses", fmt.Sprint(prefixes)).Info("Attached")
	return made, nil
}

func wishedMAC(text string) (mac ipoib.MAC, err error) {
	if text == "" {
		return mac, nil
	}
	parsed, err := net.ParseMAC(text)
	if err != nil || len(parsed) != len(mac) {
		return mac, api.Invalid("mac", text, "write an Ethernet address")
	}
	return ipoib.MAC(parsed), nil
}

// claimAddresses gets the pod's addresses, and the node's first if it is to route.
func (a *Agent) claimAddresses(ctx context.Context, made *attachment, wishes []api.Address) ([]netip.Prefix, error) {
	network, book := made.Network, made.site.book
	if network.Addressing != api.BuiltIn {
		return book.claim(ctx, prefixesOf(wishes), nil, network.ProbeWindow)
	}
	plan, err := a.planFor(ctx, made.site, network)
	if err != nil {
		return nil, err
	}
	named, stocks, err := plan.placeWishes(wishes, network, book.blocks(plan))
	if err != nil {
		return nil, err
	}
	if network.Attach == api.Routed {
		if made.Router, err = a.route(ctx, made.site, network, plan); err != nil {
			return nil, err
		}
	}
	return book.claim(ctx, named, stocks, network.ProbeWindow)
}

// nameHolder adds to a refusal the pod on this node that has the address.
func (a *Agent) nameHolder(s *site, err error) error {
	if taken, found := errors.AsType[takenError](err); found {
		for _, other := range a.allAttachments() {
			if other.site == s && slices.Contains(api.IPs(other.Addresses), taken.addr) {
				return fmt.Errorf("%w, by %q on the network %q", err, podName(other.Key, other.Pod), other.Key.Network)
			}
		}
	}
	return err
}

// layOut fills in the pod's addresses, gateways and routes.
func (at *attachment) layOut(request *api.Request, prefixes []netip.Prefix) {
	for _, prefix := range prefixes {
		address := api.Address{Prefix: prefix, Gateway: gatewayFor(prefix.Addr(), at.Router)}
		if i := slices.Index(api.IPs(request.Addresses), prefix.Addr()); i >= 0 && at.Network.Addressing == api.Delegated {
			address.Gateway = request.Addresses[i].Gateway
		}
		at.Addresses = append(at.Addresses, address)
	}
	if at.Network.Attach == api.Routed {
		at.Routes = routedPodRoutes(at.Network.Routes, at.Router)
	} else {
		at.Routes = bridgedPodRoutes(request)
	}
}

func (at *attachment) result() *api.Attachment {
	link := at.Link
	result := &api.Attachment{Interface: api.Interface{Name: link.IfName, MAC: link.MAC, MTU: link.MTU}, Addresses: at.Addresses, Routes: at.Routes}
	if link.Routed {
		result.Host = &api.Interface{Name: link.Link, MAC: link.LinkMAC, MTU: link.MTU}
	}
	return result
}

func prefixesOf(addresses []api.Address) []netip.Prefix {
	prefixes := make([]netip.Prefix, len(addresses))
	for i, address := range addresses {
		prefixes[i] = address.Prefix
	}
	return prefixes
}
