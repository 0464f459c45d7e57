package ipoib

import (
	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// Transmit takes a frame from the bridge. This file reads in the order in which
// it then travels; datagram.go and records.go put it on the wire.
func (l *lane) Transmit(frame []byte, buffer *datapath.Buffer) {
	p := &l.current
	*p = packet{frame: frame, buffer: buffer}
	if len(frame) < payloadAt || p.offload.Decode(frame, datapath.EthernetLen) != nil || p.offload.Check(p.payload(), len(p.payload())) != nil {
		l.drop(dropMalformedFromPod)
		return
	}
	switch kind, payload := p.etherType(), p.payload(); {
	case kind == typeARP:
		l.translateARPOut(p)
	case kind != typeIPv4 && kind != typeIPv6:
		l.drop(dropNotIP)
	case !isIP(kind, payload):
		l.drop(dropMalformedFromPod)
	case isND(payload):
		l.translateNDOut(p)
	default:
		if p.destination().IsGroup() {
			l.snoop(p)
		}
		l.route(p)
	}
}

// Lost implements [datapath.Transmitter].
func (l *lane) Lost(frames int) { l.drops[dropNoBuffer] += uint64(frames) }

// route finds a packet's next hop by its destination MAC.
func (l *lane) route(p *packet) {
	if p.destination().IsGroup() {
		l.sendMulticast(p)
		return
	}
	n := l.neighbours[p.destination()]
	if n == nil {
		if n = l.discoverNeighbour(p); n == nil {
			return
		}
	}
	n.lastUsed = l.worker.Now()
	if n.peer == nil {
		l.hold(&n.held, p, maxHeldUnresolved)
		return
	}
	if n.lastUsed >= n.attractAt {
		n.attractAt = n.lastUsed + datapath.AttractionLife
		l.uplink.Attract(p.destination())
	}
	l.sendToPeer(n.peer, p)
}

// sendToPeer chooses between the connection and datagrams.
func (l *lane) sendToPeer(to *peer, p *packet) {
	if p.etherType() == typeARP && arpOperation(p.payload()[arpFixedLen-1]) == arpReply {
		to.address.appendTo(ipoibARP.targetHardware(p.payload())[:0])
	}
	if !p.control && l.in.config.Mode != ModeDatagram {
		if to.connection == nil {
			l.connect(to)
		}
		if c := to.connection; c != nil && c.take(p) {
			return
		}
	}
	l.sendTo(&to.destination, p)
}

// compose makes a packet of the instance's own and lends it to send.
func (l *lane) compose(destination, source MAC, kind etherType, payload []byte, send func(*packet)) {
	l.assemble(packet{control: true}, payload, nil, func(p *packet) {
		putFrameHeader(p.frame, offload.Header{}, destination, source, kind)
		send(p)
	})
}

// recast lends to send a copy of a packet with another payload and offload header.
func (l *lane) recast(original *packet, h offload.Header, head, body []byte, send func(*packet)) {
	l.assemble(packet{offload: h}, head, body, func(p *packet) {
		putFrameHeader(p.frame, h, original.destination(), original.source(), original.etherType())
		send(p)
	})
}

func (l *lane) assemble(p packet, head, body []byte, send func(*packet)) {
	length := payloadAt + len(head) + len(body)
	if p.buffer = l.worker.Allocate(length); p.buffer == nil {
		l.drop(dropNoBuffer)
		return
	}
	defer p.buffer.Release()
	p.frame = p.buffer.Bytes[:length]
	copy(p.payload()[copy(p.payload(), head):], body)
	send(&p)
}
