package ipoib

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

const (
	// inboundIdle outlasts the sender's own limit, so it matters only if that died.
	inboundIdle = 2 * connectionIdle
	// inboundSetupLimit frees a connection whose sender never came back.
	inboundSetupLimit = 5 * time.Second
)

type inboundKey struct {
	from LinkAddr
	lane uint8
}

// An inbound is the receiving end of a connection.
type inbound struct {
	lane     *lane
	key      inboundKey
	port     remotePort
	peer     *peer
	id       uint64
	phase    phase
	qp       *hermon.QP
	lastUsed time.Duration

	// The record that is being put together from several messages.
	pieces  [][]byte
	kept    []*datapath.Buffer
	length  int
	missing int
}

func (l *lane) answerSender(h handshake, from remotePort) {
	key := inboundKey{h.from, h.lane}
	c := l.inbound[key]
	if c != nil && c.id != h.id {
		if h.step != stepRequest {
			l.drop(dropStrayHandshake)
			return
		}
		c.close() // its sender has given it up
		c = nil
	}
	switch {
	case h.step == stepGoodbye && c == nil:
		l.drop(dropStrayHandshake)
	case h.step == stepGoodbye:
		l.worker.Settle() // its last frames may still be in the CQ
		c.close()
	case c != nil:
		c.hear(h)
	default:
		if p := l.peerAt(h.from); p == nil {
			return
		} else if h.step == stepFence || l.in.config.Mode == ModeDatagram || !l.hasPlaceFor(from) {
			l.signal(p, handshake{step: stepRefuse, lane: h.lane, id: h.id})
		} else {
			l.accept(&inbound{lane: l, key: key, port: from, peer: p, id: h.id, lastUsed: l.worker.Now()})
		}
	}
}

func (l *lane) hasPlaceFor(port remotePort) bool {
	return l.worker.Usage.Inbound < maxConnections && l.places[port] < maxConnectionsPerPort
}

func (l *lane) accept(c *inbound) {
	l.inbound[c.key] = c
	l.worker.Usage.Inbound++
	l.places[c.port]++
	l.connections.Add(1)
	c.peer.inbound++
	l.sweepSoon()
	l.checkWay(&c.peer.destination)
	attr := hermon.QPAttr{State: hermon.StateInit, Port: l.in.engine.Port.Number(), PKeyIndex: l.link.pkeyIndex}
	c.prepare(phaseFencing, func() (*hermon.QP, error) {
		return l.in.engine.PD.OpenQP(l.worker.QPConfig(hermon.RC, 1, l.worker.Ring(datapath.ConnectionRing)), attr)
	})
}

// prepare works on the queue pair off the worker, and then answers the sender.
func (c *inbound) prepare(next phase, work func() (*hermon.QP, error)) {
	l := c.lane
	c.phase, c.qp = phasePreparing, nil // the task has it for now
	l.offWorker(func() func() {
		qp, err := work()
		return func() {
			switch c.qp = qp; {
			case c.phase == phaseClosed:
				c.free()
			case err != nil:
				l.in.log.WithError(err).WithField("peer", c.key.from.GID).Warn("Cannot accept a connection: using datagrams")
				c.phase = phaseFinishing // the queue pair is ours to free again
				c.refuse()
			default:
				c.phase = next
				l.worker.Listen(qp.Number(), c)
				c.answer()
			}
		}
	})
}

func (c *inbound) hear(h handshake) {
	if h.step != stepFence || c.phase != phaseFencing {
		c.answer() // again: the first was lost
		return
	}
	qp, attr := c.qp, c.lane.reliableAttr(c.peer, h.qpn, h.psn, h.mtu)
	c.prepare(phaseOpen, func() (*hermon.QP, error) { return qp, qp.Advance(attr) })
}

func (c *inbound) answer() {
	l := c.lane
	switch c.phase {
	case phaseFencing:
		// The sender lowers the MTU to that of the path, which is the same both ways.
		c.signal(handshake{step: stepAccept, qpn: c.qp.Number(), mtu: l.in.engine.Port.Info().MTU, limits: l.in.config.Limits})
	case phaseOpen:
		c.signal(handshake{step: stepReady})
	default:
	}
}

func (c *inbound) signal(h handshake) {
	h.lane, h.id = c.key.lane, c.id
	c.lane.signal(c.peer, h)
}

