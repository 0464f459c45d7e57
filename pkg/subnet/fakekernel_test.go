package subnet

import (
	"context"
	"slices"
	"sync"
	"testing"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A fakeKernel counts joins as Linux's multicast.c does. It asks the SA only for
// a state that it does not think it has, adopts the merged state of the answer,
// and deletes whichever states then have no user.
type fakeKernel struct {
	sa *Subnet // only for its MADs

	mu         sync.Mutex
	interfaces []hermon.KernelInterface
	listErr    error
	joinErr    error
	groups     map[ib.GID]*kernelGroup
}

type kernelGroup struct {
	Group
	state ib.JoinState
	users map[*kernelUser]ib.JoinState
}

type kernelUser struct {
	kernel *fakeKernel
	group  *kernelGroup
	lost   chan struct{}
}

var (
	interfaceUp   = hermon.KernelInterface{Name: "ib0.8010", Index: 7, PKey: storage, Up: true}
	interfaceDown = hermon.KernelInterface{Name: "ib0.8010", Index: 7, PKey: storage}
)

func newKernel(t *testing.T, port *hermon.Port, interfaces ...hermon.KernelInterface) *fakeKernel {
	client := must(openClient(context.Background(), port, logrus.New(), func(ib.Notice) {}))
	t.Cleanup(func() { check(t, client.close()) })
	return &fakeKernel{sa: &Subnet{port: port, sa: client, timing: quick}, interfaces: interfaces, groups: map[ib.GID]*kernelGroup{}}
}

func (k *fakeKernel) change(change func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	change()
}

func (k *fakeKernel) setInterfaces(interfaces ...hermon.KernelInterface) {
	k.change(func() { k.interfaces = interfaces })
}

func (k *fakeKernel) Interfaces() ([]hermon.KernelInterface, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.interfaces), k.listErr
}

func (k *fakeKernel) Join(_ context.Context, _ hermon.KernelInterface, mgid ib.GID, sendOnly bool) (hermon.KernelMembership, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.joinErr != nil {
		return nil, k.joinErr
	}
	return k.join(mgid, sendOnly)
}

// hostJoin is a join by the host's own IPoIB, which needs no rdma_cm.
func (k *fakeKernel) hostJoin(mgid ib.GID, sendOnly bool) hermon.KernelMembership {
	k.mu.Lock()
	defer k.mu.Unlock()
	return must(k.join(mgid, sendOnly))
}

func (k *fakeKernel) join(mgid ib.GID, sendOnly bool) (hermon.KernelMembership, error) {
	state := ib.JoinFull
	if sendOnly {
		state = ib.JoinSendOnlyFull
	}
	if k.groups[mgid] == nil {
		k.groups[mgid] = &kernelGroup{users: map[*kernelUser]ib.JoinState{}}
	}
	g := k.groups[mgid]
	if g.state&state == 0 {
		broadcast, err := k.sa.find(context.Background(), ib.BroadcastMGID(storage, ib.ScopeLink))
		if err != nil {
			return nil, err
		}
		r := k.sa.memberRequest(ib.MethodSet, createMask, broadcast.sibling(mgid), state)
		r.read = func(reply ib.MAD) error {
			g.Group, g.state = must(readGroup(reply.Data)), must(ib.ParseMCMemberRecord(reply.Data)).JoinState
			return nil
		}
		if err := k.sa.sa.do(context.Background(), r); err != nil {
			return nil, err
		}
	}
	user := &kernelUser{kernel: k, group: g, lost: make(chan struct{})}
	g.users[user] = state
	return user, k.prune(g)
}

func (k *fakeKernel) prune(g *kernelGroup) error {
	unused := g.state
	for _, state := range g.users {
		unused &^= state
	}
	if unused == 0 {
		return nil
	}
	g.state &^= unused
	return k.sa.unset(context.Background(), g.MGID, unused, nil)
}

// void is what a port event does.
func (k *fakeKernel) void() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, g := range k.groups {
		for user := range g.users {
			close(user.lost)
		}
		g.state = 0
	}
	clear(k.groups)
}

func (k *fakeKernel) Close() error { return nil }

func (u *kernelUser) Group() (hermon.Address, ib.QKey) { return u.group.Address, u.group.QKey }
func (u *kernelUser) Lost() <-chan struct{}            { return u.lost }

func (u *kernelUser) Leave() error {
	u.kernel.mu.Lock()
	defer u.kernel.mu.Unlock()
	delete(u.group.users, u)
	return u.kernel.prune(u.group)
}
