package ipoib

import (
	"crypto/rand"
	"encoding/binary"
	"net/netip"

	"github.com/ib-cni/ib-cni/pkg/ether"
)

// A MAC is an Ethernet address on the bridge. None ever crosses the fabric.
type MAC = ether.MAC

var (
	broadcastMAC = ether.Broadcast
	// agentMAC and agentIPv6 are the sender of what the instance itself says to pods.
	agentMAC  = MAC{0x02, 0x1a, 0, 0, 0, 1}
	agentIPv6 = netip.MustParseAddr("fe80::1a:ff:fe00:1")
)

// RandomMAC returns a MAC for a pod, which cannot be taken for a remote one.
func RandomMAC() MAC {
	var m MAC
	_, _ = rand.Read(m[:]) // never fails
	m[0] = m[0]&0xf0 | 0x0a
	return m
}

// neighbourMAC is the MAC under which pods know a remote address. It depends on
// nothing else, so pods' caches stay right when the neighbour moves or either
// agent restarts.
func neighbourMAC(addr netip.Addr) MAC {
	b := addr.As16()
	if addr.Is4() {
		return MAC{0x02, 0x1b, b[12], b[13], b[14], b[15]}
	}
	// The low 40 bits, masked with a hash of the rest: no two in a /88 collide.
	const golden = 0x9e3779b97f4a7c15
	high, low := binary.BigEndian.Uint64(b[:8]), binary.BigEndian.Uint64(b[8:])
	high *= golden
	mask := (high ^ high>>32 ^ low>>40) * golden >> 24
	binary.BigEndian.PutUint64(b[:], low^mask)
	return MAC{0x06, b[3], b[4], b[5], b[6], b[7]}
}

func multicastMAC(group netip.Addr) MAC {
	b := group.As16()
	if group.Is4() {
		return MAC{0x01, 0x00, 0x5e, b[13] & 0x7f, b[14], b[15]}
	}
	return MAC{0x33, 0x33, b[12], b[13], b[14], b[15]}
}

// IsRemote reports whether m has the form that stands for a remote neighbour, so
// that no pod may have it.
func IsRemote(m MAC) bool { return m[0] == 0x06 || m[0] == 0x02 && m[1] == 0x1b || m == agentMAC }

// ipv4Of undoes neighbourMAC, which only IPv4 allows.
func ipv4Of(m MAC) (netip.Addr, bool) {
	return netip.AddrFrom4([4]byte(m[2:])), m[0] == 0x02 && m[1] == 0x1b
}
