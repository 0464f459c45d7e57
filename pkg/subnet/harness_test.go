package subnet

import (
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/sirupsen/logrus/hooks/test"
	"go.uber.org/goleak"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	guidA, guidB ib.GUID = 0x100001, 0x100002

	storage, bare, foreign ib.PKey = 0x8010, 0x8020, 0x8030

	partitions = "Default=0x7fff: ALL=full;\nstorage=0x10, ipoib: ALL=full;\nbare=0x20: ALL=full;\n"
)

var (
	quick = timing{patience: 10 * time.Second, guard: 50 * time.Millisecond, grace: time.Hour, noPath: time.Hour}
	// unguarded leaves events as the only way to heal.
	unguarded = timing{patience: 10 * time.Second, guard: time.Hour, grace: time.Hour, noPath: time.Hour}
)

// A fault sees a request on its way out. It may change it, answer it in the SA's
// place, or lose it by returning neither.
type fault func(to *hermon.MADAddress, request ib.MAD) (pass bool, answers []ib.MAD)

type sent struct {
	ib.MAD
	to hermon.MADAddress
}

// A testPort is a port of the software fabric that records and breaks MADs.
type testPort struct {
	*hermon.Port
	kernel *fakeKernel
	amend  func(*hermon.PortInfo)

	mu    sync.Mutex
	fault fault
	sent  []sent
}

func newPort(t *testing.T, f *fabrictest.Fabric, guid ib.GUID) *testPort {
	return &testPort{Port: f.Port(t, guid)}
}

func (p *testPort) Info() hermon.PortInfo {
	info := p.Port.Info()
	if p.amend != nil {
		p.amend(&info)
	}
	return info
}

func (p *testPort) OpenKernelGroups() (hermon.KernelGroups, error) {
	if p.kernel != nil {
		return p.kernel, nil
	}
	return p.Port.OpenKernelGroups()
}

func (p *testPort) setFault(f fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fault = f
}

func (p *testPort) requests(method ib.Method, attribute ib.Attribute) []sent {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(p.sent), func(s sent) bool { return s.Method != method || s.Attribute != attribute })
}

// about returns the requests of one method that name a group.
func (p *testPort) about(method ib.Method, mgid ib.GID) []sent {
	return slices.DeleteFunc(p.requests(method, ib.AttributeMCMemberRecord), func(s sent) bool { return ib.GID(s.Data) != mgid })
}

type arrival struct {
	mad  []byte
	from hermon.MADAddress
}

type testChannel struct {
	hermon.SAChannel
	port     *testPort
	arrivals chan arrival
	closed   chan struct{}
}

func (p *testPort) OpenSA() (hermon.SAChannel, error) {
	inner, err := p.Port.OpenSA()
	if err != nil {
		return nil, err
	}
	c := &testChannel{SAChannel: inner, port: p, arrivals: make(chan arrival, 1<<16), closed: make(chan struct{})}
	go func() {
		defer close(c.closed)
		for {
			mad, from, err := inner.Receive()
			if err != nil {
				return
			}
			c.arrivals <- arrival{mad, from}
		}
	}()
	return c, nil
}

func (c *testChannel) Receive() ([]byte, hermon.MADAddress, error) {
	select {
	case a := <-c.arrivals:
		return a.mad, a.from, nil
	case <-c.closed:
		return nil, hermon.MADAddress{}, hermon.ErrClosed
	}
}

func (c *testChannel) Send(to hermon.MADAddress, raw []byte, timeout time.Duration) error {
	mad, err := ib.ParseMAD(raw)
	if err != nil {
		return err
	}
	c.port.mu.Lock()
	defer c.port.mu.Unlock()
	c.port.sent = append(c.port.sent, sent{mad, to})
	if c.port.fault != nil {
		pass, answers := c.port.fault(&to, mad)
		for _, answer := range answers {
			c.arrivals <- arrival{mad: answer.Marshal()}
		}
		if !pass {
			return nil
		}
	}
	return c.SAChannel.Send(to, raw, timeout)
}

func loseAll(*hermon.MADAddress, ib.MAD) (bool, []ib.MAD) { return false, nil }

