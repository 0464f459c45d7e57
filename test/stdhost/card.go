package stdhost

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
)

const (
	ringSize = 512
	// slotSize takes the port's MTU, so a packet above the group's arrives and is noticed.
	slotSize = ib.GRHLen + 4096
)

// A card holds the host's queue pairs. Its memory is a ring of receive slots, then
// one of send slots.
type card struct {
	port              *hermon.Port
	pd                *hermon.PD
	memory            *hermon.MR
	channel           *hermon.Channel
	sendCQ, receiveCQ *hermon.CQ
	receiver, sender  *hermon.QP
	qkey              ib.QKey
	posted, completed int
}

// plugIn opens the port and joins the broadcast group, which gives the Q_Key and MTU.
func (h *Host) plugIn(fabricDir string) error {
	device, err := hermon.Open(soft.New(fabricDir, h.config.GUID), "soft0")
	if err != nil {
		return err
	}
	h.teardown.Push(device.Close)
	port := device.Ports()[0]
	err = lab.Eventually(func() error {
		if state := port.Info().State; state != hermon.PortActive {
			return fmt.Errorf("the port is %s", state)
		}
		return nil
	})
	if err != nil {
		return err
	}
	if h.admin, err = openAdmin(port, h.config.PKey); err != nil {
		return err
	}
	h.teardown.Push(h.admin.channel.Close)
	if h.broadcast, err = h.admin.joinBroadcast(); err != nil {
		return err
	}
	h.card = &card{port: port, qkey: h.broadcast.QKey}
	if err := h.openQueues(device); err != nil {
		return err
	}
	h.teardown.Push(h.closePaths)
	h.address = LinkAddress{Flags: flagRC, QPN: h.card.receiver.Number(), GID: port.Info().GID}
	for slot := range hermon.WorkID(ringSize) {
		if err := h.card.offer(slot); err != nil {
			return err
		}
	}
	return nil
}

func (h *Host) openQueues(device *hermon.Device) (err error) {
	c := h.card
	if c.pd, err = device.AllocPD(); err != nil {
		return err
	}
	h.teardown.Push(c.pd.Close)
	if c.memory, err = c.pd.AllocMR(2 * ringSize * slotSize); err != nil {
		return err
	}
	h.teardown.Push(c.memory.Close)
	if c.channel, err = device.CreateChannel(); err != nil {
		return err
	}
	h.teardown.Push(c.channel.Close)
	if c.receiveCQ, err = device.CreateCQ(hermon.CQConfig{Size: ringSize, Channel: c.channel}); err != nil {
		return err
	}
	h.teardown.Push(c.receiveCQ.Close)
	if c.sendCQ, err = device.CreateCQ(hermon.CQConfig{Size: ringSize}); err != nil {
		return err
	}
	h.teardown.Push(c.sendCQ.Close)
	if c.receiver, err = h.openQP(); err != nil {
		return err
	}
	if c.sender = c.receiver; h.config.SeparateSender {
		c.sender, err = h.openQP()
	}
	return err
}

func (h *Host) openQP() (*hermon.QP, error) {
	c := h.card
	index, _, err := c.port.PKeyFor(h.config.PKey)
	if err != nil {
		return nil, err
	}
	qp, err := c.pd.OpenQP(
		hermon.QPConfig{Type: hermon.UD, Depths: hermon.Depths{Send: ringSize, Receive: ringSize}, SendCQ: c.sendCQ, ReceiveCQ: c.receiveCQ},
		hermon.QPAttr{State: hermon.StateRTS, Port: c.port.Number(), PKeyIndex: index, QKey: c.qkey})
	if err == nil {
		h.teardown.Push(qp.Close)
	}
	return qp, err
}

func (c *card) slot(index int) []byte { return c.memory.Bytes()[index*slotSize:][:slotSize] }

func (c *card) offer(slot hermon.WorkID) error {
	_, err := c.receiver.PostReceive([]hermon.Receive{{ID: slot, Buffer: c.memory.Span(c.slot(int(slot)))}})
	return err
}

// send waits for room in the ring. One goroutine at a time may call it.
func (c *card) send(ah *hermon.AH, qpn ib.QPN, frame []byte) error {
	var batch [16]hermon.Completion
	for {
		n, err := c.sendCQ.Poll(batch[:])
		if err != nil {
			return err
		}
		c.completed += n
		for _, done := range batch[:n] {
			if done.Status != hermon.StatusSuccess {
				return fmt.Errorf("send: %s", done.Status)
			}
		}
		if c.posted-c.completed < ringSize {
			break
		}
		time.Sleep(100 * time.Microsecond)
	}
	slot := c.slot(ringSize + c.posted%ringSize)
	payload := c.memory.Span(slot[:copy(slot, frame)])
	n, err := c.sender.PostSend([]hermon.Send{{Parts: [2]hermon.Span{payload}, Signaled: true, AH: ah, QPN: qpn, QKey: c.qkey}})
	c.posted += n
	return err
}

// receive hands every datagram but the host's own multicast to deliver, until ctx ends.
func (c *card) receive(ctx context.Context, deliver func(from hermon.Completion, frame []byte)) error {
	var batch [64]hermon.Completion
	for armed := false; ctx.Err() == nil; {
		n, err := c.receiveCQ.Poll(batch[:])
		for _, got := range batch[:n] {
			if got.Status != hermon.StatusSuccess {
				return fmt.Errorf("receive: %s", got.Status)
			}
			if got.SourceLID != c.port.Info().LID || got.SourceQPN != c.sender.Number() {
				deliver(got, c.slot(int(got.ID))[ib.GRHLen:got.Length])
			}
			err = errors.Join(err, c.offer(got.ID))
		}
		if err == nil && n == 0 {
			if armed = !armed; armed {
				err = c.receiveCQ.Arm()
			} else {
				err = c.sleep()
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *card) sleep() error {
	const noticeCloseWithin = 50 // ms
	_, err := unix.Poll([]unix.PollFd{{Fd: int32(c.channel.FD()), Events: unix.POLLIN}}, noticeCloseWithin)
	if err != nil && !errors.Is(err, unix.EINTR) {
		return err
	}
	return c.channel.Drain()
}
