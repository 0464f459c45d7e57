package offload

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func bigCoalescer() *Coalescer {
	c := NewCoalescer(maxParts)
	c.UDP, c.MaxLen4, c.MaxLen6 = true, 2<<20, 2<<20
	return c
}

func coalesce(c *Coalescer, packets [][]byte) []Merged {
	for _, packet := range packets {
		c.Add(slices.Clone(packet))
	}
	return c.Finish()
}

func expectRuns(t *testing.T, merged []Merged, want ...int) {
	t.Helper()
	var got []int
	for _, m := range merged {
		got = append(got, len(m.Parts))
	}
	if !slices.Equal(got, want) {
		t.Errorf("got runs of %v, want %v", got, want)
	}
}

func TestSegmentThenCoalesceIsTheIdentity(t *testing.T) {
	c := bigCoalescer()
	rapid.Check(t, func(t *rapid.T) {
		s, size := drawGSO(t)
		h, packet := s.gso(size)
		merged := coalesce(c, segment(h, packet))
		if len(merged) != 1 || merged[0].Header != h {
			t.Fatalf("got %d packets, the first with %+v; want one with %+v", len(merged), merged[0].Header, h)
		}
		expectPackets(t, [][]byte{slices.Concat(merged[0].Parts...)}, [][]byte{packet})
	})
}

func TestCoalescingKeepsEveryFlowAsItCame(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		flows := []spec{{port: 0}, {port: 1, v6: true}, {port: 2, udp: true}}
		var batch [][]byte
		want := make([][][]byte, len(flows))
		for range rapid.IntRange(1, 60).Draw(t, "packets") {
			s := &flows[rapid.IntRange(0, len(flows)-1).Draw(t, "flow")]
			s.payload = noise(rapid.SampledFrom([]int{100, 100, 100, 0, 50, 150}).Draw(t, "size"))
			s.flags = rapid.SampledFrom([]uint8{0, 0, 0, tcpPSH, tcpCWR, tcpFIN, tcpURG}).Draw(t, "flags")
			packet := s.wire()
			if rapid.IntRange(0, 9).Draw(t, "damage") == 9 {
				packet[len(packet)-1] ^= 1
			}
			batch, want[s.port] = append(batch, packet), append(want[s.port], packet)
			s.id++
			s.seq += uint32(len(s.payload))
		}
		got := make([][][]byte, len(flows))
		for _, m := range coalesce(bigCoalescer(), batch) {
			_, offset, _ := Transport(batch[m.First])
			port := be.Uint16(batch[m.First][offset:])
			got[port] = append(got[port], segment(m.Header, slices.Concat(m.Parts...))...)
		}
		for port := range flows {
			expectPackets(t, got[port], want[port])
		}
	})
}

func TestAnyDifferenceInTheHeadersEndsARun(t *testing.T) {
	for _, s := range []spec{{options: true}, {v6: true, options: true}} {
		s.payload = noise(200)
		h, _ := s.gso(100)
		for i := range h.HeaderLen {
			packets := s.segments(100)
			odd := packets[1]
			odd[i] ^= 0x40
			// Mend the checksums, or they would be the reason.
			if !s.v6 && i/2 != ipv4Checksum/2 {
				be.PutUint16(odd[ipv4Checksum:], 0)
				be.PutUint16(odd[ipv4Checksum:], ^referenceSum(odd[:h.ChecksumStart], 0))
			}
			if field := h.ChecksumStart + tcpChecksum; i/2 != field/2 {
				be.PutUint16(odd[field:], pseudoHeaderSum(addresses(odd), protoTCP, len(odd)-h.ChecksumStart, 0))
				FinishChecksum(h, odd)
			}
			if len(coalesce(bigCoalescer(), packets)) != 2 {
				t.Errorf("IPv6 %t: merged in spite of byte %d", s.v6, i)
			}
		}
	}
}

func TestCoalescerLimits(t *testing.T) {
	tcp, udp := spec{payload: noise(300000)}.segments(1000), spec{udp: true, payload: noise(700)}.segments(10)
	expectRuns(t, coalesce(NewCoalescer(8), tcp[:70]), 65, 5)
	expectRuns(t, coalesce(bigCoalescer(), tcp), maxParts, 300-maxParts)
	expectRuns(t, coalesce(NewCoalescer(8), udp[:2]), 1, 1)
	expectRuns(t, coalesce(bigCoalescer(), udp), maxUDPParts, 70-maxUDPParts)
}

func TestAFixedIDMergesOnlyWithDF(t *testing.T) {
	pair := func(df bool) [][]byte {
		return [][]byte{spec{df: df, payload: noise(9)}.wire(), spec{df: df, seq: 9, payload: noise(9)}.wire()}
	}
	expectRuns(t, coalesce(bigCoalescer(), pair(true)), 2)
	expectRuns(t, coalesce(bigCoalescer(), pair(false)), 1, 1)
}

func TestALonePacketLosesOnlyItsPadding(t *testing.T) {
	c, packet := NewCoalescer(1), spec{payload: noise(1)}.wire()
	merged := coalesce(c, [][]byte{append(packet, 0, 0, 0)})
	expectPackets(t, merged[0].Parts, [][]byte{packet})
	if merged[0].Header != (Header{}) {
		t.Errorf("got %+v", merged[0].Header)
	}
	expectRuns(t, c.Finish())
}
