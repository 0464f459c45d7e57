package offload

import "net/netip"

const (
	icmpLen = 8
	// An error quotes as much as fits in the least MTU (RFC 1812, RFC 4443).
	maxErrorLen4 = 576
	maxErrorLen6 = 1280
	errorTTL     = 64

	icmpUnreachable  = 3
	icmpSourceQuench = 4
	icmpRedirect     = 5
	icmpTimeExceeded = 11
	icmpBadParameter = 12
	codeNeedFragment = 4

	icmpv6TooBig    = 2
	icmpv6FirstInfo = 128
	icmpv6Redirect  = 137
)

// The sources of errors about packets to a group, which cannot be a source itself.
var (
	dummySource4 = netip.MustParseAddr("192.0.0.8") // RFC 7600
	dummySource6 = netip.MustParseAddr("fe80::1b:c1")
)

// TooBig writes to out the ICMP or ICMPv6 error that tells the sender of packet to
// keep to mtu, and returns its length: at most 1280, or 0 where none may be sent or
// out is too short. The error comes from the packet's destination, since the link has
// no address of its own. The start of the packet is enough.
func TooBig(out, packet []byte, mtu int) (n int) {
	if ipHeaderLen(packet) == 0 || !mayEarnError(packet) {
		return 0
	}
	both := addresses(packet)
	sender, _ := netip.AddrFromSlice(both[:len(both)/2])
	from, _ := netip.AddrFromSlice(both[len(both)/2:])
	if !isUnicast(sender) {
		return 0
	}
	ipLen, maxLen, dummy := ipv6Len, maxErrorLen6, dummySource6
	if isIPv4(packet) {
		ipLen, maxLen, dummy = ipv4Len, maxErrorLen4, dummySource4
	}
	if !isUnicast(from) {
		from = dummy
	}
	n = min(ipLen+icmpLen+len(packet), maxLen)
	if len(out) < n {
		return 0
	}
	out = out[:n]
	clear(out[:ipLen+icmpLen])
	copy(out[ipLen+icmpLen:], packet)
	if isIPv4(packet) {
		writeNeedFragment(out, from, sender, mtu)
	} else {
		writePacketTooBig(out, from, sender, mtu)
	}
	sealIP(out, n)
	return n
}

func writeNeedFragment(out []byte, from, to netip.Addr, mtu int) {
	out[0], out[ipv4TTL], out[ipv4Protocol] = 4<<4|ipv4Len/4, errorTTL, protoICMP
	*(*[4]byte)(out[ipv4Source:]), *(*[4]byte)(out[ipv4Dest:]) = from.As4(), to.As4()
	icmp := out[ipv4Len:]
	icmp[0], icmp[1] = icmpUnreachable, codeNeedFragment
	be.PutUint16(icmp[6:], uint16(min(mtu, maxIPLen)))
	be.PutUint16(icmp[2:], ^Checksum(icmp, 0))
}

func writePacketTooBig(out []byte, from, to netip.Addr, mtu int) {
	out[0], out[ipv6HopLimit], out[ipv6Next] = 6<<4, errorTTL, protoICMPv6
	*(*[16]byte)(out[ipv6Source:]), *(*[16]byte)(out[ipv6Dest:]) = from.As16(), to.As16()
	icmp := out[ipv6Len:]
	icmp[0] = icmpv6TooBig
	be.PutUint32(icmp[4:], uint32(mtu))
	be.PutUint16(icmp[2:], ^Checksum(icmp, PseudoHeaderSum(from, to, protoICMPv6, len(icmp))))
}

func isUnicast(addr netip.Addr) bool { return addr.IsGlobalUnicast() || addr.IsLinkLocalUnicast() }

// mayEarnError rules out errors about errors, and about later IPv4 fragments.
func mayEarnError(packet []byte) bool {
	protocol, offset, ok := Transport(packet)
	if !ok {
		return !isIPv4(packet)
	}
	switch {
	case protocol != protoICMP && protocol != protoICMPv6:
		return true
	case offset == len(packet):
		return false
	case protocol == protoICMPv6:
		return packet[offset] >= icmpv6FirstInfo && packet[offset] != icmpv6Redirect
	}
	switch packet[offset] {
	case icmpUnreachable, icmpSourceQuench, icmpRedirect, icmpTimeExceeded, icmpBadParameter:
		return false
	}
	return true
}
