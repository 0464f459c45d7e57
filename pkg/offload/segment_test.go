package offload

import (
	"bytes"
	"testing"

	"pgregory.net/rapid"
)

func TestSegmentAgreesWithGopacket(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, size := drawGSO(t)
		h, packet := s.gso(size)
		if rapid.Bool().Draw(t, "jumbo") {
			h, packet = withJumboOption(h, packet)
		}
		checked := h
		if err := checked.Check(packet[:min(len(packet), MaxHeaderLen)], len(packet)); err != nil || checked != h {
			t.Fatalf("Check made %+v of %+v: %v", checked, h, err)
		}
		want := s.segments(size)
		expectPackets(t, segment(h, packet), want)
		if got := h.LargestPacket(len(packet)); got != len(want[0]) {
			t.Fatalf("LargestPacket is %d, want %d", got, len(want[0]))
		}
	})
}

func TestSegmentFinishesAPacketThatIsNotGSO(t *testing.T) {
	s := spec{v6: true, payload: noise(101)}
	h, packet := s.gso(0)
	h.GSO = GSONone
	expectPackets(t, segment(h, packet), [][]byte{s.wire()})
}

func TestSplitChangesNoSegment(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s, size := drawGSO(t)
		h, packet := s.gso(size)
		maxLen := rapid.OneOf(rapid.IntRange(0, 1<<17), rapid.Just(maxIPLen)).Draw(t, "maxLen")
		var splitter Segmenter
		splitter.Split(h, packet, maxLen)
		var got [][]byte
		for _, piece := range drain(splitter.Next) {
			if len(piece) > max(min(maxLen, maxIPLen), h.HeaderLen+size) {
				t.Fatalf("a piece has %d bytes", len(piece))
			}
			got = append(got, segment(h, piece)...)
		}
		expectPackets(t, got, s.segments(size))
	})
}

func TestJumboOptionComesAndGoes(t *testing.T) {
	plainHeader, plain := spec{v6: true, payload: noise(100000)}.gso(1000)
	h, packet := withJumboOption(plainHeader, plain)
	want := be.AppendUint32([]byte{protoTCP, 0, 0xc2, 4}, uint32(len(packet)-ipv6Len))
	if got := packet[ipv6Len:][:JumboOptionLen]; packet[ipv6Next] != protoHopByHop || !bytes.Equal(got, want) {
		t.Fatalf("the option is %x, want %x", got, want)
	}
	if _, again := withJumboOption(h, packet); !bytes.Equal(again, packet) {
		t.Error("the option was added twice")
	}

	var s Segmenter
	s.Split(h, packet, maxIPLen)
	for _, piece := range drain(s.Next) {
		if checked := h; checked.Check(piece, len(piece)) != nil || piece[ipv6Len+2] != optionPadN {
			t.Errorf("a piece starts %.60x", piece)
		}
	}

	packet = packet[RemoveJumboOption(&h, packet, len(packet)):]
	if h != plainHeader || !bytes.Equal(packet, plain) {
		t.Errorf("removing the option left %+v, %.60x", h, packet)
	}
}

func TestNothingAllocates(t *testing.T) {
	h, packet := spec{payload: noise(60000)}.gso(1000)
	storage, header := make([]byte, 2*len(packet)), make([]byte, maxErrorLen6)
	var s Segmenter
	var f Fragmenter
	c := NewCoalescer(64)
	allocations := testing.AllocsPerRun(10, func() {
		s.Segment(h, packet)
		for free := storage; ; {
			n, payload, ok := s.Next(free)
			if !ok {
				break
			}
			n += copy(free[n:], payload)
			c.Add(free[:n])
			free = free[n:]
		}
		if len(c.Finish()) != 1 || f.Fragment(packet, 1500) != nil || TooBig(header, packet, 1500) == 0 {
			t.Fatal("the work was not done")
		}
		f.Next(header)
		PseudoHeaderSum(client6, server6, protoTCP, 1)
	})
	if allocations != 0 {
		t.Errorf("%g allocations", allocations)
	}
}
