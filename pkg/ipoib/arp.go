package ipoib

import (
	"encoding/binary"
	"net/netip"
)

type arpOperation uint16

const (
	arpRequest arpOperation = 1
	arpReply   arpOperation = 2

	arpFixedLen = 8
)

// An arpForm is ARP's hardware type and address length on one kind of link.
type arpForm struct {
	hardware   uint16
	addressLen int
}

var (
	ethernetARP = arpForm{hardware: 1, addressLen: len(MAC{})}
	ipoibARP    = arpForm{hardware: 32, addressLen: linkAddrLen}
)

// An arpMessage leaves out the target's hardware address, which tells nothing.
type arpMessage struct {
	operation      arpOperation
	senderHardware []byte
	sender, target netip.Addr
}

func (f arpForm) parse(b []byte) (arpMessage, bool) {
	half := f.addressLen + 4
	if len(b) < arpFixedLen+2*half || binary.BigEndian.Uint16(b) != f.hardware ||
		etherType(binary.BigEndian.Uint16(b[2:])) != typeIPv4 || int(b[4]) != f.addressLen || b[5] != 4 {
		return arpMessage{}, false
	}
	sender, target := b[arpFixedLen:], b[arpFixedLen+half:]
	m := arpMessage{
		operation:      arpOperation(binary.BigEndian.Uint16(b[6:])),
		senderHardware: sender[:f.addressLen],
		sender:         netip.AddrFrom4([4]byte(sender[f.addressLen:])),
		target:         netip.AddrFrom4([4]byte(target[f.addressLen:])),
	}
	return m, m.operation == arpRequest || m.operation == arpReply
}

func (f arpForm) marshal(m arpMessage) []byte {
	b := make([]byte, 0, arpFixedLen+2*(f.addressLen+4))
	b = binary.BigEndian.AppendUint16(b, f.hardware)
	b = binary.BigEndian.AppendUint16(b, uint16(typeIPv4))
	b = append(b, byte(f.addressLen), 4)
	b = binary.BigEndian.AppendUint16(b, uint16(m.operation))
	b = append(append(b, m.senderHardware...), m.sender.AsSlice()...)
	b = append(append(b, make([]byte, f.addressLen)...), m.target.AsSlice()...)
	if m.operation == arpReply && m.sender == m.target {
		// Linux takes a reply for an announcement only if both halves are alike.
		copy(f.targetHardware(b), m.senderHardware)
	}
	return b
}

// targetHardware is filled in once it is known where a reply goes.
func (f arpForm) targetHardware(message []byte) []byte {
	return message[arpFixedLen+f.addressLen+4:][:f.addressLen]
}
