package offload

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"pgregory.net/rapid"
)

var (
	client4, server4 = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.255.2")
	client6, server6 = netip.MustParseAddr("fd00::1"), netip.MustParseAddr("fd00::ffff:2")
)

// A spec describes a packet for gopacket to build, with lengths and checksums of its
// own making.
type spec struct {
	v6, udp bool
	options bool // IPv4 options, or an IPv6 destination options header
	df      bool
	port    uint16
	id      uint16
	seq     uint32
	flags   uint8
	payload []byte
}

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b)
	return b
}

func (s spec) addresses() (src, dst netip.Addr) {
	if s.v6 {
		return client6, server6
	}
	return client4, server4
}

func (s spec) protocol() layers.IPProtocol {
	if s.udp {
		return layers.IPProtocolUDP
	}
	return layers.IPProtocolTCP
}

func (s spec) wire() []byte {
	src, dst := s.addresses()
	var stack []gopacket.SerializableLayer
	var network gopacket.NetworkLayer
	if s.v6 {
		ip := &layers.IPv6{Version: 6, FlowLabel: 7, HopLimit: 64, NextHeader: s.protocol(), SrcIP: src.AsSlice(), DstIP: dst.AsSlice()}
		stack, network = append(stack, ip), ip
		if s.options {
			ip.NextHeader = layers.IPProtocolIPv6Destination
			stack = append(stack, gopacket.Payload{byte(s.protocol()), 0, optionPadN, 4, 0, 0, 0, 0})
		}
	} else {
		ip := &layers.IPv4{Version: 4, Id: s.id, TTL: 64, Protocol: s.protocol(), SrcIP: src.AsSlice(), DstIP: dst.AsSlice()}
		stack, network = append(stack, ip), ip
		if s.df {
			ip.Flags = layers.IPv4DontFragment
		}
		if s.options { // router alert, which fragments copy, and a timestamp, which they do not
			ip.Options = []layers.IPv4Option{
				{OptionType: 0x94, OptionLength: 4, OptionData: []byte{0, 0}},
				{OptionType: 0x44, OptionLength: 4, OptionData: []byte{5, 0}},
			}
		}
	}
	var transport interface {
		gopacket.SerializableLayer
		SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
	} = &layers.TCP{
		SrcPort: layers.TCPPort(s.port), DstPort: 9, Seq: s.seq, Ack: 1, ACK: true, Window: 500,
		FIN: s.flags&tcpFIN != 0, PSH: s.flags&tcpPSH != 0, CWR: s.flags&tcpCWR != 0, URG: s.flags&tcpURG != 0,
		Options: []layers.TCPOption{{OptionType: layers.TCPOptionKindTimestamps, OptionData: []byte("12345678")}},
	}
	if s.udp {
		transport = &layers.UDP{SrcPort: layers.UDPPort(s.port), DstPort: 9}
	}
	buf := gopacket.NewSerializeBuffer()
	must(transport.SetNetworkLayerForChecksum(network))
	must(gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true},
		append(stack, transport, gopacket.Payload(s.payload))...))
	packet := slices.Clip(buf.Bytes())
	// One's complement has two zeros, and to TCP either will do.
	_, offset, _ := Transport(packet)
	if !s.udp && be.Uint16(packet[offset+tcpChecksum:]) == 0 {
		be.PutUint16(packet[offset+tcpChecksum:], 0xffff)
	}
	return packet
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

// segments builds what the kernel would cut s into.
func (s spec) segments(size int) (packets [][]byte) {
	piece, sent := s, 0
	for piece.payload = range slices.Chunk(s.payload, size) {
		piece.flags = s.flags
		if sent > 0 {
			piece.flags &^= tcpCWR
		}
		if sent += len(piece.payload); sent < len(s.payload) {
			piece.flags &^= tcpFIN | tcpPSH
		}
		packets = append(packets, piece.wire())
		piece.id++
		piece.seq += uint32(len(piece.payload))
	}
	return packets
}

// gso builds s as the kernel hands it to a card, with no jumbo option.
func (s spec) gso(size int) (Header, []byte) {
	payload := s.payload
	s.payload = nil
	packet := s.wire()
	protocol, offset, _ := Transport(packet)
	h := Header{NeedsChecksum: true, ECN: s.flags&tcpCWR != 0, HeaderLen: len(packet), SegmentSize: size, ChecksumStart: offset}
	h.GSO, h.ChecksumOffset = gsoFor(packet, protocol)
	packet = append(packet, payload...)
	sealIP(packet, len(packet))
	if s.udp {
		be.PutUint16(packet[offset+udpLength:], uint16(len(packet)-offset))
	}
	src, dst := s.addresses()
	pseudo := slices.Concat(src.AsSlice(), dst.AsSlice(), be.AppendUint32([]byte{0, protocol}, uint32(len(packet)-offset)))
	be.PutUint16(packet[offset+h.ChecksumOffset:], referenceSum(pseudo, 0))
	return h, packet
}

func referenceSum(b []byte, initial uint16) uint16 {
	sum := uint32(initial)
	for chunk := range slices.Chunk(b, 1024) {
		sum = uint32(^gopacket.FoldChecksum(gopacket.ComputeChecksum(chunk, sum)))
	}
	return uint16(sum)
}

// drawGSO draws a packet of two or more segments that a Coalescer may rebuild.
func drawGSO(t *rapid.T) (s spec, size int) {
	s = spec{
		v6: rapid.Bool().Draw(t, "v6"), udp: rapid.Bool().Draw(t, "udp"),
		options: rapid.Bool().Draw(t, "options"), df: rapid.Bool().Draw(t, "df"),
		id: ^rapid.Uint16().Draw(t, "id"), seq: ^rapid.Uint32().Draw(t, "seq"),
	}
	size = rapid.OneOf(rapid.IntRange(1, 4096), rapid.Just(1992)).Draw(t, "size")
	most := maxParts
	if s.udp {
		most = maxUDPParts
	} else {
		s.flags = rapid.Uint8().Draw(t, "flags") & (tcpFIN | tcpPSH | tcpCWR)
	}
	if s.udp || s.v6 && s.options {
		most = min(most, 65000/size)
	}
	s.payload = noise(rapid.IntRange(1, most-1).Draw(t, "whole segments")*size + rapid.IntRange(1, size).Draw(t, "rest"))
	return s, size
}

func withJumboOption(h Header, packet []byte) (Header, []byte) {
	buf := append(make([]byte, JumboOptionLen), packet...)
	start := AddJumboOption(&h, buf, len(packet))
	return h, buf[start:]
}

func drain(next func([]byte) (int, []byte, bool)) (packets [][]byte) {
	var header [MaxHeaderLen]byte
	for {
		n, payload, ok := next(header[:])
		if !ok {
			return packets
		}
		packets = append(packets, slices.Concat(header[:n], payload))
	}
}

func segment(h Header, packet []byte) [][]byte {
	var s Segmenter
	s.Segment(h, packet)
	return drain(s.Next)
}

func expectPackets(t rapid.TB, got, want [][]byte) {
	t.Helper()
	if len(got) != len(want) {
		t.Fatalf("got %d packets, want %d", len(got), len(want))
	}
	for i := range got {
		if !bytes.Equal(got[i], want[i]) {
			t.Fatalf("packet %d:\n got %d bytes, %.100x\nwant %d bytes, %.100x", i, len(got[i]), got[i], len(want[i]), want[i])
		}
	}
}
