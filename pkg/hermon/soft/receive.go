package soft

import (
	"math"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// cacheBudget is about how much one poll copies, so that it is still in the
// cache when the caller uses it.
const cacheBudget = 256 << 10

// A budget is how much may still be taken in.
type budget struct{ packets, bytes int }

var unlimited = budget{math.MaxInt, math.MaxInt}

func (b *budget) isSpent() bool { return b.packets <= 0 || b.bytes <= 0 }

// A receiver takes packets off all links.
type receiver struct {
	turn     wire.Slot // the link that comes first next time
	landings []landing // only saves allocating

	receivedPackets, receivedBytes uint64
}

// An arrival is a private copy of a packet, since its sender could change the original.
type arrival struct {
	wire.Packet
	grh     [ib.GRHLen]byte
	payload [2][]byte
	entry   *wire.Entry
	stage   wire.Stage
}

// claim reports whether the payload was the sender's to give all the time that it
// was being copied. Nothing may be completed before that is known.
func (a *arrival) claim(answer wire.State) bool { return a.entry.Move(a.stage, answer) }

// A landing is a packet in a receive buffer, not yet completed.
type landing struct {
	qp     *queuePair
	id     hermon.WorkID
	status hermon.Status
}

// catchUp takes in what has arrived. It precedes a change that would alter the
// fate of packets that a card would have dealt with by now.
func (d *device) catchUp() {
	d.reap()
	d.receive(unlimited)
	d.transmit()
}

// receive goes round the links that have news, once at most.
func (d *device) receive(b budget) {
	packets := &d.self.Header.Packets
	for _, lap := range [2][2]wire.Slot{{d.turn, wire.MaxStations}, {0, d.turn}} {
		for from, until := lap[0], lap[1]; !b.isSpent(); {
			slot, ok := packets.Take(from, until)
			if !ok {
				break
			}
			from, d.turn = slot+1, slot+1
			if p := d.peerAt(slot); p != nil && p.in != nil && d.consume(p, &b) {
				packets.Mark(slot)
			}
		}
	}
}

// consume takes packets off one link, and reports whether it left any.
func (d *device) consume(p *peer, b *budget) (more bool) {
	produced := p.in.Produced()
	if produced == p.consumed {
		return false
	}
	if produced-p.consumed > wire.RingSize {
		d.drop(wire.DropMalformed)
		p.consumed = produced
	}
	before := d.receivedBytes
	for ; p.consumed != produced && !b.isSpent(); p.consumed++ {
		if !d.arrive(p) {
			d.arrive(p) // it was withdrawn or spilled, either of which happens only once
		}
		b.packets--
		b.bytes -= int(d.receivedBytes - before)
		before = d.receivedBytes
	}
	d.counters.ReceivedPackets.Store(d.receivedPackets)
	d.counters.ReceivedBytes.Store(d.receivedBytes)
	p.in.Consume(p.consumed)
	p.station.Notify(&p.station.Header.Acks, d.id.Slot())
	return p.consumed != produced
}

// arrive deals with a link's next packet, unless its sender changes it meanwhile.
func (d *device) arrive(p *peer) (settled bool) {
	a := arrival{entry: p.in.Entry(p.consumed)}
	if a.stage = a.entry.State().Stage; a.stage != wire.Posted && a.stage != wire.Spilled {
		return true
	}
	a.Packet = a.entry.Packet
	if a.Flags&wire.Global != 0 {
		a.grh = *p.in.GRH(p.consumed)
	}
	switch {
	case !a.findPayload(p):
		d.drop(wire.DropMalformed)
	case d.port.State != hermon.PortActive:
		d.drop(wire.DropLinkDown)
	case !d.isAddressee(&a):
		d.drop(wire.DropAddress)
	case a.Flags&wire.Reliable != 0:
		return d.respond(&a)
	default:
		return d.deliverDatagram(&a)
	}
	return true
}

func (a *arrival) findPayload(from *peer) bool {
	if a.Length() > wire.MaxDatagram && (a.Flags&wire.Reliable == 0 || a.stage == wire.Spilled) {
		return false
	}
	if a.stage == wire.Spilled {
		a.payload[0] = from.in.Spill(from.consumed)[:a.Length()]
		return true
	}
	first, firstFits := from.station.Memory.Bytes(a.Parts[0])
	second, secondFits := from.station.Memory.Bytes(a.Parts[1])
	a.payload = [2][]byte{first, second}
	return firstFits && secondFits
}

func (d *device) isAddressee(a *arrival) bool {
	if a.DLID.IsMulticast() {
		return a.Flags == wire.Global && a.DestQPN == ib.MulticastQPN
	}
	return a.DLID == d.port.LID && (a.Flags&wire.Global == 0 || ib.DestinationGID(a.grh[:]) == d.port.GID)
}

// addressee returns the queue pair that a unicast packet names, or counts its drop.
func (d *device) addressee(a *arrival, kind hermon.QPType) *queuePair {
	if q := d.qps[a.DestQPN%maxQueuePairs]; q != nil && q.number == a.DestQPN && q.kind == kind {
		return q
	}
	d.drop(wire.DropNoQP)
	return nil
}

// admits makes the checks of a packet's headers, and counts its drop.
func (q *queuePair) admits(a *arrival) bool {
	var refusal wire.Drop
	switch {
	case q.attr.State < hermon.StateRTR || q.attr.State == hermon.StateError:
		refusal = wire.DropQPState
	case !a.PKey.Admits(q.device.pkeyAt(q.attr.PKeyIndex)):
		refusal = wire.DropPKey
	case q.kind == hermon.UD && a.QKey != q.attr.QKey:
		refusal = wire.DropQKey
	case q.kind == hermon.UD && q.receives.isEmpty():
		refusal = wire.DropNoReceive
	case q.kind == hermon.RC && (a.SLID != q.attr.Route.DLID || a.SourceQPN != q.attr.RemoteQPN):
		refusal = wire.DropWrongPeer
	default:
		return true
	}
	q.device.drop(refusal)
	return false
}

func (d *device) deliverDatagram(a *arrival) (settled bool) {
	d.landings = d.landings[:0]
	if a.DLID.IsMulticast() {
		isAttached := false
		for _, member := range d.groups[ib.DestinationGID(a.grh[:])] {
			if member.mlid != a.DLID {
				continue
			}
			if isAttached = true; member.qp.admits(a) {
				d.landings = append(d.landings, member.qp.land(a))
			}
		}
		if !isAttached {
			d.drop(wire.DropNotAttached)
		}
	} else if q := d.addressee(a, hermon.UD); q != nil && q.admits(a) {
		d.landings = append(d.landings, q.land(a))
	}
	claimed := a.claim(wire.State{Stage: wire.Accepted})
	for _, l := range d.landings {
		if claimed {
			l.complete(a)
		} else {
			l.qp.receives.putBack()
		}
	}
	return claimed
}

// headroom is what precedes the payload in a receive buffer.
func (q *queuePair) headroom() int {
	if q.kind == hermon.UD {
		return ib.GRHLen
	}
	return 0
}

// land copies a packet into the next receive buffer.
func (q *queuePair) land(a *arrival) landing {
	request := q.receives.take()
	buffer, _, ok := q.receives.domain.resolve(request.Buffer)
	switch {
	case !ok:
		return landing{q, request.ID, hermon.StatusLocalProtection}
	case len(buffer) < q.headroom()+a.Length():
		return landing{q, request.ID, hermon.StatusLocalLength}
	case a.Flags&wire.Global != 0:
		copy(buffer[:q.headroom()], a.grh[:])
	}
	buffer = buffer[q.headroom():]
	copy(buffer[copy(buffer, a.payload[0]):], a.payload[1])
	return landing{q, request.ID, hermon.StatusSuccess}
}

func (l landing) complete(a *arrival) {
	q, d := l.qp, l.qp.device
	c := completion{qp: q, ID: l.id, Status: l.status, QPN: q.number}
	if l.status != hermon.StatusSuccess {
		d.drop(wire.DropBadReceive)
		q.receiveCQ.push(c)
		q.enterError()
		return
	}
	c.Length = uint32(q.headroom() + a.Length())
	if q.kind == hermon.UD {
		c.SourceQPN, c.SourceLID, c.HasGRH = a.SourceQPN, a.SLID, a.Flags&wire.Global != 0
	}
	d.receivedPackets++
	d.receivedBytes += uint64(a.Length())
	q.receiveCQ.push(c)
}
