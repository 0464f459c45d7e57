package soft

import (
	"slices"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib/erf"
)

// A transmitter puts the requests of all queue pairs on their links.
type transmitter struct {
	backlog     []*queuePair // with requests yet to send
	unpublished []*link
	// These two only save allocating.
	stations []wire.StationID
	links    []*link

	sentPackets, sentBytes uint64
}

func (t *transmitter) schedule(q *queuePair) {
	if !q.inBacklog {
		q.inBacklog, t.backlog = true, append(t.backlog, q)
	}
}

// transmit sends all that can go now, and tells each receiver once.
func (d *device) transmit() {
	if len(d.backlog) == 0 {
		return
	}
	d.backlog = slices.DeleteFunc(d.backlog, func(q *queuePair) bool {
		q.inBacklog = q.advance()
		return !q.inBacklog
	})
	if len(d.backlog) > 0 {
		d.hurry()
	}
	if len(d.backlog) > 1 { // take turns at the room on a full link
		first := d.backlog[0]
		d.backlog = append(slices.Delete(d.backlog, 0, 1), first)
	}
	d.counters.SentPackets.Add(d.sentPackets)
	d.counters.SentBytes.Add(d.sentBytes)
	d.sentPackets, d.sentBytes = 0, 0
	for _, l := range d.unpublished {
		l.publish()
	}
	d.unpublished = d.unpublished[:0]
}

// launch puts a request on the link to each of its receivers. If one has no room,
// it does nothing and returns false: InfiniBand links hold back and do not drop.
func (d *device) launch(q *queuePair, index int) bool {
	r := q.sends.at(index)
	if !d.isActive() {
		d.drop(wire.DropLinkDown)
		return true
	}
	links := d.linksFor(r)
	for _, l := range links {
		if l.isFull() && (!l.stalled || q.kind == hermon.RC) {
			return false
		}
	}
	packet := wire.Packet{
		SLID: d.port.LID, DLID: r.route.DLID, PKey: d.pkeyAt(q.attr.PKeyIndex), PathMTU: q.attr.PathMTU,
		SourceQPN: q.number, DestQPN: r.qpn, QKey: r.qkey, PSN: r.psn, Parts: r.parts,
	}
	if q.kind == hermon.RC {
		packet.Flags |= wire.Reliable
	}
	if r.route.Global {
		packet.Flags |= wire.Global
	}
	d.sentPackets++
	d.sentBytes += uint64(packet.Length())
	if q.kind == hermon.UD && d.table.Capturing() {
		d.capture(&packet, r.route)
	}
	for _, l := range links {
		switch {
		case l.isFull():
			d.drop(wire.DropPeerStalled)
		case d.table.Loses():
			d.drop(wire.DropLoss)
		default:
			l.push(&packet, q, index)
		}
	}
	return true
}

func (d *device) linksFor(r *request) []*link {
	d.stations, d.links = d.stations[:0], d.links[:0]
	if to := r.route; to.DLID.IsMulticast() {
		d.stations = d.appendListeners(d.stations, to.DGID, to.DLID)
	} else {
		d.stations = append(d.stations, d.table.Unicast(to.DLID, wire.ContextOf(r.qpn)))
	}
	for _, id := range d.stations {
		if l := d.linkTo(id); l != nil {
			d.links = append(d.links, l)
		} else {
			d.drop(wire.DropNoRoute)
		}
	}
	return d.links
}

func (d *device) globalHeader(to *hermon.Address) erf.GRH {
	return erf.GRH{SGID: d.port.GID, DGID: to.DGID, TrafficClass: to.TrafficClass, FlowLabel: to.FlowLabel, HopLimit: to.HopLimit}
}

// appendPayload appends the payload of a packet of our own.
func (d *device) appendPayload(b []byte, packet *wire.Packet) []byte {
	for _, part := range packet.Parts {
		bytes, _ := d.self.Memory.Bytes(part)
		b = append(b, bytes...)
	}
	return b
}

func (d *device) capture(packet *wire.Packet, route *hermon.Route) {
	datagram := &erf.Datagram{
		SLID: packet.SLID, DLID: packet.DLID, SL: route.SL, PKey: packet.PKey, SourceQPN: packet.SourceQPN,
		DestQPN: packet.DestQPN, QKey: packet.QKey, PSN: packet.PSN, Payload: d.appendPayload(nil, packet),
	}
	if route.Global {
		header := d.globalHeader(&route.Address)
		datagram.GRH = &header
	}
	if !d.conn.Offer(wire.Message{Kind: wire.KindCapture, Datagram: datagram}) {
		d.drop(wire.DropNotCaptured)
	}
}
