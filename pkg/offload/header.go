package offload

import (
	"encoding/binary"
	"errors"
)

const (
	// HeaderLen is the length of an encoded Header.
	HeaderLen = 10
	// MaxHeaderLen bounds the IP and transport headers of a GSO packet.
	MaxHeaderLen = 256

	// The limits on segments keep one packet from costing a worker much time. TCP's is
	// a full 64 KiB at the kernel's least segment size; UDP's is the kernel's own.
	maxTCPSegments = 8192
	maxUDPSegments = 128
)

// A GSOType says how a packet is to be cut into segments.
type GSOType uint8

// The values are virtio's.
const (
	GSONone  GSOType = 0
	GSOTCPv4 GSOType = 1
	GSOTCPv6 GSOType = 4
	GSOUDP   GSOType = 5 // whole datagrams (UDP_L4), of either IP version
)

const (
	virtioNeedsChecksum = 0x01
	virtioECN           = 0x80
)

var (
	errShortHeader    = errors.New("the offload header is cut short")
	errGSOType        = errors.New("the GSO type is unknown or does not match the packet")
	errMalformed      = errors.New("the packet's headers are malformed, cut short or too long")
	errChecksumOffset = errors.New("the checksum offsets do not match the packet")
	errLength         = errors.New("the IP length field does not match the packet")
	errSegments       = errors.New("the segment size or count is out of range")
)

// Header is virtio_net_hdr, with offsets counted from the start of the IP packet.
type Header struct {
	// NeedsChecksum means that the checksum field holds only the pseudo-header's sum.
	NeedsChecksum bool
	// ECN means that the first TCP segment carries CWR.
	ECN bool
	// Jumbo is set by Check if HeaderLen includes a jumbo option, which no segment has.
	Jumbo bool
	GSO   GSOType

	HeaderLen      int // of the IP and transport headers that each segment repeats
	SegmentSize    int // of each segment's payload but the last
	ChecksumStart  int
	ChecksumOffset int // from ChecksumStart
}

// Decode reads the header of a frame whose link header has linkLen bytes. The result
// is to be trusted only after Check.
func (h *Header) Decode(b []byte, linkLen int) error {
	*h = Header{}
	if len(b) < HeaderLen {
		return errShortHeader
	}
	switch gso := GSOType(b[1] &^ virtioECN); gso {
	case GSONone:
	case GSOTCPv4, GSOTCPv6, GSOUDP:
		h.GSO, h.ECN = gso, b[1]&virtioECN != 0
		h.SegmentSize = int(binary.LittleEndian.Uint16(b[4:]))
	default:
		return errGSOType
	}
	if b[0]&virtioNeedsChecksum != 0 {
		h.NeedsChecksum = true
		h.ChecksumStart = int(binary.LittleEndian.Uint16(b[6:])) - linkLen
		h.ChecksumOffset = int(binary.LittleEndian.Uint16(b[8:]))
		if h.ChecksumStart < 0 {
			return errChecksumOffset
		}
	}
	return nil
}

// Encode fills the first HeaderLen bytes of b for a frame whose link header has
// linkLen bytes.
func (h Header) Encode(b []byte, linkLen int) {
	clear(b[:HeaderLen])
	if h.GSO != GSONone {
		b[1] = byte(h.GSO)
		if h.ECN {
			b[1] |= virtioECN
		}
		binary.LittleEndian.PutUint16(b[2:], uint16(linkLen+h.HeaderLen))
		binary.LittleEndian.PutUint16(b[4:], uint16(h.SegmentSize))
	}
	if h.NeedsChecksum {
		b[0] = virtioNeedsChecksum
		binary.LittleEndian.PutUint16(b[6:], uint16(linkLen+h.ChecksumStart))
		binary.LittleEndian.PutUint16(b[8:], uint16(h.ChecksumOffset))
	}
}

