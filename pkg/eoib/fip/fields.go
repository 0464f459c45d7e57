package fip

import (
	"bytes"
	"time"
)

// A coder moves fields between a message and its bytes, which start as zeros when it writes.
type coder struct {
	b       []byte
	writing bool
}

// number is the low bits of the big-endian word of size bytes at an offset, above shift.
func number[T ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~int](c coder, at, size, shift, bits int, value *T) {
	var word [8]byte
	copy(word[8-size:], c.b[at:at+size])
	mask := ^uint64(0) >> (64 - bits)
	if !c.writing {
		*value = T(be.Uint64(word[:]) >> shift & mask)
		return
	}
	be.PutUint64(word[:], be.Uint64(word[:])|uint64(*value)&mask<<shift)
	copy(c.b[at:], word[8-size:])
}

// whole is a number that fills its bytes.
func whole[T ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~int](c coder, at, size int, value *T) {
	number(c, at, size, 0, 8*size, value)
}

func (c coder) flag(at int, mask byte, value *bool) {
	if !c.writing {
		*value = c.b[at]&mask != 0
	} else if *value {
		c.b[at] |= mask
	}
}

func (c coder) bytes(at int, value []byte) {
	if c.writing {
		copy(c.b[at:], value)
	} else {
		copy(value, c.b[at:])
	}
}

func (c coder) text(at, size int, value *string) {
	if c.writing {
		copy(c.b[at:at+size], *value)
		return
	}
	text, _, _ := bytes.Cut(c.b[at:at+size], []byte{0})
	*value = string(text)
}

func (c coder) period(at int, value *time.Duration) {
	milliseconds := uint32(value.Milliseconds())
	whole(c, at, 4, &milliseconds)
	*value = time.Duration(milliseconds) * time.Millisecond
}

func headerFields(c coder, m *Message) {
	whole(c, 7, 1, &m.Kind)
	c.flag(11, 0x04, &m.Available)
	c.flag(11, 0x02, &m.Solicited)
}

func addressFields(c coder, m *Message) {
	whole(c, 13, 3, &m.Address.QPN)
	number(c, 16, 2, 12, 4, &m.Address.SL)
	number(c, 16, 2, 0, 12, &m.Address.PortID)
	whole(c, 18, 2, &m.Address.LID)
	whole(c, 20, 8, &m.Address.GUID)
}

func infoFields(c coder, m *Message) {
	c.flag(12, 0x80, &m.Gateway.HostVNICs)
	number(c, 14, 2, 0, 12, &m.Gateway.VNICs)
}

func gatewayFields(c coder, m *Message) {
	whole(c, 12, 8, &m.Gateway.SystemGUID)
	c.text(20, 32, &m.Gateway.SystemName)
	c.text(52, 8, &m.Gateway.PortName)
}

func periodsFields(c coder, m *Message) {
	c.period(12, &m.Gateway.AdvertisePeriod)
	c.period(16, &m.Gateway.HeartbeatPeriod)
	c.period(20, &m.Gateway.KeepalivePeriod)
}

func loginFields(c coder, m *Message) {
	const hasMAC, byHost = 0x40, 0x10
	v := &m.VNIC
	whole(c, 12, 2, &v.MTU)
	whole(c, 14, 2, &v.ID)
	c.flag(16, hasMAC|byHost, &v.OwnMAC)
	number(c, 16, 2, 0, 12, &v.VLAN)
	c.bytes(18, v.MAC[:])
	c.bytes(24, v.Prefix[:])
	number(c, 31, 1, 0, 6, &v.MACBits)
	whole(c, 32, 1, &v.Syndrome)
	whole(c, 33, 3, &v.ControlQPN)
	c.text(36, 16, &v.Name)
}

func partitionFields(c coder, m *Message) { whole(c, 14, 2, &m.PKey) }

func hubFields(c coder, m *Message) {
	whole(c, 13, 3, &m.Hub)
	whole(c, 16, 4, &m.TUSN)
}

func identityFields(c coder, m *Message) {
	c.flag(12, 0x80, &m.Periodic)
	c.flag(12, 0x40, &m.WantsTable)
	hubFields(c, m)
	whole(c, 20, 2, &m.VNIC.ID)
	c.bytes(22, m.VNIC.MAC[:])
	whole(c, 28, 8, &m.Address.GUID)
	c.text(36, 16, &m.VNIC.Name)
}

func updateFields(c coder, m *Message) {
	c.flag(12, 0x10, &m.EthernetUp)
	hubFields(c, m)
	entriesFields(c, 20, 1, m)
}

func tableFields(c coder, m *Message) {
	hubFields(c, m)
	c.flag(20, 0x40, &m.First)
	c.flag(20, 0x80, &m.Last)
	whole(c, 22, 2, &m.Total)
	count := (len(c.b) - tableLen) / entryLen
	entriesFields(c, tableLen, count, m)
	if end := tableLen + count*entryLen; m.Last && end < len(c.b) {
		whole(c, end, 4, &m.Checksum)
	}
}

func entriesFields(c coder, at, count int, m *Message) {
	if !c.writing {
		m.Entries = make([]Entry, count)
	}
	for i := range m.Entries {
		c, e := coder{c.b[at+i*entryLen:], c.writing}, &m.Entries[i]
		c.flag(0, 0x80, &e.Valid)
		number(c, 0, 1, 0, 4, &e.Type)
		c.bytes(2, e.MAC[:])
		whole(c, 9, 3, &e.QPN)
		number(c, 13, 1, 0, 4, &e.SL)
		whole(c, 14, 2, &e.LID)
	}
}