// Receive takes one message. records.go gives the format.
func (c *inbound) Receive(completion *hermon.Completion, buffer *datapath.Buffer) {
	l := c.lane
	if completion.Status != hermon.StatusSuccess {
		c.breakOff(dropReceiveFailed)
		return
	}
	if c.phase != phaseOpen {
		l.drop(dropReceiveFailed)
		return
	}
	c.lastUsed = l.worker.Now()
	message := buffer.Bytes[:completion.Length]
	if c.missing > 0 {
		c.gather(message, buffer)
		return
	}
	for len(message) > 0 && c.phase == phaseOpen {
		switch length, ok := recordLength(message); {
		case !ok:
			c.breakOff(dropMalformedFromFabric)
		case length > len(message):
			c.length, c.missing = length, length
			c.gather(message, buffer)
			return
		default:
			c.receiveRecord(message[:length], nil, length)
			message = message[length:]
		}
	}
}

func (c *inbound) gather(piece []byte, buffer *datapath.Buffer) {
	if c.phase != phaseOpen || len(piece) != min(c.missing, datapath.MessageSize) {
		c.breakOff(dropMalformedFromFabric)
		return
	}
	l := c.lane
	if c.missing -= len(piece); c.missing == 0 {
		c.pieces = append(c.pieces, piece)
		c.receiveRecord(c.pieces[0], c.pieces[1:], c.length)
		c.letGo()
		return
	}
	if l.worker.Ring(datapath.ConnectionRing).Keep(buffer) {
		c.kept = append(c.kept, buffer)
	} else {
		piece = slices.Clone(piece)
	}
	c.pieces = append(c.pieces, piece)
}

// letGo returns a record's buffers, which the ring posts again only after Flush.
func (c *inbound) letGo() {
	for _, buffer := range c.kept {
		c.lane.worker.Ring(datapath.ConnectionRing).Return(buffer)
	}
	clear(c.pieces)
	c.pieces, c.kept = c.pieces[:0], c.kept[:0]
}

// Flush implements [datapath.Receiver].
func (c *inbound) Flush() { c.lane.Flush() }

// receiveRecord is the only way in for a packet that is trusted without its
// checksum: the connection's own CRCs have covered it.
func (c *inbound) receiveRecord(head []byte, rest [][]byte, length int) {
	l := c.lane
	var h offload.Header
	kind, ip := etherType(binary.BigEndian.Uint16(head[etherTypeAt:])), head[payloadAt:]
	if !isIP(kind, ip) || isND(ip) || h.Decode(head, datapath.EthernetLen) != nil || h.Check(ip, length-payloadAt) != nil {
		l.drop(dropMalformedFromFabric)
		return
	}
	l.traffic.FramesReceived.Add(length - payloadAt)
	if t := l.in.tap.Load(); t != nil {
		capture(t, c.key.from, l.link.address.GID, kind, ip, rest...)
	}
	l.deliver(h, head[payloadAt-offload.JumboOptionLen:], rest, length-payloadAt, false)
}

// breakOff ends a connection from within Receive, which may not send.
func (c *inbound) breakOff(reason dropReason) {
	c.lane.drop(reason)
	if c.phase == phaseOpen {
		c.phase = phaseFinishing
		c.lane.do(c.refuse)
	}
}

func (c *inbound) refuse() {
	if c.phase != phaseClosed {
		c.signal(handshake{step: stepRefuse})
		c.close()
	}
}

func (c *inbound) close() {
	l := c.lane
	if c.phase != phasePreparing {
		c.free()
	}
	if c.phase == phaseOpen && c.missing > 0 {
		l.drop(dropReceiveFailed)
	}
	c.phase = phaseClosed
	c.letGo()
	delete(l.inbound, c.key)
	l.connections.Add(-1)
	c.peer.inbound--
}

// free gives up the connection's place only when its queue pair is gone. A peer could
// otherwise ask faster than the card works, and each pending call takes a thread.
func (c *inbound) free() {
	l, qp := c.lane, c.qp
	l.offWorker(func() func() {
		if qp != nil {
			l.worker.Quiesce(qp)
			l.worker.Call(func() { l.worker.Unlisten(qp.Number()) })
			_ = qp.Close() // fails only on a dead card
		}
		return func() {
			l.worker.Usage.Inbound--
			if l.places[c.port]--; l.places[c.port] == 0 {
				delete(l.places, c.port)
			}
		}
	})
}

// sweepInbound returns how many connections will expire.
func (l *lane) sweepInbound() (expiring int) {
	for _, c := range l.inbound {
		if idle := l.worker.Now() - c.lastUsed; idle > inboundIdle || c.phase != phaseOpen && idle > inboundSetupLimit {
			c.refuse()
		}
		expiring++
	}
	return expiring
}