// Check makes sure that h fits a packet of totalLen bytes that starts with head, and
// sets h.HeaderLen and h.Jumbo. MaxHeaderLen bytes of head are always enough. A
// header that asks for nothing fits any packet.
func (h *Header) Check(head []byte, totalLen int) error {
	h.HeaderLen, h.Jumbo = 0, false
	if h.GSO == GSONone && !h.NeedsChecksum {
		return nil
	}
	head = head[:max(0, min(len(head), totalLen, MaxHeaderLen))]
	if h.GSO != GSONone {
		return h.checkGSO(head, totalLen)
	}
	protocol, offset, _, ok := walk(head)
	if !ok {
		return errMalformed
	}
	if !h.checksumWithin(totalLen) || h.rewritesFiltered(protocol, offset, head[offset:]) {
		return errChecksumOffset
	}
	return nil
}

// rewritesFiltered reports whether finishing the checksum would change what the source
// filters have judged already: the IP headers, the ports, an ICMP message or a DHCP request.
func (h Header) rewritesFiltered(protocol uint8, transport int, message []byte) bool {
	const icmpChecksumAt, portsLen = 2, 4
	at := h.ChecksumStart + h.ChecksumOffset - transport
	if protocol == protoICMP || protocol == protoICMPv6 {
		return at != icmpChecksumAt || h.ChecksumStart != transport
	}
	if mayBeDHCPRequest(protocol, message) {
		return at != udpChecksum || h.ChecksumStart != transport
	}
	return at < portsLen || h.ChecksumStart < transport
}

// mayBeDHCPRequest also holds if the port is out of sight.
func mayBeDHCPRequest(protocol uint8, message []byte) bool {
	const serverPort = 67
	return protocol == protoUDP && (len(message) < udpLen || be.Uint16(message[2:]) == serverPort)
}

func (h Header) checksumWithin(totalLen int) bool {
	return h.ChecksumStart >= 0 && h.ChecksumStart <= totalLen &&
		h.ChecksumOffset >= 0 && h.ChecksumOffset <= totalLen-h.ChecksumStart-2
}

func (h *Header) checkGSO(head []byte, totalLen int) error {
	protocol, offset, fragment, ok := walk(head)
	if !ok || fragment {
		return errMalformed
	}
	gso, checksumOffset := gsoFor(head, protocol)
	if h.GSO != gso || h.ECN && gso == GSOUDP {
		return errGSOType
	}
	// This also catches a tunnel labelled as plain GSO: its checksum is the inner one.
	if !h.NeedsChecksum || h.ChecksumStart != offset || h.ChecksumOffset != checksumOffset {
		return errChecksumOffset
	}
	headerLen := offset + transportHeaderLen(protocol, head[offset:])
	if headerLen == offset {
		return errMalformed
	}
	// The filters have seen the client's MAC in the first segment only.
	if mayBeDHCPRequest(protocol, head[offset:]) {
		return errGSOType
	}
	stated := statedLen(head)
	if stated != totalLen && (stated != 0 || gso == GSOUDP) {
		return errLength
	}
	limit := maxTCPSegments
	if gso == GSOUDP {
		limit = maxUDPSegments
	}
	payload := totalLen - headerLen
	if h.SegmentSize < 1 || h.SegmentSize > maxIPLen-headerLen || payload < 1 || payload > limit*h.SegmentSize {
		return errSegments
	}
	h.HeaderLen, h.Jumbo = headerLen, hasJumboOption(head)
	return nil
}

// gsoFor returns the GSO type that suits a packet, and where its checksum lies.
func gsoFor(packet []byte, protocol uint8) (gso GSOType, checksumOffset int) {
	switch {
	case protocol == protoUDP:
		return GSOUDP, udpChecksum
	case protocol != protoTCP:
		return GSONone, 0
	case isIPv4(packet):
		return GSOTCPv4, tcpChecksum
	}
	return GSOTCPv6, tcpChecksum
}

// LargestPacket returns the length on the wire of the largest segment of a checked
// packet of totalLen bytes.
func (h Header) LargestPacket(totalLen int) int {
	if h.GSO == GSONone {
		return totalLen
	}
	n := min(totalLen, h.HeaderLen+h.SegmentSize)
	if h.Jumbo {
		n -= JumboOptionLen
	}
	return n
}
