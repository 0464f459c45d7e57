// Package ib holds InfiniBand's vocabulary: addresses, keys and the management
// datagrams of subnet administration. It does no I/O.
package ib

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// A GUID names a port for life.
type GUID uint64

// ParseGUID reads a GUID as ibstat prints it: hexadecimal after 0x.
func ParseGUID(text string) (GUID, error) {
	digits, isHex := strings.CutPrefix(strings.ToLower(text), "0x")
	value, err := strconv.ParseUint(digits, 16, 64)
	if !isHex || err != nil || value == 0 {
		return 0, fmt.Errorf("%q is not a GUID: write up to 16 hex digits after 0x, not all zero, such as 0x100001", text)
	}
	return GUID(value), nil
}

func (g GUID) String() string { return fmt.Sprintf("0x%016x", uint64(g)) }

// MarshalText implements [encoding.TextMarshaler].
func (g GUID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText reads what MarshalText wrote, the zero GUID included.
func (g *GUID) UnmarshalText(text []byte) error {
	value, err := strconv.ParseUint(string(text), 0, 64)
	*g = GUID(value)
	return err
}

// A LID is the address that switches forward on. The subnet manager assigns it
// and may change it.
type LID uint16

// The LIDs that name multicast groups.
const (
	FirstMulticastLID LID = 0xc000
	LastMulticastLID  LID = 0xfffe
)

// IsMulticast reports whether l names a group.
func (l LID) IsMulticast() bool { return l >= FirstMulticastLID && l <= LastMulticastLID }

// A GID is a port's subnet prefix and GUID, or the name of a multicast group.
type GID [16]byte

// DefaultSubnetPrefix is the prefix of a subnet whose manager sets no other.
const DefaultSubnetPrefix uint64 = 0xfe80 << 48

// NewGID returns the GID of a port.
func NewGID(subnetPrefix uint64, guid GUID) GID {
	var g GID
	binary.BigEndian.PutUint64(g[:8], subnetPrefix)
	binary.BigEndian.PutUint64(g[8:], uint64(guid))
	return g
}

// SubnetPrefix returns the upper half of a port's GID.
func (g GID) SubnetPrefix() uint64 { return binary.BigEndian.Uint64(g[:8]) }

// GUID returns the lower half of a port's GID.
func (g GID) GUID() GUID { return GUID(binary.BigEndian.Uint64(g[8:])) }

// IsMulticast reports whether g names a group.
func (g GID) IsMulticast() bool { return g[0] == 0xff }

func (g GID) String() string { return netip.AddrFrom16(g).String() }

// MarshalText implements [encoding.TextMarshaler].
func (g GID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText reads a GID in IPv6 notation.
func (g *GID) UnmarshalText(text []byte) error {
	addr, err := netip.ParseAddr(string(text))
	if err != nil || !addr.Is6() {
		return fmt.Errorf("%q is not a GID: write it like an IPv6 address", text)
	}
	*g = addr.As16()
	return nil
}

// A QPN is the 24-bit number of a queue pair.
type QPN uint32

// Queue pair numbers with a fixed meaning.
const (
	ManagementQPN QPN = 1
	MulticastQPN  QPN = 0xffffff
)

func (q QPN) String() string { return fmt.Sprintf("0x%06x", uint32(q)) }

// A PSN is a 24-bit packet sequence number.
type PSN uint32

// MaxPSN is where sequence numbers wrap.
const MaxPSN PSN = 1<<24 - 1
