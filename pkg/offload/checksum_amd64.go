package offload

import "golang.org/x/sys/cpu"

// No library is used because none is faster. On an AMD EPYC, 2 KiB took 15 ns here,
// 18 ns in Tailscale's wireguard-go, which comes only as part of an untagged fork's TUN
// package, and 62 ns in gVisor. At 64 bytes all took 4 to 5 ns.

const (
	vectorBlock = 64
	// Below minVectorLen, gathering the lanes costs more than the vectors save.
	minVectorLen = 128
	// Up to maxVectorLen, no 32-bit lane can overflow.
	maxVectorLen = 1 << 18
)

func sumLittleEndian(b []byte, sum uint64) uint64 {
	for len(b) >= minVectorLen && cpu.X86.HasAVX2 {
		n := min(len(b), maxVectorLen) &^ (vectorBlock - 1)
		sum += sumAVX2(b[:n])
		b = b[n:]
	}
	return sumWords(b, sum)
}

// sumAVX2 adds the little-endian words of one or more whole blocks.
//
//go:noescape
func sumAVX2(b []byte) uint64
