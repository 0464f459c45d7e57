package partition

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

// routeProtocol marks the routes that SetRoutes owns. No routing daemon has it.
const routeProtocol = 73

// A Router makes the node a host on the partition that routes for its pods.
type Router struct {
	// Addresses are the node's, one per family, each with the length of the whole
	// network's subnet. They are routed pods' gateways, and have been claimed.
	Addresses []netip.Prefix `json:"addresses"`
	MTU       int            `json:"mtu,omitempty"` // zero for the partition's
	// Masquerade hides pods behind the node when they leave the subnets.
	Masquerade bool `json:"masquerade,omitempty"`
}

// A router is the node's place on the bridge.
type router struct {
	Router
	link      farEnd
	port      int // the index of link's other end
	mac       ipoib.MAC
	linkLocal netip.Addr
	routes    []Route
	stale     bool // somebody deleted the link
}

func (r *router) addresses() []netip.Addr {
	if r.linkLocal.IsValid() {
		return append(addrsOf(r.Addresses), r.linkLocal)
	}
	return addrsOf(r.Addresses)
}

// nodeLinkName is that of the node's interface on the partition.
func (p *Partition) nodeLinkName() string { return fmt.Sprintf("ibcni%04x", uint16(p.key.PKey)) }

// SetRouter joins the node to the partition, or brings that up to date. It is cheap
// when nothing changes. A node has one routed partition, without bridged pods.
func (p *Partition) SetRouter(config Router) error {
	if len(config.Addresses) == 0 {
		return fmt.Errorf("%w: a routed network needs an address for the node", ErrInvalid)
	}
	p.mu.Lock()
	if err := p.enter(); err != nil {
		p.mu.Unlock()
		return err
	}
	defer p.busy.Done()
	wasRouted := p.routed != nil
	err := p.setRouter(config)
	failed := p.routed
	if err == nil || wasRouted {
		p.mu.Unlock()
		return err
	}
	// The watchers wait for the lock, so they are closed without it.
	err = errors.Join(err, p.removeRouter())
	p.routed, p.router = nil, nil
	p.mu.Unlock()
	defer p.manager.leaveHost(p)
	if failed == nil {
		return err
	}
	return errors.Join(err, failed.watchers.Unwind(), failed.filter.Close())
}

func (p *Partition) setRouter(config Router) error {
	old := p.router
	if old != nil && !old.stale && old.MTU == config.MTU && old.Masquerade == config.Masquerade && slices.Equal(old.Addresses, config.Addresses) {
		return nil
	}
	if len(p.macs) > 0 {
		return fmt.Errorf("%w: partition %s has bridged pods, so it takes no routed network: use another pkey", ErrInvalid, p.key.PKey)
	}
	for _, addr := range addrsOf(config.Addresses) {
		if err := p.checkFree(addr); err != nil {
			return err
		}
	}
	if err := p.manager.enterHost(p); err != nil {
		return err
	}
	config.Addresses = slices.Clone(config.Addresses)
	r := &router{Router: config}
	if old != nil {
		r.routes = old.routes
	}
	// The node's link comes before the host's filters and goes after them: by it, the
	// successor of a killed agent knows that they are there.
	if err := p.joinBridge(r); err != nil {
		return err
	}
	if p.routed == nil {
		if err := p.openRoutedSide(nil); err != nil {
			return err
		}
	}
	if err := errors.Join(p.isolate(), p.addressNode(r)); err != nil {
		return err
	}
	var hidden []netip.Prefix
	if config.Masquerade {
		hidden = config.Addresses
	}
	if err := p.routed.filter.Masquerade(hidden, r.link.name); err != nil {
		return err
	}
	p.router = r
	if old != nil {
		for _, addr := range old.addresses() {
			if !p.isAssigned(addr) {
				p.release(addr)
			}
		}
	}
	p.restoreAddresses()
	if r.routes == nil { // those of an earlier agent stay until SetRoutes
		return nil
	}
	return r.syncRoutes()
}

