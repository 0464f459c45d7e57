// Package api is what the plugin and the agent have in common: the network config,
// the socket's messages and the client. The plugin starts anew for every call, so
// nothing that is slow to initialise may be imported here.
package api

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A Network is a checked network config, with its defaults filled in.
type Network struct {
	Name string `json:"name"`

	PKey   ib.PKey `json:"pkey,omitzero"` // zero if Master gives it
	Master string  `json:"master,omitempty"`
	Device string  `json:"device,omitempty"`
	Port   uint8   `json:"port,omitempty"` // of Device; zero for any

	Attach      Attach `json:"attach"`
	Mode        Mode   `json:"mode"`
	MTU         int    `json:"mtu,omitempty"` // zero for the broadcast group's
	Promiscuous bool   `json:"promiscuous,omitempty"`
	IPMasq      bool   `json:"ipMasq,omitempty"`

	EoIB            bool           `json:"eoib,omitempty"` // the link, in place of IPoIB
	AllowedMACs     []ether.Prefix `json:"allowedMACs,omitempty"`
	AllowDHCPServer bool           `json:"allowDHCPServer,omitempty"`

	Addressing       Addressing     `json:"addressing"`
	Subnets          []netip.Prefix `json:"subnets,omitempty"`
	Ranges           []netip.Prefix `json:"ranges,omitempty"`
	Exclude          []netip.Prefix `json:"exclude,omitempty"`
	Routes           []Route        `json:"routes,omitempty"`
	AllowedAddresses []netip.Prefix `json:"allowedAddresses,omitempty"`
	ProbeWindow      time.Duration  `json:"probeWindow"`
}

// Excluded returns what only a pod that asks for it is given: Exclude, and the
// gateways of Routes.
func (n *Network) Excluded() []netip.Prefix {
	excluded := slices.Clone(n.Exclude)
	for _, route := range n.Routes {
		if route.Gateway.IsValid() {
			excluded = append(excluded, netip.PrefixFrom(route.Gateway, route.Gateway.BitLen()))
		}
	}
	return excluded
}

// Attach says where a pod's veth ends.
type Attach string

// The ways to attach.
const (
	Bridged Attach = "bridged"
	Routed  Attach = "routed"
)

// Mode says which transports a partition may use.
type Mode string

// The modes.
const (
	Auto     Mode = "auto"
	Datagram Mode = "datagram"
)

// Addressing says who chooses pods' addresses.
type Addressing string

// The choosers.
const (
	BuiltIn   Addressing = "built-in"
	Delegated Addressing = "delegated"
	ByPod     Addressing = "none"
)

// A Route is encoded as in a CNI result.
type Route struct {
	Dst      netip.Prefix `json:"dst"`
	Gateway  netip.Addr   `json:"gw,omitzero"`
	MTU      int          `json:"mtu,omitempty"`
	AdvMSS   int          `json:"advmss,omitempty"`
	Priority int          `json:"priority,omitempty"`
	Table    *int         `json:"table,omitempty"`
	Scope    *int         `json:"scope,omitempty"`
}

// An Address is encoded as in a CNI result. One that a pod asks for without a
// prefix length has that of a single host.
type Address struct {
	Prefix  netip.Prefix `json:"address"`
	Gateway netip.Addr   `json:"gateway,omitzero"`
}
