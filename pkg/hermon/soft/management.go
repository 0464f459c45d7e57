package soft

import (
	"context"
	"encoding/binary"
	"maps"
	"math/rand/v2"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ib/erf"
)

// What the kernel, whose part is played here, knows of a MAD.
const (
	shortestMAD  = 36
	methodOffset = 3
	tidOffset    = 8

	maxUnread = 1 << 16
)

// management is a station's share of its port's QP1.
type management struct {
	channels  []*saChannel
	reportsTo *saChannel

	claiming sync.Mutex // one claim at a time; taken before the device's lock
	granted  chan bool  // takes the switch's answer to it
}

type saChannel struct {
	device  *device
	agent   uint32 // the upper half of its transaction IDs
	inbox   wire.Queue[*erf.Datagram]
	pending map[uint64]time.Duration // the deadline of each transaction
}

func (d *device) OpenSA(hermon.PortNumber) (hermon.SAChannel, error) {
	d.claiming.Lock()
	defer d.claiming.Unlock()
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.mu.Unlock()
	c := &saChannel{device: d, agent: rand.Uint32() | 1, pending: make(map[uint64]time.Duration)}
	d.channels = append(d.channels, c)
	if d.reportsTo == nil {
		if d.reportsTo = c; !d.claimReports(true) {
			d.reportsTo = nil
		}
	}
	return c, nil
}

// claimReports asks the switch for the port's Reports, or gives them up, and lets
// go of the lock meanwhile. With no switch to ask, the next hello claims them.
func (d *device) claimReports(wanted bool) bool {
	if d.conn == nil {
		return true
	}
	granted := make(chan bool, 1)
	d.granted = granted
	d.conn.Send(wire.Message{Kind: wire.KindReports, Reports: wanted})
	d.mu.Unlock()
	defer d.mu.Lock()
	select {
	case answer := <-granted:
		return answer
	case <-time.After(wire.AnswerTimeout):
		return true
	}
}

func (m *management) answerClaim(granted bool) {
	if m.granted != nil {
		m.granted <- granted
		m.granted = nil
	}
}

func (c *saChannel) ReceivesReports() bool {
	c.device.mu.Lock()
	defer c.device.mu.Unlock()
	return c.device.reportsTo == c
}

func (c *saChannel) Send(to hermon.MADAddress, mad []byte, timeout time.Duration) error {
	d := c.device
	if err := d.enter(); err != nil {
		return err
	}
	defer d.mu.Unlock()
	if c.pending == nil {
		return os.ErrClosed
	}
	if len(mad) < shortestMAD || len(mad) > ib.MADLen {
		return unix.EINVAL
	}
	datagram := &erf.Datagram{
		SLID: d.port.LID, DLID: to.DLID, SL: to.SL, PKey: d.pkeyAt(to.PKeyIndex),
		SourceQPN: ib.ManagementQPN, DestQPN: to.QPN, QKey: to.QKey, Payload: make([]byte, ib.MADLen),
	}
	copy(datagram.Payload, mad)
	if to.QKey.IsControlled() {
		datagram.QKey = ib.ManagementQKey
	}
	if to.Global {
		header := d.globalHeader(&to.Address)
		datagram.GRH = &header
	}
	if !ib.Method(mad[methodOffset]).IsResponse() {
		binary.BigEndian.PutUint32(datagram.Payload[tidOffset:], c.agent)
		tid, at := binary.BigEndian.Uint64(datagram.Payload[tidOffset:]), now()
		maps.DeleteFunc(c.pending, func(_ uint64, deadline time.Duration) bool { return deadline <= at })
		if _, isOpen := c.pending[tid]; isOpen {
			return unix.EINVAL // as the kernel answers a second request with one ID
		}
		c.pending[tid] = at + timeout
	}
	if d.isActive() {
		d.conn.Offer(wire.Message{Kind: wire.KindMAD, Datagram: datagram})
	}
	return nil
}

func (d *device) deliverMAD(datagram *erf.Datagram) {
	mad := datagram.Payload
	if len(mad) < shortestMAD {
		return
	}
	if !ib.Method(mad[methodOffset]).IsResponse() {
		if d.reportsTo != nil {
			d.reportsTo.inbox.Push(datagram, maxUnread)
		}
		return
	}
	tid := binary.BigEndian.Uint64(mad[tidOffset:])
	for _, c := range d.channels {
		if now() < c.pending[tid] {
			delete(c.pending, tid)
			c.inbox.Push(datagram, maxUnread)
		}
	}
}

func (c *saChannel) Receive() ([]byte, hermon.MADAddress, error) {
	datagram, ok := c.inbox.Pop()
	d := c.device
	if err := d.enter(); err != nil {
		return nil, hermon.MADAddress{}, err
	}
	defer d.mu.Unlock()
	if !ok || c.pending == nil {
		return nil, hermon.MADAddress{}, os.ErrClosed
	}
	from := hermon.MADAddress{DLID: datagram.SLID, SL: datagram.SL, QPN: datagram.SourceQPN, QKey: datagram.QKey}
	from.PKeyIndex, _, _ = d.port.FindPKey(datagram.PKey)
	return datagram.Payload, from, nil
}

func (c *saChannel) Close() error {
	d := c.device
	d.claiming.Lock()
	defer d.claiming.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.channels, c.pending = without(d.channels, c), nil
	c.inbox.Close()
	if d.reportsTo == c {
		d.reportsTo = nil
		d.claimReports(false)
	}
	return nil
}

// noKernel stands for a host that runs no IPoIB of its own on the card.
type noKernel struct{}

func (d *device) OpenKernelGroups(hermon.PortNumber) (hermon.KernelGroups, error) {
	if d.failed.Load() {
		return nil, errFailed
	}
	return noKernel{}, nil
}

func (noKernel) Interfaces() ([]hermon.KernelInterface, error) { return nil, nil }

func (noKernel) Join(context.Context, hermon.KernelInterface, ib.GID, bool) (hermon.KernelMembership, error) {
	return nil, unix.ENODEV
}

func (noKernel) Close() error { return nil }
