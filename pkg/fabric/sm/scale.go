package sm

import (
	"slices"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A scale lists the valid codes of MTU, rate or lifetime, from least to most.
type scale[T ~uint8] []T

var (
	mtus = scale[ib.MTU]{ib.MTU256, ib.MTU512, ib.MTU1024, ib.MTU2048, ib.MTU4096}
	// Not quite the order of Mbps: OpenSM allows for the leaner line code of FDR
	// and later, and so ranks 25 Gb/s above 30.
	rates     = scale[ib.Rate]{2, 5, 3, 11, 6, 4, 15, 19, 7, 8, 20, 12, 9, 10, 16, 13, 14, 17, 18, 21, 22, 23, 24}
	lifetimes = func() (s scale[ib.Lifetime]) {
		for code := range ib.Lifetime(64) {
			s = append(s, code)
		}
		return s
	}()
)

// A wish is what a request asks of one such value.
type wish[T ~uint8] struct {
	selector ib.Selector
	value    T
}

// wishOf is for the best there is, unless the mask has all of components.
func wishOf[T ~uint8](mask, components ib.ComponentMask, selector ib.Selector, value T) wish[T] {
	if !mask.Has(components) {
		return wish[T]{selector: ib.SelectBest}
	}
	return wish[T]{selector, value}
}

func (s scale[T]) less(a, b T) bool { return slices.Index(s, a) < slices.Index(s, b) }

func (s scale[T]) least(a, b T) T {
	if s.less(a, b) {
		return a
	}
	return b
}

func (s scale[T]) isValid(w wish[T]) bool {
	return w.selector == ib.SelectBest || slices.Contains(s, w.value)
}

func (s scale[T]) satisfies(value T, w wish[T]) bool {
	switch w.selector {
	case ib.SelectGreater:
		return s.less(w.value, value)
	case ib.SelectLess:
		return s.less(value, w.value)
	case ib.SelectExactly:
		return value == w.value
	default:
		return true
	}
}

// grant returns the most, up to limit, that satisfies w.
func (s scale[T]) grant(limit T, w wish[T]) (value T, ok bool) {
	for _, value := range slices.Backward(s[:slices.Index(s, limit)+1]) {
		if s.satisfies(value, w) {
			return value, true
		}
	}
	return 0, false
}
