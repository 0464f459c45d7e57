package ipoib

import (
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// signal sends one step of the handshake.
func (l *lane) signal(to *peer, h handshake) {
	h.from = l.link.address
	l.compose(MAC{}, agentMAC, typeHandshake, h.marshal(), func(p *packet) { l.sendTo(&to.destination, p) })
}

// receiveHandshake passes a step to the lane that it concerns. It gets there only
// after this batch's datagrams have been delivered, on which the fence relies.
func (l *lane) receiveHandshake(payload []byte, from origin) {
	h, ok := parseHandshake(payload)
	if !ok {
		l.drop(dropMalformedFromFabric)
		return
	}
	owner := l.in.lanes[int(h.lane)%len(l.in.lanes)]
	l.later(func() {
		if !owner.tryDo(func() { owner.handleHandshake(h, from.port()) }) {
			l.drop(dropWorkerBehind)
		}
	})
}

func (l *lane) handleHandshake(h handshake, from remotePort) {
	p := l.peers[h.from]
	if p != nil {
		p.heardFrom(from.lid)
	}
	switch h.step {
	case stepRequest, stepFence, stepGoodbye:
		l.answerSender(h, from)
	default:
		if p != nil && p.connection != nil && p.connection.id == h.id {
			p.connection.hear(h)
		} else {
			l.drop(dropStrayHandshake)
		}
	}
}

// reliableAttr is what both ends of a connection set. One PSN serves both
// directions, since only acknowledgements travel back.
func (l *lane) reliableAttr(to *peer, remote ib.QPN, psn ib.PSN, mtu ib.MTU) hermon.QPAttr {
	return hermon.QPAttr{
		State: hermon.StateRTS, Port: l.in.engine.Port.Number(), PKeyIndex: l.link.pkeyIndex,
		Route: to.route, PathMTU: mtu, RemoteQPN: remote, SendPSN: psn, ReceivePSN: psn,
		// 67 ms, eight times. Giving up early costs little: datagrams take over.
		AckTimeout: 14, Retries: 7,
		// A receiver without buffers slows its senders, 0.12 ms at a time. One that
		// never catches up is found by connection.sweep.
		RNRTimer: 7, RNRRetries: hermon.RetryForever,
	}
}

// connectionMTU is the largest that the path and our own port allow.
func (l *lane) connectionMTU(to *peer) ib.MTU {
	return min(ib.MTU(to.pathMTU.Load()), l.in.engine.Port.Info().MTU)
}

// connectionFailed handles the card's news of a queue pair that may be the lane's.
func (l *lane) connectionFailed(qpn ib.QPN) {
	l.closeConnections(func(_ *peer, qp *hermon.QP) bool { return qp != nil && qp.Number() == qpn })
}

func (l *lane) hangUpOn(p *peer) {
	l.closeConnections(func(other *peer, _ *hermon.QP) bool { return other == p })
}

func (l *lane) hangUpAll() { l.closeConnections(func(*peer, *hermon.QP) bool { return true }) }

func (l *lane) closeConnections(matches func(*peer, *hermon.QP) bool) {
	for _, c := range l.inbound {
		if matches(c.peer, c.qp) {
			c.refuse()
		}
	}
	for c := range l.outbound {
		if matches(c.peer, c.qp) {
			c.abort()
		}
	}
}
