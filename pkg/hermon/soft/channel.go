package soft

import (
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// drainBudget is how many packets Drain takes in ahead of the polls that follow it.
const drainBudget = 32

// A channel is an epoll set of its own eventfd and the station's doorbell. So a
// peer wakes the sleeper itself, with no thread in between, and the sleeper runs
// the card in Drain.
type channel struct {
	device   *device
	epoll    int
	event    wire.FD
	teardown undo.Stack

	signalled bool // event is readable
	draining  bool
}

func (d *device) CreateChannel() (_ hermon.ChannelDriver, err error) {
	if d.failed.Load() {
		return nil, errFailed
	}
	c := &channel{device: d}
	defer c.teardown.UnwindOnError(&err)
	if c.event, err = wire.NewEvent(); err != nil {
		return nil, err
	}
	c.teardown.Push(c.event.Close)
	if c.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, err
	}
	c.teardown.Push(wire.FD(c.epoll).Close)
	for _, fd := range []wire.FD{c.event, d.self.Doorbell} {
		if err := unix.EpollCtl(c.epoll, unix.EPOLL_CTL_ADD, int(fd), &unix.EpollEvent{Events: unix.EPOLLIN}); err != nil {
			return nil, err
		}
	}
	// As on a card, so that Go's poller will take the descriptor.
	if err := unix.SetNonblock(c.epoll, true); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *channel) FD() int { return c.epoll }

func (c *channel) signal() {
	if !c.signalled && !c.draining {
		c.signalled = true
		c.event.Signal()
	}
}

func (c *channel) Drain() error {
	d := c.device
	d.mu.Lock()
	defer d.mu.Unlock()
	d.self.Doorbell.Clear()
	if c.signalled {
		c.signalled = false
		c.event.Clear()
	}
	if d.failed.Load() {
		return errFailed
	}
	c.draining = true
	d.run(budget{packets: drainBudget, bytes: cacheBudget})
	c.draining = false
	return nil
}

func (c *channel) Close() error { return c.teardown.Unwind() }

// run answers a bell. Ringing cancels the request for it, so the queues that stay
// armed ask again. Poll never does, which spares busy peers the system call.
func (d *device) run(b budget) {
	d.reap()
	d.receive(b)
	d.transmit()
	for _, cq := range d.armed {
		cq.listen()
	}
}