// joinBridge makes the node's veth, or finds the one that is there.
func (p *Partition) joinBridge(r *router) error {
	host, name := p.manager.host, p.nodeLinkName()
	link, err := host.LinkByName(name)
	if err == nil && !p.bridge.hasNode() { // it leads to a namespace that lost its pin
		link, err = nil, host.Remove(link.Attrs().Index)
	}
	if err != nil && !netdev.IsMissing(err) {
		return err
	}
	wish := r.MTU
	if link != nil && p.instance == nil {
		wish = cmp.Or(wish, link.Attrs().MTU)
	}
	mtu, err := p.mtuFor(wish, r.Addresses)
	if err != nil {
		return err
	}
	if link == nil {
		mac := ipoib.RandomMAC()
		if _, err := p.bridge.addPort(nodeName, netdev.End{Name: name, MAC: mac[:], MTU: mtu}, host); err != nil {
			return err
		}
		if link, err = host.LinkByName(name); err != nil {
			return err
		}
	}
	r.link = farEnd{Namespace: host, index: link.Attrs().Index, name: name}
	r.port, r.mac = link.Attrs().ParentIndex, ipoib.MAC(link.Attrs().HardwareAddr)
	settings := netdev.Sysctls{
		// The node's other addresses are not on this partition.
		"ipv4/conf/" + name + "/arp_ignore":   "1",
		"ipv4/conf/" + name + "/arp_announce": "2",
	}
	for _, addr := range addrsOf(r.Addresses) {
		if addr.Is4() {
			settings["ipv4/ip_forward"] = "1"
		} else {
			settings["ipv6/conf/all/forwarding"] = "1"
		}
	}
	// An agent that was killed may have left the port half set up.
	return errors.Join(p.bridge.confine(r.port, r.mac[:]), host.Set(settings), host.LinkSetMTU(link, mtu), r.link.raise(p.ctx, p.bridge.Namespace, r.port, false))
}

// addressNode gives the node's link its addresses, and no others.
func (p *Partition) addressNode(r *router) error {
	present, err := r.link.Addresses(r.link.index)
	if err != nil {
		return err
	}
	linkLocal := newLinkLocal(r.Addresses)
	for _, address := range present {
		if address.Addr().Is6() && address.Addr().IsLinkLocalUnicast() {
			linkLocal = address.Addr()
		} else if !slices.Contains(r.Addresses, address) {
			if err := r.link.AddrDel(netdev.ByIndex(r.link.index), &netlink.Addr{IPNet: netdev.IPNet(address)}); err != nil {
				return fmt.Errorf("remove the node's old address %s: %w", address, err)
			}
		}
	}
	r.linkLocal, err = r.link.addAddresses(p.ctx, r.Addresses, linkLocal, true)
	return err
}

// removeRouter takes the node off the bridge. Forwarding stays on, since others may
// have come to rely on it.
func (p *Partition) removeRouter() error {
	var faults []error
	if p.routed != nil {
		faults = append(faults, p.routed.filter.Remove())
	}
	if port, err := p.bridge.LinkByName(nodeName); err == nil {
		faults = append(faults, p.bridge.Remove(port.Attrs().Index))
	}
	return errors.Join(faults...)
}

// SetRoutes replaces the node's routes to other nodes' pods. Each goes Via a node's
// address; those via this node's own are passed over. It needs SetRouter first.
func (p *Partition) SetRoutes(routes []Route) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.router == nil || p.ctx.Err() != nil {
		return fmt.Errorf("%w: the node has not joined partition %s", ErrTryLater, p.key.PKey)
	}
	for _, route := range routes {
		if !route.Dst.IsValid() || !route.Via.IsValid() || route.Dst.Addr().Is4() != route.Via.Is4() {
			return fmt.Errorf("%w: the route to %s needs a node's address of the same family as its gateway, not %v", ErrInvalid, route.Dst, route.Via)
		}
	}
	p.router.routes = append([]Route{}, routes...)
	p.expectGateways(routes)
	return p.router.syncRoutes()
}

func (r *router) syncRoutes() error {
	present, err := netdev.Dump(func() ([]netlink.Route, error) {
		ours := &netlink.Route{LinkIndex: r.link.index, Protocol: routeProtocol}
		return r.link.RouteListFiltered(netlink.FAMILY_ALL, ours, netlink.RT_FILTER_OIF|netlink.RT_FILTER_PROTOCOL)
	})
	if err != nil {
		return err
	}
	surplus := make(map[netip.Prefix]netlink.Route)
	for _, route := range present {
		surplus[netdev.Prefix(route.Dst)] = route
	}
	var faults []error
	own := r.addresses()
	for _, route := range r.routes {
		if slices.Contains(own, route.Via) {
			continue
		}
		want := route.on(r.link.index)
		// A node's address is inside the range that is routed through it.
		want.Protocol, want.Flags = routeProtocol, int(netlink.FLAG_ONLINK)
		have, exists := surplus[route.Dst.Masked()]
		delete(surplus, route.Dst.Masked())
		if exists && have.Gw.Equal(want.Gw) && have.MTU == want.MTU {
			continue
		}
		if err := r.link.RouteReplace(want); err != nil {
			faults = append(faults, fmt.Errorf("route %s via %s: %w", route.Dst, route.Via, err))
		}
	}
	for dst, route := range surplus {
		route.Flags = 0 // those that the kernel reports, it does not take
		if err := r.link.RouteDel(&route); err != nil {
			faults = append(faults, fmt.Errorf("remove the route to %s: %w", dst, err))
		}
	}
	return errors.Join(faults...)
}
