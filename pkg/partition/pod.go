package partition

import (
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/time/rate"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
)

// An Attachment describes a pod's interface. Keep it, as JSON, for Adopt.
type Attachment struct {
	// Link is unique, and names the veth's other end: in the host's namespace if
	// Routed, where it belongs in the CNI result, and else in the partition's.
	Link      string         `json:"link"`
	LinkMAC   string         `json:"linkMac"`
	IfName    string         `json:"ifName"`
	MAC       string         `json:"mac"` // as made; the pod's present one is followed
	MTU       int            `json:"mtu"`
	Routed    bool           `json:"routed,omitempty"`
	Addresses []netip.Prefix `json:"addresses,omitempty"`
	LinkLocal netip.Addr     `json:"linkLocal,omitzero"`
	Routes    []Route        `json:"routes,omitempty"`
	Allowed   []netip.Prefix `json:"allowed,omitempty"`
	Ethernet  *Ethernet      `json:"ethernet,omitempty"` // nil unless the link is EoIB
}

// A pod is a live attachment. Partition.mu guards what changes.
type pod struct {
	Attachment
	side *side
	link *netlink.LinkAttrs // nil until the veth is made
	gone chan struct{}      // closed when the veth is

	// attached runs from the end of Attach to the start of Detach.
	attached bool
	mac      ipoib.MAC
	linkMTU  int // of a routed pod's veth

	// Of a pod that was given no address: those it has taken, and is being probed for.
	taken, taking []netip.Addr
	guests        guests

	// A pod decides how often it changes its link or tries an address.
	pace      *rate.Limiter
	reviewDue bool
}

func newPod(attachment Attachment, side *side, mac ipoib.MAC) *pod {
	return &pod{Attachment: attachment, side: side, mac: mac, linkMTU: attachment.MTU, gone: make(chan struct{}), pace: rate.NewLimiter(rate.Every(100*time.Millisecond), 20)}
}

// adoptPod trusts the source filter for what has changed since Attach.
func adoptPod(attachment Attachment, side *side, link *netlink.LinkAttrs, installed filter.Port) (*pod, error) {
	mac, err := net.ParseMAC(attachment.MAC)
	if err != nil || len(mac) != len(ipoib.MAC{}) {
		return nil, fmt.Errorf("the record of link %s has the MAC %q", attachment.Link, attachment.MAC)
	}
	pod := newPod(attachment, side, ipoib.MAC(mac))
	pod.link, pod.attached = link, true
	if installed.MAC != [6]byte{} {
		pod.mac = installed.MAC
	}
	if pod.takesAddresses() {
		pod.taken = slices.DeleteFunc(installed.Addresses, func(addr netip.Addr) bool { return addr == pod.LinkLocal })
	}
	return pod, nil
}

func (pod *pod) index() int { return pod.link.Index }

func (pod *pod) takesAddresses() bool { return len(pod.Addresses) == 0 }

func (pod *pod) isGone() bool {
	select {
	case <-pod.gone:
		return true
	default:
		return false
	}
}

// addresses returns those that are the pod's alone.
func (pod *pod) addresses() []netip.Addr {
	addresses := append(addrsOf(pod.Addresses), pod.taken...)
	for _, lease := range pod.guests.Leases {
		addresses = append(addresses, lease.Addr)
	}
	if pod.LinkLocal.IsValid() {
		addresses = append(addresses, pod.LinkLocal)
	}
	return addresses
}

func (pod *pod) permit() filter.Port {
	port := filter.Port{MAC: pod.mac, Addresses: pod.addresses(), Allowed: pod.Allowed, Claims: pod.takesAddresses()}
	if e := pod.Ethernet; e != nil {
		port.Ethernet, port.DHCPServer, port.FurtherMACs = true, e.DHCPServer, pod.guests.MACs
		port.Claims = port.Claims || len(e.AllowedMACs) > 0
	}
	return port
}

func addrsOf(prefixes []netip.Prefix) []netip.Addr {
	var addresses []netip.Addr
	for _, prefix := range prefixes {
		addresses = append(addresses, prefix.Addr())
	}
	return addresses
}

func firstIPv6(prefixes []netip.Prefix) (netip.Addr, bool) {
	return sameFamily(prefixes, netip.IPv6Unspecified())
}

func sameFamily(prefixes []netip.Prefix, as netip.Addr) (netip.Addr, bool) {
	for _, prefix := range prefixes {
		if prefix.Addr().Is4() == as.Is4() {
			return prefix.Addr(), true
		}
	}
	return netip.Addr{}, false
}

// newLinkLocal returns a random address that needs no multicast group of its own.
// The low 24 bits choose the solicited-node group, and each of those costs the
// subnet one of about a thousand multicast LIDs.
func newLinkLocal(beside []netip.Prefix) netip.Addr {
	addr := [16]byte{0: 0xfe, 1: 0x80, 13: 0x1b, 14: 0xc0, 15: 0x01}
	if global, ok := firstIPv6(beside); ok {
		copy(addr[13:], global.AsSlice()[13:])
	}
	rand.Read(addr[8:13])
	return netip.AddrFrom16(addr)
}
