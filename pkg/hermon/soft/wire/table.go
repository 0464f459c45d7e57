package wire

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A Context tells apart the stations that share a port. It is the top four bits
// of their queue pair numbers: 0 would give QP0 and QP1, and 15 the multicast QPN.
type Context uint8

// MaxContext is the last context; the first is 1.
const MaxContext Context = 14

// SerialBits is how much of a QPN is left to its station.
const SerialBits = 20

// ContextOf returns the context that a queue pair belongs to.
func ContextOf(qpn ib.QPN) Context { return Context(qpn >> SerialBits & 15) }

// Next returns the context after c, going round.
func (c Context) Next() Context { return c%MaxContext + 1 }

// A Table is the switch's forwarding state. Only the switch writes it.
type Table struct {
	loss      atomic.Uint64
	delay     atomic.Int64
	capturing atomic.Bool
	active    [MaxStations]atomic.Uint32
	unicast   [ib.FirstMulticastLID][16]atomic.Uint32
	multicast [ib.LastMulticastLID - ib.FirstMulticastLID + 1][MaxStations / 64]atomic.Uint64
}

// Route sends the packets for a unicast LID and a context to a station.
func (t *Table) Route(lid ib.LID, context Context, id StationID) {
	t.unicast[lid][context].Store(uint32(id))
	t.active[id.Slot()].Store(uint32(id))
}

// Unroute undoes Route, which also stops the station from sending.
func (t *Table) Unroute(lid ib.LID, context Context, id StationID) {
	t.active[id.Slot()].Store(0)
	t.unicast[lid][context].Store(0)
}

// IsActive reports whether a station's port carries packets.
func (t *Table) IsActive(id StationID) bool { return StationID(t.active[id.Slot()].Load()) == id }

// Unicast returns the station behind a LID and a context, or zero.
func (t *Table) Unicast(lid ib.LID, context Context) StationID {
	if lid >= ib.FirstMulticastLID {
		return 0
	}
	return StationID(t.unicast[lid][context].Load())
}

// SetMembers says which stations a multicast LID reaches.
func (t *Table) SetMembers(mlid ib.LID, members []StationID) {
	var bitmap [MaxStations / 64]uint64
	for _, id := range members {
		bitmap[id.Slot()/64] |= 1 << (id.Slot() % 64)
	}
	for i, word := range bitmap {
		t.multicast[mlid-ib.FirstMulticastLID][i].Store(word)
	}
}

// AppendMembers appends the active stations that a multicast LID reaches.
func (t *Table) AppendMembers(members []StationID, mlid ib.LID) []StationID {
	bitmap := &t.multicast[mlid-ib.FirstMulticastLID]
	for i := range bitmap {
		for word := bitmap[i].Load(); word != 0; word &= word - 1 {
			if id := t.active[i*64+bits.TrailingZeros64(word)].Load(); id != 0 {
				members = append(members, StationID(id))
			}
		}
	}
	return members
}

// Impair sets the share of packets that is lost, from 0 to 1, and the delay of the rest.
func (t *Table) Impair(loss float64, delay time.Duration) {
	t.loss.Store(math.Float64bits(loss))
	t.delay.Store(int64(delay))
}

// Loss returns the share of packets that is lost.
func (t *Table) Loss() float64 { return math.Float64frombits(t.loss.Load()) }

// Loses draws the fate of one packet.
func (t *Table) Loses() bool {
	loss := t.Loss()
	return loss != 0 && rand.Float64() < loss
}

// Delay returns how long each packet is held back.
func (t *Table) Delay() time.Duration { return time.Duration(t.delay.Load()) }

// SetCapturing tells senders whether to pass their datagrams to the switch too.
func (t *Table) SetCapturing(on bool) { t.capturing.Store(on) }

// Capturing returns what SetCapturing set.
func (t *Table) Capturing() bool { return t.capturing.Load() }
