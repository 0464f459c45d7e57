package partition

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

// Check returns what is wrong with an attachment in the pod's namespace, with its
// addresses on the fabric, or with the partition. It tolerates a changed MAC or MTU.
func (p *Partition) Check(attachment Attachment, netns *os.File) error {
	inside, err := p.openPod(netns)
	if err != nil {
		return err
	}
	defer inside.Close()
	p.mu.Lock()
	pod := p.pods[attachment.Link]
	if pod == nil || !pod.attached {
		err = fmt.Errorf("link %s is not attached to partition %s", attachment.Link, p.key.PKey)
	} else {
		err = p.enter()
	}
	if err != nil {
		p.mu.Unlock()
		return err
	}
	defer p.busy.Done()
	faults := []error{p.review(pod), p.health()}
	addresses := pod.addresses()
	p.mu.Unlock()

	for _, addr := range addresses {
		faults = append(faults, p.Conflict(addr))
	}
	return errors.Join(append(faults, p.checkNearEnd(pod), checkFarEnd(pod, inside))...)
}

func (p *Partition) checkNearEnd(pod *pod) error {
	link, err := pod.side.LinkByIndex(pod.index())
	switch {
	case err != nil:
		return fmt.Errorf("find link %s: %w", pod.Link, err)
	case link.Attrs().Flags&net.FlagUp == 0:
		return fmt.Errorf("link %s is down", pod.Link)
	case !pod.Routed && link.Attrs().MasterIndex != p.bridge.index:
		return fmt.Errorf("link %s has left the bridge", pod.Link)
	case !pod.Routed:
		return nil
	}
	for _, addr := range addrsOf(pod.Addresses) {
		routes, err := pod.side.RouteGet(addr.AsSlice())
		if err != nil || len(routes) == 0 || routes[0].LinkIndex != pod.index() {
			return errors.Join(fmt.Errorf("the node does not route %s to link %s", addr, pod.Link), err)
		}
	}
	return nil
}

func checkFarEnd(pod *pod, inside *netdev.Namespace) error {
	link, err := inside.LinkByName(pod.IfName)
	switch {
	case err != nil:
		return fmt.Errorf("find %q in the pod: %w", pod.IfName, err)
	case link.Type() != "veth" || link.Attrs().ParentIndex != pod.index():
		return fmt.Errorf("%q in the pod does not lead to link %s", pod.IfName, pod.Link)
	case link.Attrs().Flags&net.FlagUp == 0:
		return fmt.Errorf("%q is down in the pod", pod.IfName)
	}
	addresses, err := inside.Addresses(link.Attrs().Index)
	if err != nil {
		return err
	}
	// Any table will do: a chained plugin may have moved the routes.
	routes, err := netdev.Dump(func() ([]netlink.Route, error) {
		return inside.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE)
	})
	faults := []error{err}
	for _, want := range pod.Addresses {
		if !slices.Contains(addresses, want) {
			faults = append(faults, fmt.Errorf("%q in the pod lacks address %s", pod.IfName, want))
		}
	}
	for _, want := range pod.Routes {
		if !slices.ContainsFunc(routes, func(route netlink.Route) bool { return leads(route, want.Dst.Masked(), link.Attrs().Index) }) {
			faults = append(faults, fmt.Errorf("the pod lacks its route to %s through %q", want.Dst, pod.IfName))
		}
	}
	return errors.Join(faults...)
}

func leads(route netlink.Route, to netip.Prefix, index int) bool {
	return route.Dst != nil && netdev.Prefix(route.Dst) == to &&
		(route.LinkIndex == index || slices.ContainsFunc(route.MultiPath, func(hop *netlink.NexthopInfo) bool { return hop.LinkIndex == index }))
}
