package ipoib

import (
	"encoding/binary"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

const (
	// smallBuffer holds any datagram, or the headers of a burst of segments.
	smallBuffer = 8 << 10
	// datagramPatience is long, since datagrams complete whatever the receiver does.
	datagramPatience = 100 * time.Millisecond
)

// A cutter yields the pieces of a packet: a new header and a part of the original.
type cutter interface {
	Next(header []byte) (headerLen int, payload []byte, ok bool)
}

// sendDatagrams puts a packet on the wire as RFC 4391 has it. No payload is
// copied: the card gathers each segment from its header and the frame.
func (l *lane) sendDatagrams(to *destination, p *packet) {
	switch ip := p.payload(); {
	case p.offload.LargestPacket(len(ip)) > l.link.mtu():
		l.sendOversize(to, p)
	case p.offload.GSO != offload.GSONone:
		l.segmenter.Segment(p.offload, ip)
		l.sendPieces(to, p, &l.segmenter)
	case l.awaitDatagramRoom():
		offload.FinishChecksum(p.offload, ip)
		// The header takes the place of the end of the Ethernet header.
		datagram := p.frame[payloadAt-encapsulationLen:]
		putEncapsulation(datagram, p.etherType())
		l.postDatagram(to, datapath.Part{Bytes: datagram, Buffer: p.buffer}, datapath.Part{})
	}
}

func (l *lane) sendPieces(to *destination, p *packet, pieces cutter) {
	for more := true; more; {
		headers := l.worker.Allocate(smallBuffer)
		if headers == nil {
			l.drop(dropNoBuffer)
			return
		}
		more = l.sendBurst(to, p, pieces, headers)
		headers.Release()
	}
}

// sendBurst sends as many pieces as have room for their headers in one buffer.
func (l *lane) sendBurst(to *destination, p *packet, pieces cutter, headers *datapath.Buffer) (more bool) {
	for room := headers.Bytes; len(room) >= encapsulationLen+offload.MaxHeaderLen; {
		headerLen, payload, ok := pieces.Next(room[encapsulationLen:])
		if !ok || !l.awaitDatagramRoom() {
			return false
		}
		header := room[:encapsulationLen+headerLen]
		putEncapsulation(header, p.etherType())
		l.postDatagram(to, datapath.Part{Bytes: header, Buffer: headers}, datapath.Part{Bytes: payload, Buffer: p.buffer})
		room = room[len(header):]
	}
	return true
}

func (l *lane) awaitDatagramRoom() bool {
	if l.resetting || !l.datagrams.AwaitRoom(1, nil, datagramPatience) {
		l.drop(dropSendStalled)
		return false
	}
	return true
}

func (l *lane) postDatagram(to *destination, head, body datapath.Part) {
	l.traffic.DatagramsSent.add(len(head.Bytes) + len(body.Bytes) - encapsulationLen)
	if t := l.in.tap.Load(); t != nil {
		t.add(l.link.address, to.address.GID, etherType(binary.BigEndian.Uint16(head.Bytes)), head.Bytes[encapsulationLen:], body.Bytes)
	}
	l.datagrams.Add(datapath.Target{AH: to.ah, QPN: to.address.QPN, QKey: l.link.broadcast.QKey}, head, body)
}

// sendOversize does what a router does before a link of smaller MTU. Cards do not:
// they send up to 4096 bytes whatever the group's MTU.
func (l *lane) sendOversize(to *destination, p *packet) {
	ip := p.payload()
	switch {
	case p.control:
		l.drop(dropTooBig)
	case !offload.MayFragment(ip):
		l.drop(dropTooBig)
		var message [1280]byte
		if n := offload.TooBig(message[:], ip, l.link.mtu()); n > 0 {
			l.tellPods(p.source(), ipType(ip), message[:n])
		}
	case p.offload.GSO != offload.GSONone:
		var segmenter offload.Segmenter
		segmenter.Segment(p.offload, ip)
		l.eachPiece(p, offload.Header{}, &segmenter, func(segment *packet) { l.sendDatagrams(to, segment) })
	default:
		offload.FinishChecksum(p.offload, ip)
		if l.fragmenter.Fragment(ip, l.link.mtu()) != nil {
			l.drop(dropMalformedFromPod)
			return
		}
		l.sendPieces(to, p, &l.fragmenter)
	}
}

// eachPiece lends a copy of each piece to send, for the rare packet that is cut
// and then treated further.
func (l *lane) eachPiece(p *packet, h offload.Header, pieces cutter, send func(*packet)) {
	header := make([]byte, offload.MaxHeaderLen)
	for {
		headerLen, payload, ok := pieces.Next(header)
		if !ok {
			return
		}
		l.recast(p, h, header[:headerLen], payload, send)
	}
}
