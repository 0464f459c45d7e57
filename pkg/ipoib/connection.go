package ipoib

import (
	"errors"
	"math/rand/v2"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	// connectionDepth holds two of the largest frames. More would only keep small ones waiting.
	connectionDepth = 32

	signalInterval = 100 * time.Millisecond
	requestTries   = 4
	fenceTries     = 10

	// After a failure the next attempt waits this long, doubling each time. A peer
	// that has never accepted starts higher: it is most likely a standard host.
	reconnectDelay    = 100 * time.Millisecond
	strangerDelay     = 2 * time.Second
	maxReconnectDelay = 5 * time.Minute
)

var errPeerStalled = errors.New("the peer has taken no frame for a second")

type phase uint8

const (
	phaseRequesting phase = iota
	phasePreparing        // the queue pair is being set up, off the worker
	phaseFencing
	phaseOpen
	phaseFinishing // the last sends are under way
	phaseClosed
)

// A connection carries a lane's frames to one agent. handshake.go shows its steps.
type connection struct {
	lane  *lane
	peer  *peer
	id    uint64
	phase phase

	qp     *hermon.QP
	queue  *datapath.SendQueue
	limits FrameLimits
	held   holdQueue

	openedAt, lastUsed time.Duration
	// What the last sweep saw, to tell a peer that has stopped taking frames.
	wasBusy   bool
	completed uint32
}

// connect starts a connection if one is due. Datagrams flow meanwhile.
func (l *lane) connect(to *peer) {
	if l.worker.Now() < to.connectAt || l.worker.Usage.Outbound >= maxConnections {
		return
	}
	c := &connection{lane: l, peer: to, id: rand.Uint64(), lastUsed: l.worker.Now()}
	to.connection, l.outbound[c] = c, struct{}{}
	l.worker.Usage.Outbound++
	l.connections.Add(1)
	l.sweepSoon()
	c.repeat(handshake{step: stepRequest}, requestTries)
}

// repeat sends a step until the connection moves on, and gives up after some tries.
func (c *connection) repeat(h handshake, tries int) {
	if tries == 0 {
		c.abort()
		return
	}
	l, during := c.lane, c.phase
	if c.peer.held.isEmpty() || during == phaseFencing { // a slow subnet manager uses up no tries
		c.signal(h)
		tries--
	}
	l.after(signalInterval, func() {
		if c.phase == during {
			c.repeat(h, tries)
		}
	})
}

func (c *connection) signal(h handshake) {
	h.lane, h.id = uint8(c.lane.number), c.id
	c.lane.signal(c.peer, h)
}

func (c *connection) hear(h handshake) {
	switch {
	case h.step == stepRefuse:
		c.close()
	case h.step == stepAccept && c.phase == phaseRequesting:
		c.prepare(h)
	case h.step == stepReady && c.phase == phaseFencing:
		c.phase, c.openedAt = phaseOpen, c.lane.worker.Now()
		c.sendHeld()
	}
}

func (c *connection) prepare(accept handshake) {
	l := c.lane
	c.phase, c.limits, c.peer.isAgent = phasePreparing, accept.limits, true
	fence := handshake{step: stepFence, psn: rand.N(ib.MaxPSN), mtu: min(accept.mtu, l.connectionMTU(c.peer))}
	attr := l.reliableAttr(c.peer, accept.qpn, fence.psn, fence.mtu)
	l.offWorker(func() func() {
		qp, err := l.in.engine.PD.OpenQP(l.worker.QPConfig(hermon.RC, connectionDepth, nil), attr)
		return func() {
			switch {
			case err != nil:
				l.in.log.WithError(err).WithField("peer", c.peer.address.GID).Warn("Cannot connect: using datagrams")
				c.abort()
			case c.phase != phasePreparing:
				l.destroy(qp, nil)
			default:
				c.phase, c.qp, fence.qpn = phaseFencing, qp, qp.Number()
				c.queue = l.worker.NewSendQueue(qp, connectionDepth)
				c.queue.Failed, c.queue.Resumed = c.fail, c.sendHeld
				c.repeat(fence, fenceTries)
			}
		}
	})
}

