package ipoib

import (
	"sync/atomic"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// An instantCard is the model until it is switched on. From then on it takes no time:
// sends complete as they are posted, and receives are made up. What is left to
// measure is the agent's own work. It serves one worker.
type instantCard struct {
	hermon.Provider
	// These are the worker's alone.
	on     bool
	memory []byte
	rings  []*instantRing
	// arrive fills in the next message and its completion, or reports that there is none.
	arrive func(*instantCard, *hermon.Completion) bool

	calls atomic.Int64 // that moved something; each is one cgo crossing on a real card

	// These two apply whether it is on or not.
	madeReliable  atomic.Int64 // queue pairs
	losesReliable bool         // sends on them neither arrive nor complete
}

func (c *instantCard) Open(name hermon.DeviceName) (hermon.DeviceDriver, error) {
	device, err := c.Provider.Open(name)
	return instantDevice{device, c}, err
}

// buffer takes the next receive buffer of a ring.
func (c *instantCard) buffer(ring int, completion *hermon.Completion) []byte {
	r := c.rings[ring]
	receive := r.posted[r.next%len(r.posted)]
	r.next++
	completion.ID = receive.ID
	return c.memory[receive.Buffer.Addr-new(hermon.MR).Span(c.memory).Addr:][:receive.Buffer.Length]
}

type instantDevice struct {
	hermon.DeviceDriver
	card *instantCard
}

func (d instantDevice) AllocPD() (hermon.PDDriver, error) {
	pd, err := d.DeviceDriver.AllocPD()
	return instantPD{pd, d.card}, err
}

func (d instantDevice) CreateCQ(size int, channel hermon.ChannelDriver) (hermon.CQDriver, int, error) {
	cq, granted, err := d.DeviceDriver.CreateCQ(size, channel)
	return &instantCQ{CQDriver: cq, card: d.card}, granted, err
}

type instantPD struct {
	hermon.PDDriver
	card *instantCard
}

func (p instantPD) AllocMR(size int) (hermon.MRDriver, error) {
	mr, err := p.PDDriver.AllocMR(size)
	if err == nil {
		p.card.memory = mr.Bytes()
	}
	return mr, err
}

func (p instantPD) CreateSRQ(depth int) (hermon.SRQDriver, int, error) {
	srq, granted, err := p.PDDriver.CreateSRQ(depth)
	ring := &instantRing{SRQDriver: srq, card: p.card}
	p.card.rings = append(p.card.rings, ring)
	return ring, granted, err
}

func (p instantPD) CreateQP(kind hermon.QPType, depths hermon.Depths, send, receive hermon.CQDriver, srq hermon.SRQDriver) (hermon.QPDriver, hermon.Depths, error) {
	sendCQ, receiveCQ := send.(*instantCQ), receive.(*instantCQ)
	receiveCQ.receives.Store(true)
	if srq != nil {
		srq = srq.(*instantRing).SRQDriver
	}
	qp, granted, err := p.PDDriver.CreateQP(kind, depths, sendCQ.CQDriver, receiveCQ.CQDriver, srq)
	if kind == hermon.RC {
		p.card.madeReliable.Add(1)
	}
	return instantQP{qp, sendCQ, kind}, granted, err
}

type instantRing struct {
	hermon.SRQDriver
	card   *instantCard
	posted []hermon.Receive // at first, which is all of them
	next   int
}

func (r *instantRing) PostReceive(batch []hermon.Receive) (int, error) {
	if r.posted == nil {
		r.posted = append(r.posted, batch...)
	}
	if !r.card.on {
		return r.SRQDriver.PostReceive(batch)
	}
	r.card.calls.Add(1)
	return len(batch), nil
}

type instantQP struct {
	hermon.QPDriver
	cq   *instantCQ
	kind hermon.QPType
}

func (q instantQP) PostSend(batch []hermon.Send) (int, error) {
	if q.kind == hermon.RC && q.cq.card.losesReliable {
		return len(batch), nil
	}
	if !q.cq.card.on {
		return q.QPDriver.PostSend(batch)
	}
	q.cq.card.calls.Add(1)
	q.cq.sent = append(q.cq.sent, hermon.Completion{ID: batch[len(batch)-1].ID})
	return len(batch), nil
}

type instantCQ struct {
	hermon.CQDriver
	card     *instantCard
	receives atomic.Bool
	sent     []hermon.Completion
}

func (cq *instantCQ) Poll(batch []hermon.Completion) (n int, err error) {
	switch card := cq.card; {
	case !card.on:
		return cq.CQDriver.Poll(batch)
	case !cq.receives.Load():
		n = copy(batch, cq.sent)
		cq.sent = cq.sent[:copy(cq.sent, cq.sent[n:])]
	case card.arrive != nil:
		for n < len(batch) && card.arrive(card, &batch[n]) {
			n++
		}
	}
	cq.card.calls.Add(int64(min(n, 1)))
	return n, nil
}

// replay has count messages arrive, round and round, and calls done after the last.
// The card writes only the start of each: the rest is zeros, as the buffers are.
func (c *instantCard) replay(ring int, qpn ib.QPN, messages [][]byte, count int, done func()) {
	const written = 128
	next := 0
	clear(c.memory)
	c.on, c.arrive = true, func(c *instantCard, completion *hermon.Completion) bool {
		if next == count {
			c.arrive = nil
			done()
			return false
		}
		message := messages[next%len(messages)]
		*completion = hermon.Completion{QPN: qpn, Length: uint32(len(message))}
		copy(c.buffer(ring, completion), message[:min(len(message), written)])
		next++
		return true
	}
}
