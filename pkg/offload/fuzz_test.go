package offload

import (
	"bytes"
	"slices"
	"testing"
)

var seeds = []spec{
	{payload: noise(50), flags: tcpCWR | tcpFIN},
	{payload: noise(50), udp: true, options: true},
	{payload: noise(50), v6: true},
	{payload: noise(50), v6: true, udp: true, options: true},
}

// FuzzSend takes a frame from a pod through all that a sender may do with it.
func FuzzSend(f *testing.F) {
	seed := func(h Header, packet []byte) {
		encoded := make([]byte, HeaderLen)
		h.Encode(encoded, 0)
		f.Add(encoded, packet, 68)
	}
	for _, s := range seeds {
		seed(s.gso(20))
	}
	h, packet := withJumboOption(spec{v6: true, payload: noise(70000)}.gso(20))
	seed(h, packet[:200])

	f.Fuzz(func(t *testing.T, encoded, packet []byte, mtu int) {
		packet = slices.Clip(slices.Clone(packet))
		TooBig(make([]byte, maxErrorLen6), packet, mtu)
		var fragmenter Fragmenter
		if fragmenter.Fragment(packet, mtu) == nil {
			for _, piece := range drain(fragmenter.Next) {
				if len(piece) > mtu || statedLen(piece) != len(piece) {
					t.Fatalf("a fragment is %x", piece)
				}
			}
		}
		var h Header
		if h.Decode(encoded, 0) != nil || h.Check(packet, len(packet)) != nil {
			return
		}
		var payload []byte
		for _, piece := range segment(h, packet) {
			if len(piece) > h.LargestPacket(len(packet)) {
				t.Fatalf("a segment has %d bytes", len(piece))
			}
			payload = append(payload, piece...)
		}
		if len(payload) < len(packet)-h.HeaderLen {
			t.Fatal("payload was lost")
		}
		var s Segmenter
		s.Split(h, packet, mtu)
		for _, piece := range drain(s.Next) {
			if checked := h; checked.Check(piece, len(piece)) != nil {
				t.Fatalf("%+v does not fit the piece %x", h, piece)
			}
		}
	})
}

func FuzzCoalesce(f *testing.F) {
	for _, s := range seeds {
		packets := s.segments(20)
		f.Add(packets[0], packets[1], packets[2])
	}
	f.Fuzz(func(t *testing.T, a, b, c []byte) {
		batch, parts := [][]byte{a, b, c}, 0
		for _, m := range coalesce(bigCoalescer(), batch) {
			parts += len(m.Parts)
			packet, checked := slices.Concat(m.Parts...), m.Header
			if err := checked.Check(packet, len(packet)); err != nil || checked != m.Header {
				t.Fatalf("%+v does not fit %x: %v", m.Header, packet, err)
			}
			if len(m.Parts) == 1 && !bytes.HasPrefix(batch[m.First], packet) {
				t.Fatalf("a lone packet became %x", packet)
			}
		}
		if parts != len(batch) {
			t.Fatalf("%d packets came out", parts)
		}
	})
}
