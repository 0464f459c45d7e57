package fip

import (
	"encoding/binary"
	"errors"
	"slices"
)

const (
	headerLen = 24
	opcode    = 0xfff9
	vendor    = "Mellanox"
	// vendorDescriptor is the type of the one that ends the header.
	vendorDescriptor = 13

	tableLen = 24
	entryLen = 16
	// fragmentEntries keeps a fragment within an MTU of 1024.
	fragmentEntries = 60
)

var be = binary.BigEndian

var (
	errHeader     = errors.New("not an EoIB control message")
	errDescriptor = errors.New("a descriptor is missing or cut short")
)

// A descriptor's layout is written once, in fields, for both directions.
type descriptor struct {
	kind   byte
	words  int // the least, for a table
	fields func(coder, *Message)
}

var (
	addressDescriptor   = descriptor{240, 7, addressFields}
	infoDescriptor      = descriptor{241, 4, infoFields}
	loginDescriptor     = descriptor{242, 13, loginFields}
	updateDescriptor    = descriptor{243, 9, updateFields}
	tableDescriptor     = descriptor{244, tableLen / 4, tableFields}
	identityDescriptor  = descriptor{245, 13, identityFields}
	partitionDescriptor = descriptor{246, 4, partitionFields}
	gatewayDescriptor   = descriptor{248, 15, gatewayFields}
	periodsDescriptor   = descriptor{249, 6, periodsFields}
)

var layouts = map[Kind][]descriptor{
	Solicit:   {addressDescriptor},
	Advertise: {addressDescriptor, infoDescriptor, gatewayDescriptor, periodsDescriptor},
	Login:     {addressDescriptor, loginDescriptor},
	LoginAck:  {addressDescriptor, loginDescriptor, partitionDescriptor},
	Logout:    {identityDescriptor},
	Keepalive: {identityDescriptor},
	Update:    {updateDescriptor},
	Table:     {tableDescriptor},
}

// Parse reads a message and keeps no reference to b. It ignores the header's length,
// which gateways are known to get wrong.
func Parse(b []byte) (m Message, err error) {
	if len(b) < headerLen || b[0] != 0 || be.Uint16(b[4:]) != opcode || layouts[Kind(b[7])] == nil {
		return m, errHeader
	}
	headerFields(coder{b: b}, &m)
	b = b[headerLen:]
	for _, d := range layouts[m.Kind] {
		if len(b) < 2 || b[0] != d.kind || int(b[1]) < d.words || 4*int(b[1]) > len(b) {
			return Message{}, errDescriptor
		}
		length := 4 * int(b[1])
		d.fields(coder{b: b[:length]}, &m)
		b = b[length:]
	}
	return m, nil
}

// Marshal writes a message. A Table must be one of [Fragments].
func (m Message) Marshal() []byte {
	b := make([]byte, headerLen)
	for _, d := range layouts[m.Kind] {
		words := d.words
		if m.Kind == Table {
			if words += len(m.Entries) * entryLen / 4; m.Last {
				words++
			}
		}
		body := make([]byte, 4*words)
		putPrefix(body, d.kind)
		d.fields(coder{body, true}, &m)
		b = append(b, body...)
	}
	be.PutUint16(b[4:], opcode)
	be.PutUint16(b[8:], uint16(len(b)/4-2))
	putPrefix(b[12:headerLen], vendorDescriptor)
	headerFields(coder{b, true}, &m)
	return b
}

func putPrefix(descriptor []byte, kind byte) {
	descriptor[0], descriptor[1] = kind, byte(len(descriptor)/4)
	copy(descriptor[4:], vendor)
}

// Fragments cuts a table, which is not empty, into messages.
func Fragments(hub HubID, tusn uint32, entries []Entry) (fragments []Message) {
	var sum uint32
	for some := range slices.Chunk(entries, fragmentEntries) {
		m := Message{Kind: Table, Hub: hub, TUSN: tusn, Entries: some, Total: len(entries), First: fragments == nil}
		m.Last = len(fragments)*fragmentEntries+len(some) == len(entries)
		for word := range slices.Chunk(m.Marshal()[headerLen:], 4) {
			sum += be.Uint32(word)
		}
		if m.Last {
			m.Checksum = sum
		}
		fragments = append(fragments, m)
	}
	return fragments
}
