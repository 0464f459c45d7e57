package datapath

import (
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

const (
	datagramDepth = 1024
	// datagramPatience is long, since datagrams complete whatever the receiver does.
	datagramPatience = 100 * time.Millisecond
	// farewellLimit bounds the wait for the last sends before closing.
	farewellLimit = 100 * time.Millisecond
)

// Datagrams is a datagram queue pair on a worker. It keeps its number through every
// repair, because that is the address by which peers know it.
type Datagrams struct {
	*SendQueue
	QP *hermon.QP
	// Sent, if set, sees each datagram as it is queued.
	Sent func(head, body []byte)
	// Stalled and Starved count sends given up for want of room, and of a buffer.
	Stalled, Starved uint64

	attached  attachments
	resetting bool
	// attr is what was last set. A query would not do: virtual functions answer with
	// the physical port's P_Key index.
	attr hermon.QPAttr
}

// OpenDatagrams makes a queue pair with the given port, P_Key and Q_Key, which
// receives only on the first worker. failed is told when it needs Mend. Like Mend,
// Finish and Close, it blocks, so the worker itself must not call it.
func (w *Worker) OpenDatagrams(attr hermon.QPAttr, receives bool, failed func()) (*Datagrams, error) {
	var ring *Ring
	if receives {
		ring = w.Ring(DatagramRing)
	}
	attr.State = hermon.StateRTS
	qp, err := w.engine.PD.OpenQP(w.QPConfig(hermon.UD, datagramDepth, ring), attr)
	if err != nil {
		return nil, err
	}
	d := &Datagrams{QP: qp, attr: attr}
	w.Call(func() {
		d.SendQueue = w.NewSendQueue(qp, datagramDepth)
		d.Failed = func(error) { failed() }
	})
	return d, nil
}

// Send queues one datagram and reports whether it could. It waits for room rather
// than drop a packet because the card is a moment behind.
func (d *Datagrams) Send(to Target, head, body Part) bool {
	if d.resetting || !d.AwaitRoom(1, nil, datagramPatience) {
		d.Stalled++
		return false
	}
	if d.Sent != nil {
		d.Sent(head.Bytes, body.Bytes)
	}
	d.Add(to, head, body)
	return true
}

// A Cutter yields the pieces of a packet: a new header and a part of the original.
type Cutter interface {
	Next(header []byte) (headerLen int, payload []byte, ok bool)
}

// SendPieces sends each piece of a packet that lies in buffer, behind a link header.
// No payload is copied: the card gathers each datagram from its two parts.
func (d *Datagrams) SendPieces(to Target, linkHeader []byte, pieces Cutter, buffer *Buffer) {
	for more := true; more; {
		headers := d.worker.Allocate(SmallBuffer)
		if headers == nil {
			d.Starved++
			return
		}
		for room := headers.Bytes; more && len(room) >= len(linkHeader)+offload.MaxHeaderLen; {
			headerLen, payload, ok := pieces.Next(room[copy(room, linkHeader):])
			headerLen += len(linkHeader)
			more = ok && d.Send(to, Part{room[:headerLen], headers}, Part{payload, buffer})
			room = room[headerLen:]
		}
		headers.Release()
	}
}

// Mend brings the queue pair back to RTS with the given attributes.
func (d *Datagrams) Mend(wanted hermon.QPAttr) error {
	// First, so that a failure during the repair asks for another.
	d.worker.Call(func() { d.failing = false })
	current, err := d.QP.Query()
	if err != nil {
		return err
	}
	wanted.State = hermon.StateRTS
	running := current.State == hermon.StateRTS || current.State == hermon.StateSQE
	switch {
	case !running || d.attr.PKeyIndex != wanted.PKeyIndex:
		err = d.reset(wanted)
	case current.State == hermon.StateSQE || d.attr.QKey != wanted.QKey:
		err = d.QP.Modify(wanted, hermon.AttrQKey)
	}
	if err == nil {
		d.attr = wanted
	}
	return err
}

// reset is the only way out of ERR, and to another P_Key index.
func (d *Datagrams) reset(wanted hermon.QPAttr) error {
	d.worker.Call(func() {
		d.Post()
		d.resetting = true
	})
	d.worker.Quiesce(d.QP)
	// On the worker, since drivers clean the CQs and the queue's counters on the way.
	var err error
	d.worker.Call(func() {
		err = d.QP.Modify(hermon.QPAttr{State: hermon.StateReset}, 0)
		d.abandon()
	})
	if err != nil {
		return err
	}
	if err := d.QP.Advance(wanted); err != nil {
		return err
	}
	d.worker.Call(func() { d.resetting = false })
	return nil
}

// Finish lets the last sends go and stops the queue pair. When it returns, the tasks
// given to AfterSends have run.
func (d *Datagrams) Finish() {
	sent := make(chan struct{})
	d.worker.Do(func() { d.AfterSends(func() { close(sent) }) })
	select {
	case <-sent:
	case <-time.After(farewellLimit):
	}
	d.worker.Quiesce(d.QP)
	d.worker.Call(func() {
		d.resetting = true
		d.abandon()
	})
	d.worker.Call(func() {}) // comes after what abandon mailed
}

// Close frees the queue pair, which must be detached from its groups.
func (d *Datagrams) Close() error {
	err := d.QP.Close()
	d.worker.Call(d.SendQueue.Close)
	return err
}
