package partition

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

// A Route is one entry for a pod's or the node's routing table.
type Route struct {
	Dst netip.Prefix `json:"dst"`
	// Via is the next hop. Without one, a bridged pod's route is on the link and a
	// routed pod's goes through the node.
	Via      netip.Addr `json:"via,omitzero"`
	MTU      int        `json:"mtu,omitempty"`
	AdvMSS   int        `json:"advmss,omitempty"`
	Priority int        `json:"priority,omitempty"`
	Table    int        `json:"table,omitempty"`
	Scope    int        `json:"scope,omitempty"`
}

func (r Route) on(index int) *netlink.Route {
	route := &netlink.Route{
		LinkIndex: index, Dst: netdev.IPNet(r.Dst.Masked()), Gw: r.Via.AsSlice(),
		MTU: r.MTU, AdvMSS: r.AdvMSS, Priority: r.Priority, Table: r.Table, Scope: netlink.Scope(r.Scope),
	}
	if !r.Via.IsValid() && r.Scope == 0 {
		route.Scope = netlink.SCOPE_LINK
	}
	return route
}

// A farEnd is the interface of a host on the partition: a pod's, or the node's.
type farEnd struct {
	*netdev.Namespace
	index int
	name  string
}

// raise brings the interface up, and waits until both ends of its veth transmit.
func (f farEnd) raise(ctx context.Context, nearSide *netdev.Namespace, near int, autoconfigure bool) error {
	if !autoconfigure {
		// An address made from a router's advertisement would not pass the source filter.
		if err := f.Set(netdev.Sysctls{"ipv6/conf/" + f.name + "/accept_ra": "0"}); err != nil {
			return err
		}
	}
	if err := f.NoLinkLocal(f.index); err != nil {
		return err
	}
	if err := f.Raise(f.index); err != nil {
		return fmt.Errorf("bring up %q: %w", f.name, err)
	}
	return errors.Join(nearSide.AwaitCarrier(ctx, near), f.AwaitCarrier(ctx, f.index))
}

// addAddresses returns linkLocal, or the zero address if the interface has no IPv6
// and was not meant to.
func (f farEnd) addAddresses(ctx context.Context, addresses []netip.Prefix, linkLocal netip.Addr, onLink bool) (netip.Addr, error) {
	_, needsIPv6 := firstIPv6(addresses)
	err := f.AddAddress(f.index, netip.PrefixFrom(linkLocal, 64), true)
	if needsIPv6 && errors.Is(err, unix.EACCES) { // some runtimes disable IPv6 in new pods
		if err = f.Set(netdev.Sysctls{"ipv6/conf/" + f.name + "/disable_ipv6": "0"}); err == nil {
			err = f.AddAddress(f.index, netip.PrefixFrom(linkLocal, 64), true)
		}
	}
	added := addrsOf(addresses)
	switch {
	case err == nil:
		added = append(added, linkLocal)
	case !needsIPv6 && netdev.LacksIPv6(err):
		linkLocal = netip.Addr{}
	default:
		return netip.Addr{}, fmt.Errorf("IPv6 on %q: %w", f.name, err)
	}
	for _, address := range addresses {
		if err := f.AddAddress(f.index, address, onLink); err != nil {
			return netip.Addr{}, err
		}
	}
	for _, addr := range added {
		if err := f.AwaitLocal(ctx, f.index, addr); err != nil {
			return netip.Addr{}, err
		}
	}
	return linkLocal, nil
}

// addRoutes puts routes after any that another interface has to the same places.
func (f farEnd) addRoutes(routes []Route) error {
	for _, route := range routes {
		if err := f.RouteAppend(route.on(f.index)); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("%w: the kernel refuses the route to %s (gateway %v): %w: a gateway must be in the subnet of one of the pod's addresses", ErrInvalid, route.Dst, route.Via, err)
		}
	}
	return nil
}
