package offload

// An IPv6 GSO packet above 64 KiB has a payload length of zero, and no form of it suits
// every kernel. Linux 6 needs a hop-by-hop header with a jumbo option, which it removes
// as it segments. Linux 7.3 sends none; given one, it delivers the packet whole, but
// copies the option into every segment if it has to segment, and those are refused. So
// a receiver adds or removes the option to suit its own kernel. What every kernel takes
// is RemoveJumboOption followed by Split.

// JumboOptionLen is the length of a hop-by-hop header that holds only a jumbo option.
const JumboOptionLen = 8

const (
	optionPadN  = 0x01
	optionJumbo = 0xc2
)

func hasJumboOption(packet []byte) bool {
	if len(packet) < ipv6Len+JumboOptionLen || isIPv4(packet) {
		return false
	}
	ext := packet[ipv6Len:]
	return statedLen(packet) == 0 && packet[ipv6Next] == protoHopByHop &&
		ext[1] == 0 && ext[2] == optionJumbo && ext[3] == 4
}

// AddJumboOption gives the jumbo option to a checked IPv6 GSO packet of totalLen bytes
// that is too long for its length field and lacks it. buf is JumboOptionLen spare
// bytes followed by at least the packet's headers. It returns where in buf the packet
// now starts, 0 or JumboOptionLen, and keeps h valid.
func AddJumboOption(h *Header, buf []byte, totalLen int) (start int) {
	if h.GSO != GSOTCPv6 || totalLen-ipv6Len <= maxIPLen ||
		len(buf) < JumboOptionLen+ipv6Len || buf[JumboOptionLen+ipv6Next] == protoHopByHop {
		return JumboOptionLen
	}
	copy(buf, buf[JumboOptionLen:][:ipv6Len])
	ext := buf[ipv6Len:]
	ext[0], ext[1], ext[2], ext[3] = buf[ipv6Next], 0, optionJumbo, 4
	be.PutUint32(ext[4:], uint32(totalLen+JumboOptionLen-ipv6Len))
	buf[ipv6Next] = protoHopByHop
	h.Jumbo = true
	h.HeaderLen += JumboOptionLen
	h.ChecksumStart += JumboOptionLen
	return 0
}

// RemoveJumboOption takes the jumbo option out of a checked packet of totalLen bytes
// that starts with head, if it has one. It returns where in head the packet now
// starts, 0 or JumboOptionLen, and keeps h valid.
func RemoveJumboOption(h *Header, head []byte, totalLen int) (start int) {
	if !h.Jumbo || !hasJumboOption(head) {
		return 0
	}
	head[ipv6Next] = head[ipv6Len]
	copy(head[JumboOptionLen:], head[:ipv6Len])
	sealIP(head[JumboOptionLen:], totalLen-JumboOptionLen)
	h.Jumbo = false
	h.HeaderLen -= JumboOptionLen
	h.ChecksumStart -= JumboOptionLen
	return JumboOptionLen
}
