package wire

import (
	"math/bits"
	"sync/atomic"
)

// An Inbox says which peers' links have news. It has two levels, so that finding
// none costs one load however many peers there are.
type Inbox struct {
	summary atomic.Uint64
	bells   atomic.Uint32
	_       uint32
	words   [MaxStations / 64]atomic.Uint64
	_       [line - 16]byte
}

// HasNews reports whether any slot is marked.
func (in *Inbox) HasNews() bool { return in.summary.Load() != 0 }

// Mark marks a slot.
func (in *Inbox) Mark(slot Slot) {
	setBit(&in.words[slot/64], slot%64)
	setBit(&in.summary, slot/64)
}

// setBit looks first, since a load leaves the cache line shared.
func setBit(word *atomic.Uint64, bit Slot) {
	if word.Load()&(1<<bit) == 0 {
		word.Or(1 << bit)
	}
}

// Take clears and returns the first marked slot from one slot up to, but not
// including, another. Only the inbox's owner calls it.
func (in *Inbox) Take(from, until Slot) (Slot, bool) {
	for marked := in.summary.Load() >> (from / 64) << (from / 64); marked != 0; marked &= marked - 1 {
		index := Slot(bits.TrailingZeros64(marked))
		word := in.words[index].Load()
		wanted := word
		if index == from/64 {
			wanted = word >> (from % 64) << (from % 64)
		}
		slot, lowest := index*64+Slot(bits.TrailingZeros64(wanted)), wanted&-wanted
		if wanted != 0 && slot >= until {
			break
		}
		in.words[index].And(^lowest)
		if word == lowest {
			// A peer that marks the word meanwhile may have seen the summary still set.
			in.summary.And(^(1 << index))
			if in.words[index].Load() != 0 {
				in.summary.Or(1 << index)
			}
		}
		if wanted != 0 {
			return slot, true
		}
	}
	return 0, false
}
