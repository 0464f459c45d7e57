package offload

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
)

// Checksum adds b to the one's complement sum initial. The result is not inverted.
func Checksum(b []byte, initial uint16) uint16 {
	// The sum commutes with a byte swap (RFC 1071), so swap once instead of every word.
	return bits.ReverseBytes16(fold(sumLittleEndian(b, uint64(bits.ReverseBytes16(initial)))))
}

// PseudoHeaderSum returns the sum of the pseudo-header for length bytes of protocol.
// All 32 bits of length count, as they do in the kernel's BIG TCP packets.
func PseudoHeaderSum(src, dst netip.Addr, protocol uint8, length int) uint16 {
	return pseudoHeaderSum(nil, protocol, length, fold(addressSum(src)+addressSum(dst)))
}

func addressSum(addr netip.Addr) uint64 {
	b := addr.As16()
	if addr.Is4() {
		return uint64(Checksum(b[12:], 0))
	}
	return uint64(Checksum(b[:], 0))
}

func pseudoHeaderSum(addresses []byte, protocol uint8, length int, initial uint16) uint16 {
	return Checksum(addresses, fold(uint64(initial)+uint64(protocol)+uint64(uint32(length))))
}

// FinishChecksum completes the checksum of a checked packet that is not GSO, if h
// says that it needs one.
func FinishChecksum(h Header, packet []byte) {
	if h.NeedsChecksum && h.checksumWithin(len(packet)) {
		covered := packet[h.ChecksumStart:]
		putChecksum(covered[h.ChecksumOffset:], Checksum(covered, 0))
	}
}

// putChecksum never writes zero, which to UDP means that there is no checksum.
func putChecksum(field []byte, sum uint16) {
	if sum == 0xffff {
		sum = 0
	}
	be.PutUint16(field, ^sum)
}

// sumWords is the portable sum of little-endian words, not yet folded.
func sumWords(b []byte, sum uint64) uint64 {
	le := binary.LittleEndian
	var carry, carries uint64
	for ; len(b) >= 32; b = b[32:] {
		sum, carry = bits.Add64(sum, le.Uint64(b), 0)
		sum, carry = bits.Add64(sum, le.Uint64(b[8:]), carry)
		sum, carry = bits.Add64(sum, le.Uint64(b[16:]), carry)
		sum, carry = bits.Add64(sum, le.Uint64(b[24:]), carry)
		carries, _ = bits.Add64(carries, 0, carry)
	}
	// With its halves added, the sum has room for the few words that are left.
	sum = sum>>32 + sum&0xffffffff + carries
	for ; len(b) >= 4; b = b[4:] {
		sum += uint64(le.Uint32(b))
	}
	if len(b) >= 2 {
		sum += uint64(le.Uint16(b))
		b = b[2:]
	}
	if len(b) == 1 {
		sum += uint64(b[0])
	}
	return sum
}

// fold adds the four words of sum. Adding a number to its own rotation leaves the sum
// of its halves, with the carry wrapped around, in the upper half.
func fold(sum uint64) uint16 {
	half := uint32((sum + bits.RotateLeft64(sum, 32)) >> 32)
	return uint16((half + bits.RotateLeft32(half, 16)) >> 16)
}
