package eoib

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// Pods speak ARP and ND for themselves. The instance only probes for addresses, defends
// those that no pod has yet, and announces new ones.

const (
	arpLen          = 28
	arpRequest      = 1
	rarpRequest     = 3
	ndLen           = 24
	ndSolicitation  = 135
	ndAdvertisement = 136
	ndOverride      = 0x20
	ndTargetLink    = 2
	ndHopLimit      = 255
)

// arpStart is the hardware and protocol types, and their lengths.
var arpStart = [6]byte{0, unix.ARPHRD_ETHER, 0x08, 0x00, 6, 4}

// A use is a station's word that it has an address, or wants to know if anyone has.
type use struct {
	addr    netip.Addr
	by      ether.MAC
	probing bool
}

func addressUse(frame []byte) (use, bool) {
	u, p := use{by: sourceOf(frame)}, frame[datapath.EthernetLen:]
	switch kind := typeOf(frame); {
	case kind == unix.ETH_P_ARP && len(p) >= arpLen && [6]byte(p) == arpStart:
		u.addr = netip.AddrFrom4([4]byte(p[14:]))
		if u.probing = u.addr.IsUnspecified(); u.probing {
			u.addr = netip.AddrFrom4([4]byte(p[24:]))
		}
		return u, true
	case kind == unix.ETH_P_IPV6 && len(p) >= ipv6HeaderLen+ndLen && p[6] == unix.IPPROTO_ICMPV6 && p[7] == ndHopLimit:
		icmp := p[ipv6HeaderLen:]
		u.addr, u.probing = netip.AddrFrom16([16]byte(icmp[8:])), icmp[0] == ndSolicitation
		return u, icmp[0] == ndAdvertisement || u.probing && [16]byte(p[8:]) == [16]byte{}
	}
	return u, false
}

// frame says it to all stations: a probe as in RFC 5227 and 4862, or an announcement.
func (u use) frame() []byte {
	target := u.addr.AsSlice()
	switch {
	case u.addr.Is4() && u.probing:
		return arpFrame(unix.ETH_P_ARP, arpRequest, u.by, make([]byte, 4), ether.MAC{}, target)
	case u.addr.Is4():
		return arpFrame(unix.ETH_P_ARP, arpRequest, u.by, target, ether.MAC{}, target)
	case u.probing:
		solicited := [16]byte{0xff, 0x02, 11: 1, 0xff, target[13], target[14], target[15]}
		return ndFrame(u.by, netip.IPv6Unspecified(), netip.AddrFrom16(solicited), slices.Concat([]byte{ndSolicitation, 7: 0}, target))
	}
	return ndFrame(u.by, u.addr, netip.IPv6LinkLocalAllNodes(),
		slices.Concat([]byte{ndAdvertisement, 4: ndOverride, 7: 0}, target, []byte{ndTargetLink, 1}, u.by[:]))
}

// presenceFrame teaches switches where a MAC is, and means nothing to hosts. Hypervisors
// send the same after a migration.
func presenceFrame(mac ether.MAC) []byte {
	none := make([]byte, 4)
	return arpFrame(unix.ETH_P_RARP, rarpRequest, mac, none, mac, none)
}

func ethernetFrame(destination, source ether.MAC, kind uint16, payload ...[]byte) []byte {
	return slices.Concat(destination[:], source[:], be.AppendUint16(nil, kind), slices.Concat(payload...))
}

func arpFrame(kind uint16, operation byte, sender ether.MAC, senderIP []byte, target ether.MAC, targetIP []byte) []byte {
	return ethernetFrame(ether.Broadcast, sender, kind, arpStart[:], []byte{0, operation}, sender[:], senderIP, target[:], targetIP)
}

func ndFrame(sender ether.MAC, source, group netip.Addr, icmp []byte) []byte {
	be.PutUint16(icmp[2:], ^offload.Checksum(icmp, offload.PseudoHeaderSum(source, group, unix.IPPROTO_ICMPV6, len(icmp))))
	to := group.As16()
	return ethernetFrame(ether.MAC{0x33, 0x33, to[12], to[13], to[14], to[15]}, sender, unix.ETH_P_IPV6,
		[]byte{6 << 4, 5: byte(len(icmp)), unix.IPPROTO_ICMPV6, ndHopLimit}, source.AsSlice(), to[:], icmp)
}
