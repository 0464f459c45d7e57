package soft

import (
	"context"
	"os"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
)

// Waits are counted in ticks and not read off a clock, so that a machine which
// stands still as a whole gives up on nobody.
const (
	tickInterval = 2 * time.Millisecond
	lagTicks     = 5  // until a receiver that polls too slowly is nudged
	stallTicks   = 10 // until a receiver's datagrams are spilled
	lingerTicks  = 50 // until an idle clock stops
	// A tick takes a thread from the host, which a card's timers do not. So after this
	// many that found nothing held up, the clock dozes for as many between two.
	dozeTicks = 8
)

var epoch = time.Now()

func now() time.Duration { return time.Since(epoch) }

// A clock ticks while anything that was sent is outstanding.
type clock struct {
	wake      chan struct{}
	ticksLeft int
	calmTicks int
	timed     []*queuePair // may have sends outstanding
	busy      []*link      // may hold packets
}

// A watchdog follows the receiver of a link from tick to tick.
type watchdog struct {
	isWatched bool
	moved     bool          // it took something since the last tick
	mark      wire.Sequence // the end of the packets being timed
	age       int           // their age in ticks
}

// watch starts the timers of a queue pair that has been given sends.
func (c *clock) watch(q *queuePair) {
	if !q.inTimers {
		q.inTimers, c.timed = true, append(c.timed, q)
	}
	if c.ticksLeft == 0 {
		c.rouse()
	}
	c.ticksLeft = lingerTicks
}

// hurry ends a doze, for a send that waits for its time.
func (c *clock) hurry() {
	if c.calmTicks >= dozeTicks {
		c.rouse()
	}
	c.calmTicks = 0
}

func (c *clock) rouse() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (d *device) keepTime(ctx context.Context) {
	timer := time.NewTimer(tickInterval)
	timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-d.wake:
			timer.Reset(tickInterval)
		case <-timer.C:
			if ticks := d.tick(); ticks > 0 {
				timer.Reset(time.Duration(ticks) * tickInterval)
			}
		}
	}
}

// tick returns how many intervals to wait for the next, or zero to stop.
func (d *device) tick() (wait int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.reap()
	if d.calmTicks++; slices.ContainsFunc(d.busy, (*link).isHeldUp) {
		d.calmTicks = 0
	}
	d.busy = slices.DeleteFunc(d.busy, func(l *link) bool { return !l.checkReceiver() })
	at := now()
	d.timed = slices.DeleteFunc(d.timed, func(q *queuePair) bool {
		if q.inTimers = q.sends.head < q.sends.tail; q.inTimers && q.kind == hermon.RC {
			if q.waitingSince != 0 {
				d.calmTicks = 0
			}
			q.checkAckTimer(at)
		}
		return !q.inTimers
	})
	d.transmit()
	if wait = 1; d.calmTicks >= dozeTicks {
		wait = dozeTicks
	}
	if len(d.timed) == 0 {
		d.ticksLeft = max(d.ticksLeft-wait, 0)
	}
	return min(wait, d.ticksLeft)
}

// isHeldUp reports whether packets that the last tick saw are still there.
func (l *link) isHeldUp() bool { return int32(l.mark-l.reaped) > 0 }

// checkReceiver keeps a link moving, and reports whether it still holds packets.
func (l *link) checkReceiver() bool {
	if l.reaped == l.produced {
		if l.hasSpill {
			l.ring.ReleaseSpill()
		}
		l.isWatched, l.hasSpill = false, false
		return false
	}
	moved := l.moved
	l.moved = false
	if int32(l.mark-l.reaped) <= 0 {
		l.mark, l.age = l.produced, 0
		return true
	}
	if l.age++; l.peer.station != nil && (!moved || l.age >= lagTicks) {
		l.peer.station.Nudge.Signal()
	}
	if l.age >= stallTicks && !l.stalled {
		l.stall()
	}
	return true
}

// answerNudges runs the card for a host that does not, until nudges is closed.
func (d *device) answerNudges(nudges *os.File) {
	var count [8]byte
	for {
		if _, err := nudges.Read(count[:]); err != nil {
			return
		}
		d.mu.Lock()
		d.run(unlimited)
		d.mu.Unlock()
	}
}
