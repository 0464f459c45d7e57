package ipoib

import (
	"net/netip"
	"slices"
)

// heldOverhead makes a queue of tiny packets fill up too.
const heldOverhead = 256

// maxCrowd bounds the senders that a queue remembers, since a pod may have any number.
const maxCrowd = 1024

// A holdQueue keeps packets until the way is clear. They are copied to the heap,
// so that waiting never takes send buffers from traffic that can move.
type holdQueue struct {
	packets []packet
	bytes   int
	// crowding counts the bytes that each sender has offered since the queue became half full.
	crowding map[netip.Addr]int
}

func (q *holdQueue) isEmpty() bool { return len(q.packets) == 0 }

func (l *lane) hold(q *holdQueue, p *packet, limit int) {
	cost := len(p.frame) + heldOverhead
	if q.bytes+cost > limit || l.held+cost > maxHeldPerLane || l.worker.Usage.HeldBytes+cost > maxHeldPerWorker || q.isCrowdedBy(p, limit) {
		l.drop(dropHoldFull)
		return
	}
	l.chargeHold(q, cost)
	q.packets = append(q.packets, packet{frame: slices.Clone(p.frame), offload: p.offload, control: p.control})
}

// isCrowdedBy keeps the last quarter of the queue from a sender that floods it, so
// that the quiet ones beside it lose nothing.
func (q *holdQueue) isCrowdedBy(p *packet, limit int) bool {
	if q.bytes < limit/2 || p.control {
		q.crowding = nil
		return false
	}
	if q.crowding == nil || len(q.crowding) >= maxCrowd {
		q.crowding = make(map[netip.Addr]int)
	}
	sender, _ := ipAddresses(p.payload())
	q.crowding[sender] += len(p.frame) + heldOverhead
	return q.bytes > limit/4*3 && q.crowding[sender] > limit/8
}

func (l *lane) chargeHold(q *holdQueue, cost int) {
	q.bytes += cost
	l.held += cost
	l.worker.Usage.HeldBytes += cost
}

// shift passes the oldest packet to send, in a send buffer again, and removes it
// if send takes it.
func (l *lane) shift(q *holdQueue, send func(*packet) bool) bool {
	p := q.packets[0]
	if p.buffer = l.worker.Allocate(len(p.frame)); p.buffer == nil {
		l.drop(dropNoBuffer)
	} else {
		defer p.buffer.Release()
		p.frame = p.buffer.Bytes[:copy(p.buffer.Bytes, p.frame)]
		if !send(&p) {
			return false
		}
	}
	l.chargeHold(q, -len(p.frame)-heldOverhead)
	q.packets[0] = packet{}
	q.packets = q.packets[1:]
	return true
}

// replay empties the queue into send, which may hold packets anew.
func (l *lane) replay(q *holdQueue, send func(*packet)) {
	waiting := *q
	*q = holdQueue{}
	for !waiting.isEmpty() {
		l.shift(&waiting, func(p *packet) bool {
			send(p)
			return true
		})
	}
}

func (l *lane) discard(q *holdQueue, reason dropReason) {
	l.drops[reason] += uint64(len(q.packets))
	l.chargeHold(q, -q.bytes)
	q.packets = nil
}
