package offload

import (
	"bytes"
	"math/bits"
	"testing"
)

func TestChecksumAgreesWithGopacket(t *testing.T) {
	lengths := []int{2044, 65535, 1<<18 - 1, 1 << 18, 1<<20 + 77}
	for n := range 400 {
		lengths = append(lengths, n)
	}
	for _, n := range lengths {
		// All zeros and all ones take the vector lanes to their two extremes.
		for _, b := range [][]byte{noise(n + 1)[1:], make([]byte, n), bytes.Repeat([]byte{0xff}, n)} {
			for _, initial := range []uint16{0, 0x1234, 0xffff} {
				want := referenceSum(b, initial)
				portable := bits.ReverseBytes16(fold(sumWords(b, uint64(bits.ReverseBytes16(initial)))))
				if got := Checksum(b, initial); got != want || portable != want {
					t.Fatalf("%d bytes from %#x: got %#x, portably %#x, want %#x", n, initial, got, portable, want)
				}
			}
		}
	}
}

func TestPseudoHeaderSumCountsLengthsAbove64KiB(t *testing.T) {
	for _, s := range []spec{{payload: noise(200000)}, {v6: true, payload: noise(200000)}} {
		h, packet := s.gso(1000)
		src, dst := s.addresses()
		want := be.Uint16(packet[h.ChecksumStart+h.ChecksumOffset:])
		if got := PseudoHeaderSum(src, dst, protoTCP, len(packet)-h.ChecksumStart); got != want {
			t.Errorf("from %s: got %#x, want %#x", src, got, want)
		}
	}
}

func TestFinishChecksumNeverWritesZero(t *testing.T) {
	s := spec{udp: true, payload: []byte{0, 0}}
	// A payload equal to the checksum without it makes the sum all ones.
	s.payload = s.wire()[ipv4Len+udpChecksum:][:2]
	h, packet := s.gso(0)
	h.GSO = GSONone
	FinishChecksum(h, packet)
	if got := be.Uint16(packet[ipv4Len+udpChecksum:]); got != 0xffff {
		t.Errorf("got %#x", got)
	}
}

func BenchmarkChecksum(b *testing.B) {
	packet := noise(2044)
	b.SetBytes(int64(len(packet)))
	for b.Loop() {
		Checksum(packet, 0)
	}
}
