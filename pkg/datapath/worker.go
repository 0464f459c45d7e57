package datapath

import (
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

const (
	// BatchSize is the most completions that a Receiver gets between flushes.
	BatchSize = 128

	// maxSends bounds the requests of all of a worker's queues together, because
	// each may complete (with a flush) and a CQ must never overrun.
	maxSends = 8192
)

// An armed CQ has a sleeper waiting, so the delay is kept well under the time it
// takes to wake one; it spares interrupts while the first is being served.
var moderation = hermon.Moderation{Count: 8, Period: 4 * time.Microsecond}

// A Worker moves packets between uplinks and queue pairs.
type Worker struct {
	// Usage is for the tenants to keep within limits of their own. Inbound counts the
	// connections that draw on a ring.
	Usage struct {
		HeldBytes, Outbound, Inbound int
		// CatchUpAt is when they may again wait for a peer that has fallen behind.
		CatchUpAt time.Duration
	}

	engine    *Engine
	mr        *hermon.MR
	channel   *hermon.Channel
	sendCQ    *hermon.CQ
	receiveCQ *hermon.CQ
	waker     *waker
	mailbox   mailbox
	teardown  undo.Stack

	epoch    time.Time
	now      time.Duration
	spinner  spinner
	stopping bool
	fault    error // of the card's queues, which are then left alone

	pool    []*stock
	sources []source
	reading readBatch

	queues      map[uint32]*SendQueue
	unposted    []*SendQueue
	lastQueue   uint32
	outstanding int

	rings       []*Ring
	receivers   map[ib.QPN]Receiver
	unflushed   []Receiver
	streak      int // messages since the last small batch
	completions [BatchSize]hermon.Completion
}

func newWorker(engine *Engine, sizes Sizes) (_ *Worker, err error) {
	w := &Worker{
		epoch:     time.Now(),
		engine:    engine,
		queues:    make(map[uint32]*SendQueue),
		receivers: make(map[ib.QPN]Receiver),
	}
	defer w.teardown.UnwindOnError(&err)
	if err := w.openQueues(engine.Port.Device(), engine.PD, sizes); err != nil {
		return nil, err
	}
	if w.waker, err = newWaker(w.channel.FD()); err != nil {
		return nil, err
	}
	w.teardown.Push(w.waker.close)

	done := make(chan struct{})
	w.mailbox.stopped = done
	go func() {
		defer close(done)
		w.run()
	}()
	w.teardown.Push(func() error {
		w.Do(func() { w.stopping = true })
		<-done
		w.mailbox.close()
		return nil
	})
	return w, nil
}

func (w *Worker) openQueues(device *hermon.Device, pd *hermon.PD, sizes Sizes) (err error) {
	if w.mr, err = pd.AllocMR(totalBytes(sizes.Pool) + totalBytes(sizes.Rings)); err != nil {
		return err
	}
	w.teardown.Push(w.mr.Close)
	memory, receives := w.mr.Bytes(), 0
	for _, class := range sizes.Pool {
		var s *stock
		s, memory = carve(class, memory)
		w.pool = append(w.pool, s)
	}
	for number, class := range sizes.Rings {
		ring := &Ring{number: number}
		ring.stock, memory = carve(class, memory)
		if ring.srq, err = pd.CreateSRQ(class.Count); err != nil {
			return err
		}
		w.teardown.Push(ring.srq.Close)
		if err := ring.refill(w.mr, 0, 0); err != nil {
			return err
		}
		w.rings, receives = append(w.rings, ring), receives+class.Count
	}

	if w.channel, err = device.CreateChannel(); err != nil {
		return err
	}
	w.teardown.Push(w.channel.Close)
	if w.sendCQ, err = device.CreateCQ(hermon.CQConfig{Size: maxSends, Channel: w.channel}); err != nil {
		return err
	}
	w.teardown.Push(w.sendCQ.Close)
	if w.receiveCQ, err = device.CreateCQ(hermon.CQConfig{Size: receives, Channel: w.channel, Moderation: moderation}); err != nil {
		return err
	}
	w.teardown.Push(w.receiveCQ.Close)
	return nil
}

// QPConfig describes a queue pair that this worker serves. With a nil ring it
// only sends.
func (w *Worker) QPConfig(kind hermon.QPType, sendDepth int, ring *Ring) hermon.QPConfig {
	config := hermon.QPConfig{Type: kind, Depths: hermon.Depths{Send: sendDepth, Receive: 1}, SendCQ: w.sendCQ, ReceiveCQ: w.receiveCQ}
	if ring != nil {
		config.SRQ, config.Depths.Receive = ring.srq, 0
	}
	return config
}

// Now returns the time since the worker started, as of the current batch.
func (w *Worker) Now() time.Duration { return w.now }

// BatchAge returns how far the clock is ahead of Now.
func (w *Worker) BatchAge() time.Duration { return time.Since(w.epoch) - w.now }

func (w *Worker) run() {
	spin := &w.spinner
	spin.epoch = w.epoch
	spin.takeThread()
	defer spin.meter.close()
	for !w.stopping {
		w.now = time.Since(w.epoch)
		w.mailbox.run()
		moved := w.readUplinks()
		w.postSends()
		moved += w.pollReceives()
		w.pollSends()
		switch {
		case moved == 0 && spin.goesOn(w.now):
			spin.pause()
		case moved > 0 || w.arm():
			spin.worked(w.now, time.Since(w.epoch))
		case !w.stopping && w.mailbox.mayRest():
			w.waker.sleep()
			w.drainChannel()
		}
	}
}

// arm asks for a signal at the next completion, and reports whether any came
// before the asking, since those give none.
func (w *Worker) arm() (busy bool) {
	if w.fault != nil {
		return false
	}
	w.check("arm", w.receiveCQ.Arm())
	if w.outstanding > 0 {
		w.check("arm", w.sendCQ.Arm())
	}
	return w.pollSends()+w.pollReceives() > 0
}

func (w *Worker) drainChannel() {
	if w.fault == nil {
		w.check("read the channel of", w.channel.Drain())
	}
}

// await serves the card, but no uplink and no mail, until ready reports true or
// patience runs out. Meanwhile frames wait in the uplinks' own queues.
func (w *Worker) await(patience time.Duration, ready func() bool) bool {
	w.postSends()
	for start := time.Now(); w.fault == nil; {
		moved := w.pollSends() + w.pollReceives()
		waited := time.Since(start)
		switch {
		case ready():
			return true
		case waited >= patience:
			return false
		case moved > 0:
		case waited < shortestSpin && w.now >= w.spinner.sharedUntil:
			w.spinner.pause()
		case !w.arm():
			w.waker.sleepOnChannel(patience - waited)
			w.drainChannel()
		}
	}
	return false
}

// check gives up on the card at its first failure. The worker goes on serving its
// mail, so that everything can be closed.
func (w *Worker) check(action string, err error) {
	if err == nil || w.fault != nil {
		return
	}
	w.fault = fmt.Errorf("%s a queue: %w", action, err)
	w.waker.forget(w.channel.FD())
	w.engine.fail(w.fault)
}
