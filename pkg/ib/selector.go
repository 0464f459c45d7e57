package ib

// A Selector says how a request's MTU, rate or lifetime is to be compared.
type Selector uint8

// The selectors that exist. An answer carries [SelectExactly].
const (
	SelectGreater Selector = iota
	SelectLess
	SelectExactly
	SelectBest
)

// A Lifetime is the code for how long a packet may be under way: 4.096 µs × 2^n.
type Lifetime uint8

func packSelected[T ~uint8](selector Selector, value T) byte {
	return byte(selector)<<6 | byte(value)&0x3f
}

func unpackSelected[T ~uint8](b byte) (Selector, T) { return Selector(b >> 6), T(b & 0x3f) }

const (
	flowLabelMask = 1<<20 - 1
	low24Bits     = 1<<24 - 1
)

func bitIf(set bool, bit byte) byte {
	if set {
		return bit
	}
	return 0
}
