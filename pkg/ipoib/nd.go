package ipoib

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/offload"
)

type ndType uint8

const (
	routerSolicitation ndType = 133 + iota
	routerAdvertisement
	neighbourSolicitation
	neighbourAdvertisement
	redirect

	ndHopLimit = 255

	optionSourceLink = 1
	optionTargetLink = 2

	// The flags of a neighbour advertisement.
	flagRouter, flagSolicited, flagOverride = 0x80, 0x40, 0x20
)

var (
	allNodes     = netip.MustParseAddr("ff02::1")
	allHosts     = netip.MustParseAddr("224.0.0.1")
	ndFixedLens  = [...]int{8, 16, 24, 24, 40} // by type
	ethernetND   = ndForm{padding: 0, addressLen: len(MAC{})}
	ipoibND      = ndForm{padding: 2, addressLen: linkAddrLen}
	solicitedAll = netip.MustParseAddr("ff02::1:ff00:0").As16()
)

// An ndForm is the layout of the link-layer address option on one kind of link.
type ndForm struct{ padding, addressLen int }

func (f ndForm) optionLen() int { return 2 + f.padding + f.addressLen }

// An ndMessage is a neighbour discovery packet with its link-layer address set apart.
type ndMessage struct {
	source, destination netip.Addr
	body                []byte // from the ICMPv6 header on, with the other options
	hardware            []byte // nil if it has none
}

// isND tells neighbour discovery from other packets that have passed isIP.
func isND(ip []byte) bool {
	return ip[0]>>4 == 6 && ip[6] == unix.IPPROTO_ICMPV6 && len(ip) > ipv6HeaderLen &&
		ndType(ip[ipv6HeaderLen]) >= routerSolicitation && ndType(ip[ipv6HeaderLen]) <= redirect
}

// parse reads a packet that has passed isND. It checks the sum, because marshal
// makes a new one.
func (f ndForm) parse(ip []byte) (ndMessage, bool) {
	var m ndMessage
	m.source, m.destination = ipAddresses(ip)
	length, fixed := int(binary.BigEndian.Uint16(ip[4:])), ndFixedLens[ndType(ip[ipv6HeaderLen])-routerSolicitation]
	if ip[7] != ndHopLimit || length < fixed || ipv6HeaderLen+length > len(ip) {
		return m, false
	}
	icmp := ip[ipv6HeaderLen:][:length]
	if icmp[1] != 0 || icmpv6Sum(m.source, m.destination, icmp) != 0xffff {
		return m, false
	}
	m.body = slices.Clone(icmp[:fixed])
	for options := icmp[fixed:]; len(options) > 0; {
		if len(options) < 2 || options[1] == 0 || int(options[1])*8 > len(options) {
			return m, false
		}
		option := options[:int(options[1])*8]
		switch options = options[len(option):]; {
		case option[0] != optionSourceLink && option[0] != optionTargetLink:
			m.body = append(m.body, option...)
		case len(option) != f.optionLen():
			return m, false
		case option[0] == m.linkOption() && m.hardware == nil:
			m.hardware = option[2+f.padding:]
		}
	}
	return m, true
}

func (f ndForm) marshal(m ndMessage) []byte {
	icmp := slices.Clone(m.body)
	if m.hardware != nil {
		icmp = append(icmp, m.linkOption(), byte(f.optionLen()/8))
		icmp = append(append(icmp, make([]byte, f.padding)...), m.hardware...)
	}
	return icmpv6Packet(m.source, m.destination, ndHopLimit, nil, icmp)
}

func newNeighbourMessage(kind ndType, flags byte, source, destination, target netip.Addr, hardware []byte) ndMessage {
	body := append([]byte{byte(kind), 0, 0, 0, flags, 0, 0, 0}, target.AsSlice()...)
	return ndMessage{source: source, destination: destination, body: body, hardware: hardware}
}

func (m ndMessage) kind() ndType { return ndType(m.body[0]) }

// target is there in neighbour solicitations, advertisements and redirects.
func (m ndMessage) target() netip.Addr { return netip.AddrFrom16([16]byte(m.body[8:])) }

func (m ndMessage) linkOption() byte {
	if m.kind() >= neighbourAdvertisement {
		return optionTargetLink
	}
	return optionSourceLink
}

// subject is the address that the message speaks for.
func (m ndMessage) subject() netip.Addr {
	if m.linkOption() == optionTargetLink {
		return m.target()
	}
	return m.source
}

// solicitedNode returns the group to which questions about addr are sent.
func solicitedNode(addr netip.Addr) netip.Addr {
	group, b := solicitedAll, addr.As16()
	copy(group[13:], b[13:])
	return netip.AddrFrom16(group)
}

func icmpv6Sum(source, destination netip.Addr, icmp []byte) uint16 {
	return offload.Checksum(icmp, offload.PseudoHeaderSum(source, destination, unix.IPPROTO_ICMPV6, len(icmp)))
}

// icmpv6Packet wraps an ICMPv6 message, after a hop-by-hop header if one is given.
func icmpv6Packet(source, destination netip.Addr, hopLimit byte, hopByHop, icmp []byte) []byte {
	icmp[2], icmp[3] = 0, 0
	binary.BigEndian.PutUint16(icmp[2:], ^icmpv6Sum(source, destination, icmp))
	header := []byte{6 << 4, 0, 0, 0, 0, 0, unix.IPPROTO_ICMPV6, hopLimit}
	if hopByHop != nil {
		header[6] = unix.IPPROTO_HOPOPTS
	}
	binary.BigEndian.PutUint16(header[4:], uint16(len(hopByHop)+len(icmp)))
	return slices.Concat(header, source.AsSlice(), destination.AsSlice(), hopByHop, icmp)
}
