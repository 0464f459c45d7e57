// Package offload does in software what an Ethernet card does for its driver: it
// checksums, segments, coalesces and fragments IP packets.
//
// Packets start at the IP header and may be hostile. Nothing here allocates per
// packet, copies a payload or keeps state from one batch to the next.
package offload

import "encoding/binary"

var be = binary.BigEndian

const (
	protoHopByHop    = 0
	protoICMP        = 1
	protoTCP         = 6
	protoUDP         = 17
	protoRouting     = 43
	protoFragment    = 44
	protoAuth        = 51
	protoICMPv6      = 58
	protoDestOptions = 60
)

// Lengths of the fixed headers, and the most that their length fields can say.
const (
	ipv4Len   = 20
	ipv6Len   = 40
	tcpLen    = 20
	udpLen    = 8
	maxIPLen  = 0xffff
	minExtLen = 8
)

// Offsets of fields in their headers.
const (
	ipv4Length   = 2
	ipv4ID       = 4
	ipv4Fragment = 6
	ipv4TTL      = 8
	ipv4Protocol = 9
	ipv4Checksum = 10
	ipv4Source   = 12
	ipv4Dest     = 16

	ipv6Length   = 4
	ipv6Next     = 6
	ipv6HopLimit = 7
	ipv6Source   = 8
	ipv6Dest     = 24

	tcpSeq        = 4
	tcpAck        = 8
	tcpDataOffset = 12
	tcpFlags      = 13
	tcpWindow     = 14
	tcpChecksum   = 16
	tcpUrgent     = 18

	udpLength   = 4
	udpChecksum = 6
)

// Bits of the IPv4 fragment field.
const (
	dontFragment   = 0x4000
	moreFragments  = 0x2000
	fragmentOffset = 0x1fff
)

const (
	tcpFIN = 0x01
	tcpSYN = 0x02
	tcpRST = 0x04
	tcpPSH = 0x08
	tcpURG = 0x20
	tcpCWR = 0x80
)

// Transport returns the upper-layer protocol and the offset of its header, past any
// IPv4 options and IPv6 extension headers. It is not ok if those are cut short, or
// for a fragment other than the first. The offset may be the end of the packet.
func Transport(packet []byte) (protocol uint8, offset int, ok bool) {
	protocol, offset, _, ok = walk(packet)
	return protocol, offset, ok
}

// walk is Transport that also tells a first fragment from a whole packet.
func walk(packet []byte) (protocol uint8, offset int, fragment, ok bool) {
	offset = ipHeaderLen(packet)
	if offset == 0 {
		return 0, 0, false, false
	}
	if isIPv4(packet) {
		field := be.Uint16(packet[ipv4Fragment:])
		return packet[ipv4Protocol], offset, field&moreFragments != 0, field&fragmentOffset == 0
	}
	for protocol = packet[ipv6Next]; isExtension(protocol); {
		ext := packet[offset:]
		if len(ext) < minExtLen {
			return 0, 0, false, false
		}
		switch protocol {
		case protoFragment:
			if be.Uint16(ext[2:])>>3 != 0 {
				return 0, 0, true, false
			}
			fragment = true
			offset += minExtLen
		case protoAuth:
			offset += (int(ext[1]) + 2) * 4
		default:
			offset += (int(ext[1]) + 1) * 8
		}
		if offset > len(packet) {
			return 0, 0, false, false
		}
		protocol = ext[0]
	}
	return protocol, offset, fragment, true
}

func isExtension(protocol uint8) bool {
	switch protocol {
	case protoHopByHop, protoRouting, protoFragment, protoAuth, protoDestOptions:
		return true
	}
	return false
}

// ipHeaderLen counts IPv4 options but not IPv6 extension headers. It is 0 unless the
// packet holds that much of either version, which the functions below rely on.
func ipHeaderLen(packet []byte) int {
	if len(packet) < ipv4Len {
		return 0
	}
	n := 0
	switch packet[0] >> 4 {
	case 4:
		n = int(packet[0]&0x0f) * 4
	case 6:
		n = ipv6Len
	}
	if n < ipv4Len || n > len(packet) {
		return 0
	}
	return n
}

func isIPv4(packet []byte) bool { return packet[0]>>4 == 4 }

// addresses returns the source followed by the destination.
func addresses(packet []byte) []byte {
	if isIPv4(packet) {
		return packet[ipv4Source:ipv4Len]
	}
	return packet[ipv6Source:ipv6Len]
}

// statedLen is the whole packet's length by its IP header, or 0 if the field is zero.
func statedLen(packet []byte) int {
	if isIPv4(packet) {
		return int(be.Uint16(packet[ipv4Length:]))
	}
	if n := int(be.Uint16(packet[ipv6Length:])); n != 0 {
		return ipv6Len + n
	}
	return 0
}

// sealIP writes the length field, as zero if it would overflow (BIG TCP), and the
// IPv4 header checksum.
func sealIP(header []byte, totalLen int) {
	field := ipv4Length
	if !isIPv4(header) {
		field, totalLen = ipv6Length, totalLen-ipv6Len
	}
	if totalLen > maxIPLen {
		totalLen = 0
	}
	be.PutUint16(header[field:], uint16(totalLen))
	if isIPv4(header) {
		be.PutUint16(header[ipv4Checksum:], 0)
		be.PutUint16(header[ipv4Checksum:], ^Checksum(header[:ipHeaderLen(header)], 0))
	}
}

// transportHeaderLen is the length of the TCP or UDP header at the start of b, or 0
// if it is neither or is cut short.
func transportHeaderLen(protocol uint8, b []byte) int {
	switch {
	case protocol == protoUDP && len(b) >= udpLen:
		return udpLen
	case protocol == protoTCP && len(b) >= tcpLen:
		if n := int(b[tcpDataOffset]>>4) * 4; n >= tcpLen && n <= len(b) {
			return n
		}
	}
	return 0
}
