package partition

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

// A routed pod's veth ends in the host's namespace, and everything that the pod
// sends goes to the node.

// nodeLinkLocal is the source of the node's neighbour solicitations on each veth.
var nodeLinkLocal = netip.MustParsePrefix("fe80::1/64")

// openRoutedSide needs p.mu.
func (p *Partition) openRoutedSide(attachments []Attachment) (err error) {
	m := p.manager
	if err := m.enterHost(p); err != nil {
		return err
	}
	if p.routed, err = p.openSide(m.host, filter.Routed, attachments); p.routed == nil {
		m.leaveHost(p)
		return err
	}
	if guardErr := m.host.Do(p.routed.guardChecksums); guardErr != nil {
		p.log.WithError(guardErr).Warn("Routed pods with NET_RAW or NET_ADMIN can forge their source in fragments: " +
			"deny them both, or use Linux 6.4 or later with CONFIG_DEBUG_INFO_BTF")
	}
	return err
}

func (s *side) guardChecksums() (err error) {
	if s.checksums, err = filter.GuardChecksums(); err == nil {
		s.watchers.Push(s.checksums.Close)
	}
	return err
}

func (m *Manager) enterHost(p *Partition) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.routed != nil && m.routed != p {
		return fmt.Errorf("%w: this node already has a routed network, on partition %s: attach this one as bridged", ErrInvalid, m.routed.key)
	}
	m.routed = p
	return nil
}

func (m *Manager) leaveHost(p *Partition) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.routed == p {
		m.routed = nil
	}
}

// podRoutes returns a routed pod's whole table: the node is on the link, and all
// else is behind it, the pod's own subnets too. A route of a family that the pod
// lacks is left out.
func (r *router) podRoutes(request Request) ([]Route, error) {
	var routes []Route
	for _, address := range request.Addresses {
		gateway, ok := sameFamily(r.Addresses, address.Addr())
		if !ok {
			return nil, fmt.Errorf("%w: the node has %v, and so no gateway for %s", ErrInvalid, r.Addresses, address)
		}
		routes = append(routes, Route{Dst: netdev.Only(gateway)})
		if !address.IsSingleIP() {
			routes = append(routes, Route{Dst: address.Masked(), Via: gateway})
		}
	}
	for _, route := range request.Routes {
		if _, ok := sameFamily(request.Addresses, route.Dst.Addr()); ok {
			route.Via, _ = sameFamily(r.Addresses, route.Dst.Addr())
			route.Scope = 0
			routes = append(routes, route)
		}
	}
	return routes, nil
}

func (p *Partition) addRoutedLink(name string, far netdev.End, inside *netdev.Namespace) (*netlink.LinkAttrs, error) {
	mac := ipoib.RandomMAC() // udev replaces one that the kernel chose
	link, err := p.manager.host.AddVeth(netdev.Veth{
		Near: netdev.End{Name: name, MAC: mac[:], MTU: far.MTU}, Far: far, FarSide: inside, GSO: p.bridge.gso,
	})
	if err != nil {
		return nil, err
	}
	return link.Attrs(), nil
}

// routeTo sets up the node's end of a pod's veth. The gateway's address is on each
// of them: IPv6 answers only for a link's own, and so does IPv4 with the arp_ignore
// that hosts with several InfiniBand ports have.
func (p *Partition) routeTo(pod *pod) error {
	host, index := p.manager.host, pod.index()
	p.mu.Lock()
	own := p.router.Addresses
	p.mu.Unlock()
	var faults []error
	if _, ok := firstIPv6(pod.Addresses); ok {
		faults = append(faults, host.AddAddress(index, nodeLinkLocal, true))
	}
	for _, addr := range addrsOf(pod.Addresses) {
		gateway, _ := sameFamily(own, addr)
		faults = append(faults, host.AddAddress(index, netdev.Only(gateway), false))
		if err := host.RouteReplace(Route{Dst: netdev.Only(addr)}.on(index)); err != nil {
			faults = append(faults, fmt.Errorf("route %s to its pod: %w", addr, err))
		}
	}
	return errors.Join(faults...)
}
