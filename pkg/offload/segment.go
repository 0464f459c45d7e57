package offload

// A Segmenter cuts a GSO packet into pieces, as the kernel's tcp_gso_segment and
// __udp_gso_segment do. The zero value is ready, and may be used again and again.
type Segmenter struct {
	h        Header
	storage  [MaxHeaderLen]byte
	template []byte // the packet's headers, in storage
	payload  []byte
	sent     int    // of payload
	step     int    // payload bytes per piece
	pseudo   uint16 // the pseudo-header's sum without its length
	partial  bool   // whether pieces are themselves GSO packets
}

// Segment starts to cut packet into wire packets with full checksums and no jumbo
// option. A packet that is not GSO has its checksum finished in place and comes out as
// one payload. One that fails h.Check yields nothing.
func (s *Segmenter) Segment(h Header, packet []byte) {
	if !s.start(h, packet) {
		return
	}
	if h.GSO == GSONone {
		FinishChecksum(h, packet)
		return
	}
	s.step, s.partial = h.SegmentSize, false
	s.template = s.template[RemoveJumboOption(&s.h, s.template, len(packet)):]
}

// Split starts to cut packet into GSO packets of at most maxLen and 65535 bytes, but
// of at least one segment. Their checksums stay partial and h stays valid for each. To
// keep it so, a jumbo option turns into padding, which makes every later segment 8
// bytes longer and br_netfilter drop the piece: call RemoveJumboOption first.
func (s *Segmenter) Split(h Header, packet []byte, maxLen int) {
	if !s.start(h, packet) || h.GSO == GSONone {
		return
	}
	room := min(max(maxLen, 0), maxIPLen) - s.h.HeaderLen
	s.step, s.partial = max(1, room/h.SegmentSize)*h.SegmentSize, true
	if s.h.Jumbo {
		option := s.template[ipv6Len+2 : ipv6Len+JumboOptionLen]
		option[0] = optionPadN
		clear(option[2:])
	}
}

func (s *Segmenter) start(h Header, packet []byte) bool {
	s.h, s.payload, s.sent = h, nil, 0
	if s.h.Check(packet, len(packet)) != nil {
		return false
	}
	s.template = s.storage[:copy(s.storage[:], packet[:s.h.HeaderLen])]
	s.payload = packet[s.h.HeaderLen:]
	if h.GSO != GSONone {
		// Take the length out of the sender's sum and do not sum the addresses afresh:
		// with a routing header, the destination that counts is not the one in front.
		sum := be.Uint16(s.template[h.ChecksumStart+h.ChecksumOffset:])
		s.pseudo = fold(uint64(sum) + uint64(^fold(uint64(len(packet)-h.ChecksumStart))))
	}
	return true
}

// Next writes the next piece's headers to header, which must have room for them
// (MaxHeaderLen is enough), and returns the part of the packet that follows them.
func (s *Segmenter) Next(header []byte) (headerLen int, payload []byte, ok bool) {
	payload = s.payload[s.sent:]
	if len(payload) == 0 || len(header) < len(s.template) {
		return 0, nil, false
	}
	if s.h.GSO != GSONone {
		payload = payload[:min(len(payload), s.step)]
		s.writeHeaders(header[:copy(header, s.template)], payload)
	}
	s.sent += len(payload)
	return len(s.template), payload, true
}

func (s *Segmenter) writeHeaders(header, payload []byte) {
	if isIPv4(header) {
		be.PutUint16(header[ipv4ID:], be.Uint16(s.template[ipv4ID:])+uint16(s.sent/s.h.SegmentSize))
	}
	sealIP(header, len(header)+len(payload))

	transport := header[s.h.ChecksumStart:]
	length := len(transport) + len(payload)
	if s.h.GSO == GSOUDP {
		be.PutUint16(transport[udpLength:], uint16(length))
	} else {
		be.PutUint32(transport[tcpSeq:], be.Uint32(transport[tcpSeq:])+uint32(s.sent))
		if s.sent > 0 {
			transport[tcpFlags] &^= tcpCWR
		}
		if s.sent+len(payload) < len(s.payload) {
			transport[tcpFlags] &^= tcpFIN | tcpPSH
		}
	}

	field := transport[s.h.ChecksumOffset:]
	be.PutUint16(field, fold(uint64(s.pseudo)+uint64(length)))
	if !s.partial {
		putChecksum(field, Checksum(transport, Checksum(payload, 0)))
	}
}
