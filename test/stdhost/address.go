package stdhost

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	linkAddressLen = 20
	// flagRC invites peers to RFC 4755's connected mode. Linux may set it in datagram mode too.
	flagRC = 0x80
)

// A LinkAddress is IPoIB's hardware address.
type LinkAddress struct {
	Flags uint8
	QPN   ib.QPN
	GID   ib.GID
}

func parseLinkAddress(b []byte) LinkAddress {
	return LinkAddress{Flags: b[0], QPN: ib.QPN(binary.BigEndian.Uint32(b) & 0xffffff), GID: ib.GID(b[4:linkAddressLen])}
}

func (a LinkAddress) appendTo(b []byte) []byte {
	return append(binary.BigEndian.AppendUint32(b, uint32(a.Flags)<<24|uint32(a.QPN)), a.GID[:]...)
}

func (a LinkAddress) String() string {
	return fmt.Sprintf("flags %#x, QPN %s, GID %s", a.Flags, a.QPN, a.GID)
}

var limitedBroadcast = netip.AddrFrom4([4]byte{255, 255, 255, 255})

// MGID names an IP group, or 255.255.255.255, in a partition of link-local scope.
func MGID(pkey ib.PKey, group netip.Addr) ib.GID {
	mgid := ib.GID{0xff, 0x12, 0x40, 0x1b, byte(pkey>>8) | 0x80, byte(pkey)}
	if group.Is6() {
		mgid[2] = 0x60
		copy(mgid[6:], group.AsSlice()[6:])
		return mgid
	}
	copy(mgid[12:], group.AsSlice())
	if group != limitedBroadcast {
		mgid[12] &= 0x0f
	}
	return mgid
}

func (h *Host) groupAddress(group netip.Addr) LinkAddress {
	return LinkAddress{QPN: ib.MulticastQPN, GID: MGID(h.config.PKey, group)}
}

func solicitedNodeGroup(addr netip.Addr) netip.Addr {
	a := addr.As16()
	return netip.AddrFrom16([16]byte{0: 0xff, 1: 0x02, 11: 0x01, 12: 0xff, 13: a[13], 14: a[14], 15: a[15]})
}

func (h *Host) isBroadcast(addr netip.Addr) bool {
	for _, own := range h.config.Addresses {
		if addr.Is4() && own.Contains(addr) && !own.Contains(addr.Next()) {
			return true
		}
	}
	return addr == limitedBroadcast
}

func addrAt(b []byte, offset, length int) netip.Addr {
	addr, _ := netip.AddrFromSlice(b[offset : offset+length])
	return addr
}
