package ib

import (
	"encoding/binary"
	"net/netip"
)

// A Scope says how far a multicast group reaches.
type Scope uint8

// The scopes in which a broadcast group may exist.
const (
	ScopeLink         Scope = 0x2
	ScopeSite         Scope = 0x5
	ScopeOrganisation Scope = 0x8
	ScopeGlobal       Scope = 0xe
)

const (
	ipv4Signature = 0x401b
	ipv6Signature = 0x601b
)

// BroadcastMGID returns the name of a partition's IPoIB broadcast group.
func BroadcastMGID(pkey PKey, scope Scope) GID {
	g := GID{0xff, 0x10 | byte(scope), 12: 0xff, 0xff, 0xff, 0xff}
	binary.BigEndian.PutUint16(g[2:], ipv4Signature)
	binary.BigEndian.PutUint16(g[4:], uint16(pkey.Full()))
	return g
}

// IPMulticastMGID returns the name of an IP multicast group. Scope and P_Key are
// those of the broadcast group, whatever the scope of the IP address.
func IPMulticastMGID(broadcast GID, group netip.Addr) GID {
	g, address := broadcast, group.As16()
	if group.Is4() {
		copy(g[12:], address[12:])
		g[12] &= 0x0f
		return g
	}
	binary.BigEndian.PutUint16(g[2:], ipv6Signature)
	copy(g[6:], address[6:])
	return g
}

// Scope returns the scope of a multicast GID.
func (g GID) Scope() Scope { return Scope(g[1] & 0x0f) }

// IPoIBPartition returns the P_Key within the name of an IPoIB group, and false
// for any other GID.
func (g GID) IPoIBPartition() (PKey, bool) {
	signature := binary.BigEndian.Uint16(g[2:])
	return PKey(binary.BigEndian.Uint16(g[4:])), g.IsMulticast() && (signature == ipv4Signature || signature == ipv6Signature)
}
