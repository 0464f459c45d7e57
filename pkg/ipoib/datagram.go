package ipoib

import (
	"encoding/binary"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// sendDatagrams puts a packet on the wire as RFC 4391 has it.
func (l *lane) sendDatagrams(to *destination, p *packet) {
	switch ip := p.payload(); {
	case p.offload.LargestPacket(len(ip)) > l.link.mtu():
		l.sendOversize(to, p)
	case p.offload.GSO != offload.GSONone:
		l.segmenter.Segment(p.offload, ip)
		l.sendPieces(to, p, &l.segmenter)
	default:
		offload.FinishChecksum(p.offload, ip)
		// The header takes the place of the end of the Ethernet header.
		datagram := p.frame[payloadAt-encapsulationLen:]
		putEncapsulation(datagram, p.etherType())
		l.datagrams.Send(l.aimAt(to), datapath.Part{Bytes: datagram, Buffer: p.buffer}, datapath.Part{})
	}
}

func (l *lane) sendPieces(to *destination, p *packet, pieces datapath.Cutter) {
	var header [encapsulationLen]byte
	putEncapsulation(header[:], p.etherType())
	l.datagrams.SendPieces(l.aimAt(to), header[:], pieces, p.buffer)
}

func (l *lane) aimAt(to *destination) datapath.Target {
	l.sendingTo = to
	return datapath.Target{AH: to.ah, QPN: to.address.QPN, QKey: l.link.broadcast.QKey}
}

func (l *lane) noteSent(head, body []byte) {
	l.traffic.DatagramsSent.Add(len(head) + len(body) - encapsulationLen)
	if t := l.in.tap.Load(); t != nil {
		capture(t, l.link.address, l.sendingTo.address.GID, etherType(binary.BigEndian.Uint16(head)), head[encapsulationLen:], body)
	}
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
func (l *lane) eachPiece(p *packet, h offload.Header, pieces datapath.Cutter, send func(*packet)) {
	header := make([]byte, offload.MaxHeaderLen)
	for {
		headerLen, payload, ok := pieces.Next(header)
		if !ok {
			return
		}
		l.recast(p, h, header[:headerLen], payload, send)
	}
}
