package hermon

import (
	"io"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fakeCard moves no data. It counts its objects and fails any call on demand.
type fakeCard struct {
	events chan Event

	mu     sync.Mutex
	faults map[string]error
	live   int
	port   PortInfo
}

func newFakeCard() *fakeCard {
	return &fakeCard{
		events: make(chan Event),
		faults: make(map[string]error),
		port:   PortInfo{State: PortActive, LID: 7, GID: ib.NewGID(ib.DefaultSubnetPrefix, 0x100001), MTU: ib.MTU2048, PKeys: []ib.PKey{0xffff, 0, 0x0010, 0x8010, 0x0020}},
	}
}

func (c *fakeCard) locked(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
}

func (c *fakeCard) fail(call string, err error) { c.locked(func() { c.faults[call] = err }) }

func (c *fakeCard) fault(call string) (err error) {
	c.locked(func() { err = c.faults[call] })
	return err
}

func (c *fakeCard) objects() (live int) {
	c.locked(func() { live = c.live })
	return live
}

func (c *fakeCard) create(call string) (*fakeObject, error) {
	if err := c.fault(call); err != nil {
		return nil, err
	}
	c.locked(func() { c.live++ })
	return &fakeObject{card: c, closed: make(chan struct{})}, nil
}

type fakeProvider map[DeviceName]*fakeCard

func (p fakeProvider) Devices() ([]DeviceName, error) { return slices.Collect(maps.Keys(p)), nil }
func (p fakeProvider) Open(name DeviceName) (DeviceDriver, error) {
	return p[name].create("Open")
}

// A fakeObject is a driver of every kind but a queue pair's.
type fakeObject struct {
	card   *fakeCard
	closed chan struct{}
}

func (o *fakeObject) Close() error {
	close(o.closed) // panics if it is freed twice
	o.card.locked(func() { o.card.live-- })
	return o.card.fault("Close")
}

func (o *fakeObject) Query() (DeviceInfo, error) {
	return DeviceInfo{
		Ports: 2, MaxQueueDepth: 64, MaxSRQDepth: 64, MaxCQSize: 64, MaxMRSize: 4096, MaxGroups: 8,
		MaxModeration: Moderation{Count: 8, Period: time.Millisecond},
	}, o.card.fault("Query")
}

func (o *fakeObject) QueryPort(port PortNumber) (info PortInfo, err error) {
	o.card.locked(func() { info = o.card.port })
	return info, o.card.fault([]string{"QueryPort 1", "QueryPort 2"}[port-1])
}

func (o *fakeObject) QueryDrops(PortNumber) map[DropReason]uint64 { return nil }

func (o *fakeObject) NextEvent() (Event, error) {
	select {
	case event, plugged := <-o.card.events:
		if plugged {
			return event, nil
		}
	case <-o.closed:
	}
	return Event{}, io.EOF
}

func (o *fakeObject) AllocPD() (PDDriver, error)            { return o.card.create("AllocPD") }
func (o *fakeObject) CreateChannel() (ChannelDriver, error) { return o.card.create("CreateChannel") }
func (o *fakeObject) AllocMR(int) (MRDriver, error)         { return o.card.create("AllocMR") }
func (o *fakeObject) CreateAH(Route) (AHDriver, error)      { return o.card.create("CreateAH") }

func (o *fakeObject) CreateCQ(size int, _ ChannelDriver) (CQDriver, int, error) {
	cq, err := o.card.create("CreateCQ")
	return cq, size, err
}

func (o *fakeObject) CreateSRQ(depth int) (SRQDriver, int, error) {
	srq, err := o.card.create("CreateSRQ")
	return srq, depth, err
}

func (o *fakeObject) CreateQP(_ QPType, depths Depths, _, _ CQDriver, _ SRQDriver) (QPDriver, Depths, error) {
	qp, err := o.card.create("CreateQP")
	return &fakeQP{fakeObject: qp}, depths, err
}

func (o *fakeObject) OpenSA(PortNumber) (SAChannel, error)              { return nil, io.ErrClosedPipe }
func (o *fakeObject) OpenKernelGroups(PortNumber) (KernelGroups, error) { return nil, io.ErrClosedPipe }

func (o *fakeObject) Bytes() []byte                      { return nil }
func (o *fakeObject) LKey() LKey                         { return 1 }
func (o *fakeObject) FD() int                            { return -1 }
func (o *fakeObject) Drain() error                       { return nil }
func (o *fakeObject) Poll([]Completion) (int, error)     { return 0, nil }
func (o *fakeObject) Arm() error                         { return nil }
func (o *fakeObject) Moderate(int, time.Duration) error  { return o.card.fault("Moderate") }
func (o *fakeObject) PostReceive([]Receive) (int, error) { return 0, o.card.fault("Post") }

type fakeQP struct {
	*fakeObject
	attr QPAttr
}

func (q *fakeQP) Number() ib.QPN               { return 0x48 }
func (q *fakeQP) Query() (QPAttr, error)       { return q.attr, q.card.fault("QueryQP") }
func (q *fakeQP) PostSend([]Send) (int, error) { return 0, q.card.fault("Post") }
func (q *fakeQP) Attach(ib.GID, ib.LID) error  { return q.card.fault("Attach") }
func (q *fakeQP) Detach(ib.GID, ib.LID) error  { return q.card.fault("Detach") }

func (q *fakeQP) Modify(attr QPAttr, _ QPMask) error {
	err := q.card.fault("Modify " + attr.State.String())
	if err == nil {
		q.attr = attr
	}
	return err
}
