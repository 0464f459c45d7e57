package ib

import (
	"fmt"
	"strconv"
	"strings"
)

// A PKey names a partition in its low 15 bits. The top bit marks full
// membership: two limited members cannot talk to each other.
type PKey uint16

// DefaultPKey is the partition that every port is in and management uses.
const DefaultPKey PKey = 0xffff

const fullMember PKey = 0x8000

// ParsePKey reads a partition's name as a user writes it and returns it with the
// top bit set. Bare digits are refused, because tools disagree on their base.
func ParsePKey(text string) (PKey, error) {
	digits, isHex := strings.CutPrefix(strings.ToLower(strings.TrimSpace(text)), "0x")
	value, err := strconv.ParseUint(digits, 16, 16)
	if !isHex {
		if decimal, decimalErr := strconv.ParseUint(digits, 10, 16); decimalErr == nil && err == nil {
			return 0, fmt.Errorf("%s could be hex or decimal: write \"0x%s\" if it is hex, or \"0x%x\" if it is decimal", digits, digits, decimal)
		} else if decimalErr == nil {
			return 0, fmt.Errorf("%s has no 0x: as hex, 0x%s is too large; write \"0x%x\" if it is decimal", digits, digits, decimal)
		}
	}
	if !isHex || err != nil {
		return 0, fmt.Errorf("%q is not a P_Key: write hex with 0x, from \"0x0001\" to \"0xffff\"", text)
	}
	if !PKey(value).IsValid() {
		return 0, fmt.Errorf("%s names no partition: its low 15 bits must be from 0x0001 to 0x7fff", text)
	}
	return PKey(value).Full(), nil
}

// IsValid reports whether p names a partition. Tables have holes that do not.
func (p PKey) IsValid() bool { return p.Limited() != 0 }

// IsFull reports whether p carries full membership.
func (p PKey) IsFull() bool { return p&fullMember != 0 }

// Full returns p with full membership, the form that names a partition here.
func (p PKey) Full() PKey { return p | fullMember }

// Limited returns p with limited membership.
func (p PKey) Limited() PKey { return p &^ fullMember }

// SamePartition reports whether p and other differ in membership at most.
func (p PKey) SamePartition(other PKey) bool { return p.IsValid() && p.Full() == other.Full() }

// Admits reports whether the holders of p and other may talk.
func (p PKey) Admits(other PKey) bool { return p.SamePartition(other) && (p | other).IsFull() }

func (p PKey) String() string { return fmt.Sprintf("0x%04x", uint16(p)) }

// MarshalText implements [encoding.TextMarshaler].
func (p PKey) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads what MarshalText wrote, bit for bit. Users' text goes
// through [ParsePKey].
func (p *PKey) UnmarshalText(text []byte) error {
	value, err := strconv.ParseUint(string(text), 0, 16)
	*p = PKey(value)
	return err
}

// A QKey must match for a queue pair to accept a datagram.
type QKey uint32

// Q_Keys with a fixed meaning.
const (
	ManagementQKey QKey = 0x80010000
	// IPoIBQKey is what OpenSM gives a broadcast group by default.
	IPoIBQKey QKey = 0x0b1b
)

// IsControlled reports whether only a privileged process may hold q. In a send
// request, such a key stands for the queue pair's own.
func (q QKey) IsControlled() bool { return q&0x80000000 != 0 }

func (q QKey) String() string { return fmt.Sprintf("0x%08x", uint32(q)) }