// take reports whether the connection has dealt with a packet. If not, the packet
// goes as datagrams.
func (c *connection) take(p *packet) bool {
	l := c.lane
	c.lastUsed = l.worker.Now()
	if c.phase == phaseOpen {
		l.checkWay(&c.peer.destination)
		c.send(p)
		return true
	}
	// Too large for datagrams, a packet waits for the answer rather than lower the
	// pod's path MTU for good; unless this peer has left us waiting before.
	oversize := p.offload.LargestPacket(len(p.payload())) > l.link.mtu() && (c.peer.isAgent || c.peer.failures == 0)
	if c.phase == phaseFencing || oversize || !c.held.isEmpty() {
		l.hold(&c.held, p, maxHeldConnection)
		return true
	}
	return false
}

func (c *connection) sweep() {
	switch busy := c.phase == phaseOpen && c.queue.Outstanding() > 0; {
	case busy && c.wasBusy && c.queue.Completed() == c.completed:
		c.fail(errPeerStalled)
	case c.lane.worker.Now()-c.lastUsed > connectionIdle:
		c.finish()
	default:
		if c.wasBusy = busy; busy {
			c.completed = c.queue.Completed()
		}
	}
}

func (c *connection) fail(err error) {
	if c.phase == phaseOpen {
		l := c.lane
		l.in.log.WithError(err).WithField("peer", c.peer.address.GID).Debug("A connection failed: using datagrams")
		c.peer.renewPath()
		l.resolicit(c.peer)
	}
	c.abort()
}

// finish ends a connection that is not needed, without losing what is under way.
func (c *connection) finish() {
	if c.phase != phaseOpen {
		c.abort()
		return
	}
	c.phase, c.peer.failures = phaseFinishing, 0
	c.queue.AfterSends(c.abort)
	c.lane.after(sweepInterval, c.abort)
	c.detach()
}

func (c *connection) abort() {
	if c.phase != phaseClosed && c.peer.isAgent {
		c.signal(handshake{step: stepGoodbye})
	}
	c.close()
}

func (c *connection) close() {
	l, was := c.lane, c.phase
	if was == phaseClosed {
		return
	}
	c.phase = phaseClosed
	delete(l.outbound, c)
	l.worker.Usage.Outbound--
	l.connections.Add(-1)
	if c.qp != nil {
		c.queue.Post() // nothing may be posted once the queue pair is going
		l.destroy(c.qp, c.queue)
	}
	if was == phaseFinishing {
		return
	}
	// Age alone proves nothing: it takes longer than this to find that no frame passes.
	if was == phaseOpen && c.queue.Proven && l.worker.Now()-c.openedAt > sweepInterval {
		c.peer.failures = 0
	}
	delay := strangerDelay
	if c.peer.isAgent {
		delay = reconnectDelay
	}
	c.peer.connectAt = l.worker.Now() + min(delay<<min(c.peer.failures, 12), maxReconnectDelay)
	c.peer.failures++
	c.detach()
}

// detach sends the waiting packets whichever way is open now.
func (c *connection) detach() {
	c.peer.connection = nil
	if c.lane.stopped {
		c.lane.discard(&c.held, dropSendFailed)
	}
	c.lane.replay(&c.held, c.lane.route)
}

// destroy frees a connection's queue pair, and then the buffers that it still had.
func (l *lane) destroy(qp *hermon.QP, queue *datapath.SendQueue) {
	l.in.tasks.Go(func() {
		l.worker.Quiesce(qp)
		if queue != nil {
			l.worker.Call(func() {
				queue.Close()
				l.drops[dropSendFailed] += queue.Lost
			})
		}
		_ = qp.Close() // fails only on a dead card
	})
}