func answer(request ib.MAD, status ib.MADStatus, data []byte) ib.MAD {
	return ib.MAD{Method: request.Method.Response(), TID: request.TID, Attribute: request.Attribute, Status: status, Data: data}
}

// on applies a fault to the requests of one attribute.
func on(attribute ib.Attribute, f fault) fault {
	return func(to *hermon.MADAddress, request ib.MAD) (bool, []ib.MAD) {
		if request.Attribute != attribute {
			return true, nil
		}
		return f(to, request)
	}
}

// A node is a Subnet under test.
type node struct {
	*Subnet
	t      *testing.T
	fabric *fabrictest.Fabric
	port   *testPort
	logs   *test.Hook
}

func startOn(t *testing.T, f *fabrictest.Fabric, port *testPort, timing timing, journalDir string) *node {
	t.Helper()
	log, logs := test.NewNullLogger()
	s := must(open(port, Config{Log: log, JournalDir: journalDir}, timing))
	events := port.Subscribe(s.Notify)
	t.Cleanup(func() {
		events.Close()
		check(t, s.Close())
	})
	return &node{s, t, f, port, logs}
}

func start(t *testing.T, timing timing) *node {
	t.Helper()
	f := fabrictest.Start(t, partitions)
	return startOn(t, f, newPort(t, f, guidA), timing, "")
}

func (n *node) peer() *node {
	return startOn(n.t, n.fabric, newPort(n.t, n.fabric, guidB), unguarded, "")
}

func (n *node) broadcast(pkey ib.PKey) (*Membership, Group) {
	n.t.Helper()
	m, err := n.JoinBroadcast(n.t.Context(), pkey, nil)
	check(n.t, err)
	return m, groupOf(m)
}

func (n *node) join(broadcast Group, number int, role Role) *Membership {
	n.t.Helper()
	m, err := n.Join(n.t.Context(), broadcast, mgidOf(broadcast, number), role, nil)
	check(n.t, err)
	return m
}

// states returns the port's memberships as the SA has them.
func (n *node) states() map[ib.GID]ib.JoinState {
	states := map[ib.GID]ib.JoinState{}
	for _, group := range must(n.fabric.Status()).Groups {
		if state := group.Members[n.port.Info().GID.GUID()]; state != 0 {
			states[group.MGID] = state
		}
	}
	return states
}

func (n *node) awaitState(mgid ib.GID, want ib.JoinState) {
	n.t.Helper()
	eventually(n.t, "the port is a "+want.String()+" member of "+mgid.String(), func() bool { return n.states()[mgid] == want })
}

// awaitHeld waits until the membership and the SA agree.
func (n *node) awaitHeld(m *Membership, via Via) {
	n.t.Helper()
	eventually(n.t, "the membership is held by "+string(via), func() bool {
		group, held := m.Group()
		return held && m.Via() == via && n.mlid(group.MGID) == group.MLID && n.states()[group.MGID] != 0
	})
}

func (n *node) mlid(mgid ib.GID) ib.LID {
	for _, group := range must(n.fabric.Status()).Groups {
		if group.MGID == mgid {
			return group.MLID
		}
	}
	return 0
}

func (n *node) awaitSettled() {
	n.t.Helper()
	eventually(n.t, "no worker runs", func() bool {
		n.mu.Lock()
		defer n.mu.Unlock()
		for _, g := range n.groups {
			if g.wake != nil {
				return false
			}
		}
		return true
	})
}

// watch returns a function that waits for a notice.
func (n *node) watch() func(Notice) {
	notices := make(chan Notice, 4096)
	n.t.Cleanup(n.Watch(func(notice Notice) { offer(notices, notice) }))
	return func(want Notice) {
		n.t.Helper()
		for deadline := time.After(time.Minute); ; {
			select {
			case notice := <-notices:
				if notice == want {
					return
				}
			case <-deadline:
				n.t.Fatalf("no notice %v", want)
			}
		}
	}
}

func mgidOf(broadcast Group, number int) ib.GID {
	return ib.IPMulticastMGID(broadcast.MGID, netip.AddrFrom4([4]byte{239, 1, byte(number >> 8), byte(number)}))
}

func groupOf(m *Membership) Group {
	group, _ := m.Group()
	return group
}

func isHeld(m *Membership) bool {
	_, held := m.Group()
	return held
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out until %s", what)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
