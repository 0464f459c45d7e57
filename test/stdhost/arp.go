package stdhost

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
)

const (
	arpLen     = 56
	arpRequest = 1
	arpReply   = 2
)

// arpPrefix is hardware type 32, protocol IPv4 and the lengths of their addresses.
var arpPrefix = []byte{0, 32, 0x08, 0x00, linkAddressLen, 4}

type arp struct {
	operation              uint16
	senderLink, targetLink LinkAddress
	sender, target         netip.Addr
}

func parseARP(b []byte) (arp, error) {
	if len(b) < arpLen || !bytes.HasPrefix(b, arpPrefix) {
		return arp{}, errors.New("ARP is not for IPv4 on hardware type 32")
	}
	a := arp{
		operation:  binary.BigEndian.Uint16(b[6:]),
		senderLink: parseLinkAddress(b[8:]), sender: addrAt(b, 28, 4),
		targetLink: parseLinkAddress(b[32:]), target: addrAt(b, 52, 4),
	}
	if a.operation != arpRequest && a.operation != arpReply {
		return a, errors.New("ARP is neither a request nor a reply")
	}
	return a, checkPeer(a.senderLink)
}

func (a arp) frame() []byte {
	b := binary.BigEndian.AppendUint16(slices.Clone(arpPrefix), a.operation)
	b = append(a.senderLink.appendTo(b), a.sender.AsSlice()...)
	b = append(a.targetLink.appendTo(b), a.target.AsSlice()...)
	return encapsulate(typeARP, b)
}

// acceptARP follows arp_process, with arp_accept off.
func (h *Host) acceptARP(packet []byte) error {
	a, err := parseARP(packet)
	switch {
	case err != nil:
		return err
	case h.owns(a.sender): // a martian
	case a.operation == arpRequest && h.owns(a.target):
		if !a.sender.IsUnspecified() { // which is a probe for duplicates
			h.meet(a.sender, a.senderLink)
		}
		h.answer(a.senderLink, arp{operation: arpReply, senderLink: h.address, sender: a.target, targetLink: a.senderLink, target: a.sender}.frame())
	case a.sender == a.target && h.losesAnnouncement(a.sender):
	default:
		h.learn(a.sender, a.senderLink, a.operation == arpReply && h.owns(a.target))
	}
	return nil
}
