// Package ether has Ethernet's addresses.
package ether

import (
	"encoding/binary"
	"fmt"
	"net"
	"strconv"
	"strings"
)

// A MAC is an Ethernet address.
type MAC [6]byte

// Broadcast is the address of all stations.
var Broadcast = MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}

// IsGroup reports whether m is a multicast address or Broadcast.
func (m MAC) IsGroup() bool { return m[0]&1 != 0 }

// IsStation reports whether an interface may have m.
func (m MAC) IsStation() bool { return !m.IsGroup() && m != MAC{} }

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// MarshalText implements [encoding.TextMarshaler].
func (m MAC) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (m *MAC) UnmarshalText(text []byte) error {
	parsed, err := net.ParseMAC(string(text))
	if err != nil || len(parsed) != len(m) {
		return fmt.Errorf("%q is not an Ethernet address such as 0a:00:00:00:00:01", text)
	}
	*m = MAC(parsed)
	return nil
}

const macBits = 48

// A Prefix is the MACs that share their first bits.
type Prefix struct {
	MAC  MAC
	Bits int
}

// Contains reports whether m is among them.
func (p Prefix) Contains(m MAC) bool {
	number := func(m MAC) uint64 { return binary.BigEndian.Uint64(append([]byte{0, 0}, m[:]...)) }
	return (number(m)^number(p.MAC))>>(macBits-p.Bits) == 0
}

func (p Prefix) String() string { return p.MAC.String() + "/" + strconv.Itoa(p.Bits) }

// MarshalText implements [encoding.TextMarshaler].
func (p Prefix) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads a single MAC, or one with a length such as 52:54:00:00:00:00/24.
func (p *Prefix) UnmarshalText(text []byte) (err error) {
	mac, length, hasLength := strings.Cut(string(text), "/")
	parsed := Prefix{Bits: macBits}
	if err := parsed.MAC.UnmarshalText([]byte(mac)); err != nil {
		return err
	}
	if hasLength {
		if parsed.Bits, err = strconv.Atoi(length); err != nil || parsed.Bits < 0 || parsed.Bits > macBits {
			return fmt.Errorf("%q needs a prefix length from 0 to %d", text, macBits)
		}
	}
	if parsed.MAC.IsGroup() {
		return fmt.Errorf("%q is multicast, which no interface can have", text)
	}
	*p = parsed
	return nil
}
