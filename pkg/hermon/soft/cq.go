package soft

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
)

// shortestModeration is about what waking a thread takes. A shorter period has
// passed by the time that the sleeper runs, so its CQ signals at once.
const shortestModeration = 100 * time.Microsecond

type completion struct {
	hermon.Completion
	qp *queuePair
	// sends counts the slots of the send queue that polling this frees. It is zero
	// for a receive.
	sends int
}

type completionQueue struct {
	device  *device
	channel *channel
	// ready is whether Poll has anything to report, for Poll to read without the lock.
	ready atomic.Bool
	// receivers counts the queue pairs whose receives complete here.
	receivers atomic.Int32

	entries    []completion
	head, tail int
	overrun    bool
	awaited    int // signalled sends that have yet to complete here

	armed      bool
	moderation hermon.Moderation
	held       int // completions since arming that moderation has not signalled
	timer      *time.Timer
}

func (d *device) CreateCQ(size int, signals hermon.ChannelDriver) (hermon.CQDriver, int, error) {
	if err := d.enter(); err != nil {
		return nil, 0, err
	}
	defer d.mu.Unlock()
	size = roundUp(size)
	if err := d.pin(size * queueEntrySize); err != nil {
		return nil, 0, err
	}
	cq := &completionQueue{device: d, entries: make([]completion, size)}
	cq.channel, _ = signals.(*channel)
	return cq, size, nil
}

func (cq *completionQueue) at(index int) *completion { return &cq.entries[index&(len(cq.entries)-1)] }

func (cq *completionQueue) push(c completion) {
	switch {
	case cq.overrun:
		return
	case cq.tail-cq.head == len(cq.entries):
		cq.overrun = true
		cq.device.raise(hermon.Event{Kind: hermon.EventQueueFailed})
		return
	case cq.tail == cq.head:
		cq.ready.Store(true)
	}
	*cq.at(cq.tail) = c
	cq.tail++
	if !cq.armed {
		return
	}
	if cq.held++; cq.held >= cq.moderation.Count {
		cq.signal()
	} else if cq.held == 1 {
		cq.timer.Reset(cq.moderation.Period)
	}
}

func (cq *completionQueue) Poll(batch []hermon.Completion) (int, error) {
	d := cq.device
	hasPackets := cq.receivers.Load() > 0 && d.self.Header.Packets.HasNews()
	switch {
	case d.failed.Load():
		return 0, errFailed
	case cq.ready.Load():
		d.mu.Lock()
	case !hasPackets && !d.self.Header.Acks.HasNews() || !d.mu.TryLock():
		// Whoever has the lock runs the card, and a poller is better off not sleeping on it.
		return 0, nil
	}
	defer d.mu.Unlock()
	d.reap()
	if hasPackets {
		d.receive(budget{packets: len(batch) - (cq.tail - cq.head), bytes: cacheBudget})
	}
	d.transmit()
	if cq.overrun {
		return 0, unix.EOVERFLOW
	}
	n := min(len(batch), cq.tail-cq.head)
	for i := range n {
		c := cq.at(cq.head + i)
		batch[i] = c.Completion
		c.release()
	}
	if cq.head += n; cq.head == cq.tail && n > 0 {
		cq.ready.Store(false)
	}
	return n, nil
}

func (c *completion) release() {
	if c.sends > 0 {
		c.qp.sends.held -= c.sends
	} else {
		c.qp.receives.held--
	}
	c.qp = nil
}

// purge removes a queue pair's completions, as ConnectX libraries do at RESET.
func (cq *completionQueue) purge(q *queuePair) {
	kept := cq.head
	for i := cq.head; i < cq.tail; i++ {
		if c := cq.at(i); c.qp == q {
			c.release()
		} else {
			*cq.at(kept) = *c
			kept++
		}
	}
	cq.tail = kept
	cq.ready.Store(cq.tail > cq.head || cq.overrun)
}

func (cq *completionQueue) Arm() error {
	d := cq.device
	if err := d.enter(); err != nil {
		return err
	}
	defer d.mu.Unlock()
	if !cq.armed {
		cq.armed, d.armed = true, append(d.armed, cq)
	}
	cq.listen()
	return nil
}

// listen has peers ring for whatever could complete on the queue, if it is armed.
func (cq *completionQueue) listen() {
	if !cq.armed {
		return
	}
	self, bell := cq.device.self, wire.Doorbell
	if cq.moderation.Count > 0 {
		bell = wire.Nudge // the card has to run, but the sleeper must not wake yet
	}
	if cq.receivers.Load() > 0 {
		self.Listen(&self.Header.Packets, bell)
	}
	if cq.awaited > 0 {
		self.Listen(&self.Header.Acks, bell)
	}
}

func (cq *completionQueue) disarm() {
	if cq.timer != nil {
		cq.timer.Stop()
	}
	cq.armed, cq.held, cq.device.armed = false, 0, without(cq.device.armed, cq)
}

func (cq *completionQueue) signal() {
	cq.disarm()
	cq.channel.signal()
}

func (cq *completionQueue) Moderate(count int, period time.Duration) error {
	d := cq.device
	if err := d.enter(); err != nil {
		return err
	}
	defer d.mu.Unlock()
	if period < shortestModeration || count < 2 {
		cq.moderation = hermon.Moderation{}
		return nil
	}
	cq.moderation = hermon.Moderation{Count: count, Period: period}
	cq.timer = time.AfterFunc(period, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if cq.held > 0 {
			cq.signal()
		}
	})
	cq.timer.Stop()
	return nil
}

func (cq *completionQueue) Close() error {
	d := cq.device
	d.mu.Lock()
	defer d.mu.Unlock()
	cq.disarm()
	d.unpin(len(cq.entries) * queueEntrySize)
	return nil
}
