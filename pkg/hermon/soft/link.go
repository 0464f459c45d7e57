package soft

import (
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
)

// A link is the sending end of a ring. The packets from reaped to produced are
// the receiver's to look at.
type link struct {
	device           *device
	peer             *peer
	ring             *wire.Link
	reaped, produced wire.Sequence
	origins          [wire.RingSize]origin
	isUnpublished    bool

	// stalled is set while the receiver takes nothing, and datagrams are spilled.
	stalled, hasSpill bool
	watchdog
}

// An origin is the request whose buffer a packet points at. It is zero once the
// packet no longer does.
type origin struct {
	qp    *queuePair
	index int
}

func (l *link) origin(at wire.Sequence) *origin { return &l.origins[at%wire.RingSize] }

func (l *link) isFull() bool { return l.produced-l.reaped == wire.RingSize }

func (l *link) push(packet *wire.Packet, q *queuePair, index int) {
	d, at, r := l.device, l.produced, q.sends.at(index)
	l.produced++
	entry := l.ring.Entry(at)
	entry.Packet = *packet
	entry.Post()
	if r.route.Global {
		header := d.globalHeader(&r.route.Address)
		*l.ring.GRH(at) = header.Marshal(packet.Length())
	}
	if l.stalled && q.kind == hermon.UD {
		l.spill(at, packet)
	} else {
		*l.origin(at) = origin{q, index}
		q.inFlight++
		r.copies++
	}
	if !l.isUnpublished {
		l.isUnpublished, d.unpublished = true, append(d.unpublished, l)
	}
	if !l.isWatched {
		l.watchdog, d.busy = watchdog{isWatched: true, mark: l.reaped}, append(d.busy, l)
	}
}

func (l *link) publish() {
	l.isUnpublished = false
	l.ring.Produce(l.produced)
	if s := l.peer.station; s != nil {
		s.Notify(&s.Header.Packets, l.device.id.Slot())
	}
}

// reap takes back the entries that receivers are done with. It may make room for
// more, so transmit has to follow.
func (d *device) reap() {
	acks := &d.self.Header.Acks
	for slot, ok := acks.Take(0, wire.MaxStations); ok; slot, ok = acks.Take(slot+1, wire.MaxStations) {
		if p := d.peerAt(slot); p != nil && p.out != nil {
			p.out.reap()
		}
	}
}

func (d *device) peerAt(slot wire.Slot) *peer {
	if d.peers == nil {
		return nil
	}
	return d.peers[slot]
}

func (l *link) reap() {
	consumed := l.ring.Consumed()
	if consumed == l.reaped || consumed-l.reaped > l.produced-l.reaped {
		return
	}
	if l.stalled {
		l.stalled, l.mark = false, consumed
	}
	for l.moved = true; l.reaped != consumed; {
		at := l.reaped
		l.reaped++
		if q := l.release(at); q != nil && q.kind == hermon.RC && !l.device.table.Loses() {
			q.hear(l.ring.Entry(at).State())
		}
	}
}

// release notes that nobody will read a packet's buffer again, and returns its
// queue pair unless that was known.
func (l *link) release(at wire.Sequence) *queuePair {
	o := l.origin(at)
	q := o.qp
	if q == nil {
		return nil
	}
	o.qp = nil
	q.inFlight--
	if q.kind == hermon.UD {
		q.sends.at(o.index).copies--
		q.retireDatagrams()
	}
	return q
}

// withdraw takes back all of the queue pair's packets that have not been claimed.
func (q *queuePair) withdraw() {
	for _, l := range q.device.busy {
		for at := l.reaped; at != l.produced && q.inFlight > 0; at++ {
			if o := l.origin(at); o.qp == q {
				l.ring.Entry(at).Move(wire.Posted, wire.State{Stage: wire.Withdrawn})
				o.qp = nil
				q.inFlight--
			}
		}
	}
}

// spill moves a datagram's payload into the link, which frees its buffer.
func (l *link) spill(at wire.Sequence, packet *wire.Packet) {
	l.hasSpill = true
	l.device.appendPayload(l.ring.Spill(at)[:0], packet)
	l.ring.Entry(at).Move(wire.Posted, wire.State{Stage: wire.Spilled})
}

// stall stops waiting for the receiver to copy datagrams. A card never waits for
// the far host's processor, so one that has stopped must hold up no other's traffic.
func (l *link) stall() {
	l.stalled = true
	for at := l.reaped; at != l.produced; at++ {
		if o := l.origin(at); o.qp != nil && o.qp.kind == hermon.UD {
			l.spill(at, &wire.Packet{Parts: o.qp.sends.at(o.index).parts})
			l.release(at)
		}
	}
}

// close loses the packets still on the link, as pulling a cable would.
func (l *link) close() {
	l.reap()
	for at := l.reaped; at != l.produced; at++ {
		if l.ring.Entry(at).Move(wire.Posted, wire.State{Stage: wire.Withdrawn}) {
			l.device.drop(wire.DropNoRoute)
		}
		l.release(at)
	}
	l.device.busy = without(l.device.busy, l)
	wire.Unmap(l.ring)
}
