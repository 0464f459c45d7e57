package stdhost

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	ipv6HeaderLen = 40
	ndLen         = 24 // without options
	ndHopLimit    = 255
	linkOptionLen = 24 // type, length, two bytes of padding, the address

	solicitation  = 135
	advertisement = 136

	optionSource = 1
	optionTarget = 2

	flagSolicited = 0x40
	flagOverride  = 0x20
)

// An nd is a neighbour solicitation or advertisement.
type nd struct {
	kind, flags                 uint8
	source, destination, target netip.Addr
	link                        LinkAddress // zero without the option
}

func isND(packet []byte) bool {
	return typeOf(packet) == typeIPv6 && len(packet) > ipv6HeaderLen && packet[6] == unix.IPPROTO_ICMPV6 &&
		(packet[ipv6HeaderLen] == solicitation || packet[ipv6HeaderLen] == advertisement)
}

func (m nd) linkOption() uint8 {
	if m.kind == solicitation {
		return optionSource
	}
	return optionTarget
}

// parseND takes a packet for which isND holds.
func parseND(packet []byte) (m nd, err error) {
	body := packet[ipv6HeaderLen:]
	switch {
	case len(body) < ndLen || len(body)%8 != 0 || int(binary.BigEndian.Uint16(packet[4:])) != len(body):
		return m, errors.New("ND has a wrong length")
	case packet[7] != ndHopLimit || body[1] != 0:
		return m, errors.New("ND has a wrong hop limit or code")
	case icmpChecksum(packet) != 0:
		return m, errors.New("ND has a wrong checksum")
	}
	m = nd{kind: body[0], flags: body[4], source: addrAt(packet, 8, 16), destination: addrAt(packet, 24, 16), target: addrAt(body, 8, 16)}
	for options := body[ndLen:]; len(options) > 0; {
		kind, length := options[0], 8*int(options[1])
		if length == 0 || length > len(options) || (kind == optionSource || kind == optionTarget) && length != linkOptionLen {
			return m, fmt.Errorf("ND option %d has %d bytes", kind, length)
		}
		if kind == m.linkOption() {
			m.link = parseLinkAddress(options[4:])
			if err := checkPeer(m.link); err != nil {
				return m, err
			}
		}
		options = options[length:]
	}
	return m, m.check()
}

// check applies RFC 4861, section 7.1.
func (m nd) check() error {
	switch {
	case m.target.IsMulticast():
		return errors.New("ND has a multicast target")
	case m.source.IsUnspecified() && (m.link != LinkAddress{} || m.destination != solicitedNodeGroup(m.target)):
		return errors.New("a probe for duplicates has a link address or a wrong destination")
	case m.kind == advertisement && m.destination.IsMulticast() && m.flags&flagSolicited != 0:
		return errors.New("a solicited advertisement is multicast")
	}
	return nil
}

func (m nd) frame() []byte {
	packet := m.link.appendTo(slices.Concat(
		[]byte{0x60, 0, 0, 0, 0, ndLen + linkOptionLen, unix.IPPROTO_ICMPV6, ndHopLimit}, m.source.AsSlice(), m.destination.AsSlice(),
		[]byte{m.kind, 0, 0, 0, m.flags, 0, 0, 0}, m.target.AsSlice(),
		[]byte{m.linkOption(), linkOptionLen / 8, 0, 0}))
	binary.BigEndian.PutUint16(packet[ipv6HeaderLen+2:], icmpChecksum(packet))
	return encapsulate(typeIPv6, packet)
}

// icmpChecksum takes an IPv6 packet of even length with no extension header.
func icmpChecksum(packet []byte) uint16 {
	sum := len(packet) - ipv6HeaderLen + unix.IPPROTO_ICMPV6
	for word := range slices.Chunk(packet[8:], 2) {
		sum += int(binary.BigEndian.Uint16(word))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}

// acceptND follows ndisc_recv_ns and ndisc_recv_na.
func (h *Host) acceptND(packet []byte) error {
	m, err := parseND(packet)
	if err != nil {
		return err
	}
	if m.kind == advertisement {
		h.acceptAdvertisement(m)
		return nil
	}
	if !h.owns(m.target) {
		return nil
	}
	reply := nd{kind: advertisement, flags: flagOverride, source: m.target, destination: netip.IPv6LinkLocalAllNodes(), target: m.target, link: h.address}
	if m.source.IsUnspecified() {
		h.answer(h.groupAddress(reply.destination), reply.frame())
		return nil
	}
	if m.link != (LinkAddress{}) {
		h.meet(m.source, m.link)
	}
	reply.destination, reply.flags = m.source, flagOverride|flagSolicited
	h.after(h.answerDelay, func() { h.sendUnicast(reply.source, reply.destination, reply.frame()) })
	return nil
}

func (h *Host) acceptAdvertisement(m nd) {
	solicited := m.flags&flagSolicited != 0
	n := h.neighbours[m.target]
	if !solicited && h.losesAnnouncement(m.target) || n == nil {
		return
	}
	if m.link == (LinkAddress{}) {
		m.link = n.address
	}
	if m.link != (LinkAddress{}) && (!n.isResolved() || m.link == n.address || m.flags&flagOverride != 0) {
		h.learn(m.target, m.link, solicited)
	}
}
