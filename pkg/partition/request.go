package partition

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/utils"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
)

// The smallest MTUs that IPv4 and IPv6 run on.
const (
	minMTU     = 68
	minIPv6MTU = 1280
)

// A Request asks for one interface in a pod.
type Request struct {
	Netns  *os.File // not kept after Attach
	IfName string
	Routed bool      // needs SetRouter first
	MAC    ipoib.MAC // zero for a random one
	MTU    int       // zero for the partition's
	// Addresses carry their subnet's length, and have been claimed. With none, the
	// pod may use those that it takes first and nobody else holds.
	Addresses []netip.Prefix
	Routes    []Route
	Allowed   []netip.Prefix // what the pod may also source and answer for
	Ethernet  *Ethernet      // set if, and only if, the partition's link is EoIB
}

func (r Request) validate() error {
	// The kernel would take a name with % for a template.
	if err := utils.ValidateInterfaceName(r.IfName); err != nil || strings.Contains(r.IfName, "%") {
		return fmt.Errorf("%w: %q is no interface name: use 1 to 15 characters, without space, /, : or %%", ErrInvalid, r.IfName)
	}
	if r.Routed && len(r.Addresses) == 0 {
		return fmt.Errorf("%w: a routed pod needs an address: give subnets or an ipam plugin", ErrInvalid)
	}
	if r.MAC != (ipoib.MAC{}) {
		if err := checkMAC(r.MAC, r.Ethernet); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(slices.Concat(r.Addresses, r.Allowed), func(p netip.Prefix) bool { return !p.IsValid() || p.Addr().Is4In6() }) {
		return fmt.Errorf("%w: addresses %v and allowedAddresses %v must be IPv4 or IPv6 CIDRs", ErrInvalid, r.Addresses, r.Allowed)
	}
	return nil
}

func checkMAC(mac ipoib.MAC, ethernet *Ethernet) error {
	if mac.IsGroup() || ethernet == nil && ipoib.IsRemote(mac) {
		return fmt.Errorf("%w: MAC %s is multicast, or of the kind that stands for hosts on the fabric: choose another", ErrInvalid, net.HardwareAddr(mac[:]))
	}
	return nil
}

// mtuFor checks a wish, or gives the default. It needs p.mu.
func (p *Partition) mtuFor(wish int, addresses []netip.Prefix) (int, error) {
	least, most := minMTU, ipoib.MaxMTU
	if _, ok := firstIPv6(addresses); ok {
		least = minIPv6MTU
	}
	if p.instance != nil {
		wish = cmp.Or(wish, p.instance.MTU())
		if p.mode == ipoib.ModeDatagram {
			most = p.instance.MTU()
		}
	}
	if wish == 0 {
		return 0, tryLater(p.problem)
	}
	if wish < least || wish > most {
		return 0, fmt.Errorf("%w: mtu is %d, but with these addresses, mode %q on partition %s allows %d to %d", ErrInvalid, wish, p.mode, p.key.PKey, least, most)
	}
	return wish, nil
}

// admit checks a request against the partition, and enrols its pod. It needs p.mu.
func (p *Partition) admit(request Request) (_ *pod, err error) {
	if err := p.health(); err != nil {
		return nil, tryLater(err)
	}
	mac := cmp.Or(request.MAC, ipoib.RandomMAC())
	attachment := Attachment{
		Link: filter.PodPrefix + strings.ToLower(rand.Text()[:10]), IfName: request.IfName, Routed: request.Routed,
		MAC: net.HardwareAddr(mac[:]).String(), LinkLocal: newLinkLocal(request.Addresses),
		Addresses: slices.Clone(request.Addresses), Routes: slices.Clone(request.Routes), Allowed: slices.Clone(request.Allowed),
		Ethernet: request.Ethernet,
	}
	side, wish := p.bridged, request.MTU
	switch {
	case request.Routed && p.router == nil:
		return nil, fmt.Errorf("%w: the node has not joined partition %s", ErrTryLater, p.key.PKey)
	case request.Routed:
		side, wish = p.routed, cmp.Or(wish, p.router.MTU)
		if attachment.Routes, err = p.router.podRoutes(request); err != nil {
			return nil, err
		}
	case p.routed != nil:
		return nil, fmt.Errorf("%w: partition %s has a routed network, so it takes no bridged pods: use another pkey", ErrInvalid, p.key.PKey)
	case p.macs[mac] != nil:
		return nil, fmt.Errorf("MAC %s is %w on this node", attachment.MAC, ErrInUse)
	}
	if attachment.MTU, err = p.mtuFor(wish, request.Addresses); err != nil {
		return nil, err
	}
	for _, addr := range addrsOf(request.Addresses) {
		if p.isAssigned(addr) {
			return nil, cmp.Or(p.checkFree(addr), fmt.Errorf("address %s is %w by the node", addr, ErrInUse))
		}
	}
	if err := p.enter(); err != nil {
		return nil, err
	}
	pod := newPod(attachment, side, mac)
	p.enrol(pod)
	return pod, nil
}
