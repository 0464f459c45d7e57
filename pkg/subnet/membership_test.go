package subnet

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/fabric/sm"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func TestBroadcastIsFoundInAnyScope(t *testing.T) {
	for _, scope := range []ib.Scope{ib.ScopeLink, ib.ScopeSite, ib.ScopeOrganisation, ib.ScopeGlobal} {
		n := start(t, unguarded)
		made := Group{MGID: ib.BroadcastMGID(bare, scope), PKey: bare, QKey: 0x77, MTU: ib.MTU1024, Address: hermon.Address{Rate: slowestRate}}
		must(n.peer().set(t.Context(), createMask, made, ib.JoinFull))
		m, group := n.broadcast(bare.Limited())
		if group.MGID != made.MGID || group.MTU != ib.MTU1024 || group.QKey != 0x77 {
			t.Errorf("scope %d: got %+v", scope, group)
		}
		n.awaitHeld(m, ViaMAD)
	}
}

func TestBroadcastIsCreated(t *testing.T) {
	n := start(t, unguarded)
	_, group := n.broadcast(bare)
	if group.MGID != ib.BroadcastMGID(bare, ib.ScopeLink) || group.QKey != 0x0b1b || group.MTU != ib.MTU2048 ||
		group.Address.SL != 0 || group.Address.Rate != ib.Rate10Gbps {
		t.Errorf("got %+v", group)
	}
	if _, same := n.peer().broadcast(bare); same != group {
		t.Errorf("the peer got %+v", same)
	}
}

func TestMasksAreLinuxs(t *testing.T) {
	n := start(t, unguarded)
	_, broadcast := n.broadcast(storage)
	mgid := mgidOf(broadcast, 1)
	n.join(broadcast, 1, RoleFull).Leave()
	n.awaitState(mgid, 0)
	for want, requests := range map[ib.ComponentMask][]sent{
		0x10083: n.port.about(ib.MethodSet, broadcast.MGID),
		0x173f7: n.port.about(ib.MethodSet, mgid),
		0x10003: n.port.about(ib.MethodDelete, mgid),
	} {
		if got := requests[0].ComponentMask; got != want {
			t.Errorf("got %#x, want %#x", got, want)
		}
	}
	if gets := n.port.requests(ib.MethodGet, ib.AttributeMCMemberRecord); len(gets) > 0 {
		t.Error("sent a Get, which mlx4 may drop")
	}
}

func TestRefusalsNameTheirCause(t *testing.T) {
	for text, amend := range map[string]func(*hermon.PortInfo){
		"lower mtu=":     func(info *hermon.PortInfo) { info.MTU = ib.MTU1024 },
		"port is slower": func(info *hermon.PortInfo) { info.Mbps = 2500 },
		"is a member":    nil,
	} {
		f := fabrictest.Start(t, partitions)
		port := newPort(t, f, guidA)
		port.amend = amend
		port.setFault(func(_ *hermon.MADAddress, request ib.MAD) (bool, []ib.MAD) {
			if request.Method != ib.MethodSet {
				return true, nil
			}
			return false, []ib.MAD{answer(request, ib.StatusInvalidRequest, nil)}
		})
		_, err := startOn(t, f, port, unguarded, "").JoinBroadcast(t.Context(), storage, nil)
		checkError(t, err, ib.StatusInvalidRequest, text)
	}
}

func TestBadJoins(t *testing.T) {
	n := start(t, unguarded)
	_, err := n.JoinBroadcast(t.Context(), foreign, nil)
	checkError(t, err, hermon.ErrNoPKey, "partitions.conf")
	_, broadcast := n.broadcast(storage)
	_, err = n.Join(t.Context(), broadcast, n.port.Info().GID, RoleFull, nil)
	checkError(t, err, hermon.ErrInvalid, "multicast GID")
	for _, role := range []Role{RoleSendOnly, RoleListener} {
		_, err = n.Join(t.Context(), broadcast, mgidOf(broadcast, 1), role, nil)
		checkError(t, err, ErrNoGroup, role.String())
	}
	if n.mlid(mgidOf(broadcast, 1)) != 0 {
		t.Error("the group was created")
	}
	check(t, n.Close())
	_, err = n.Join(t.Context(), broadcast, mgidOf(broadcast, 1), RoleFull, nil)
	checkError(t, err, hermon.ErrClosed, "")
}

func TestGroupLimit(t *testing.T) {
	n := start(t, unguarded)
	_, broadcast := n.broadcast(storage)
	var err error
	joined := 0
	for ; err == nil && joined <= sm.MaxGroups; joined++ {
		_, err = n.Join(t.Context(), broadcast, mgidOf(broadcast, joined), RoleFull, nil)
	}
	checkError(t, err, ErrGroupLimit, "consolidate_ipv6_snm_req")
	// The join that failed makes up for the broadcast group.
	if groups := must(n.Groups(t.Context(), storage)); len(groups) != joined {
		t.Errorf("listed %d groups of %d", len(groups), joined)
	}
	if groups := must(n.Groups(t.Context(), ib.DefaultPKey)); len(groups) != 0 {
		t.Errorf("listed %v, which are not IPoIB's", groups)
	}
}

func TestRolesCoexist(t *testing.T) {
	states := map[Role]ib.JoinState{RoleFull: ib.JoinFull, RoleSendOnly: ib.JoinSendOnlyFull, RoleListener: ib.JoinNonMember}
	n := start(t, unguarded)
	_, broadcast := n.broadcast(storage)
	mgid := groupOf(n.peer().join(broadcast, 1, RoleFull)).MGID
	orders := [][]Role{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}}
	for _, joins := range orders {
		for _, leaves := range orders {
			var members [roleCount]*Membership
			var want ib.JoinState
			for _, role := range joins {
				members[role], want = n.join(broadcast, 1, role), want|states[role]
				n.join(broadcast, 1, role).Leave()
			}
			for _, role := range leaves {
				n.awaitSettled()
				if got := n.states()[mgid]; got != want || !isHeld(members[role]) {
					t.Fatalf("joining %v, leaving %v: %s, want %s", joins, leaves, got, want)
				}
				members[role].Leave()
				members[role].Leave()
				want &^= states[role]
			}
			n.awaitState(mgid, 0)
		}
	}
}

func TestSenderOutlivesTheOnlyFullMember(t *testing.T) {
	n := start(t, unguarded)
	_, broadcast := n.broadcast(storage)
	full, sender := n.join(broadcast, 1, RoleFull), n.join(broadcast, 1, RoleSendOnly)
	full.Leave()
	n.awaitState(mgidOf(broadcast, 1), ib.JoinSendOnlyFull)
	n.awaitHeld(sender, ViaMAD)
	sender.Leave()
	eventually(t, "the MLID is free", func() bool { return n.mlid(mgidOf(broadcast, 1)) == 0 })
}

func TestSenderWithAnOlderSA(t *testing.T) {
	n := startQuiet(t, unguarded)
	n.port.setFault(on(ib.AttributeClassPortInfo, func(_ *hermon.MADAddress, request ib.MAD) (bool, []ib.MAD) {
		return false, []ib.MAD{answer(request, ib.StatusOK, ib.ClassPortInfo{}.Marshal())}
	}))
	_, broadcast := n.broadcast(storage)
	peer := n.peer()
	receiver, sender := peer.join(broadcast, 1, RoleFull), n.join(broadcast, 1, RoleSendOnly)
	n.awaitState(mgidOf(broadcast, 1), ib.JoinSendOnly)
	receiver.Leave()
	eventually(t, "the sender has lost its group", func() bool { return !isHeld(sender) })
	peer.join(broadcast, 2, RoleFull) // takes the old MLID
	peer.join(broadcast, 1, RoleFull)
	n.awaitHeld(sender, ViaMAD)
}

func TestCancelledJoinLeavesNothing(t *testing.T) {
	n := start(t, unguarded)
	_, broadcast := n.broadcast(storage)
	ctx, cancel := context.WithCancel(t.Context())
	n.port.setFault(on(ib.AttributeMCMemberRecord, func(*hermon.MADAddress, ib.MAD) (bool, []ib.MAD) {
		defer cancel()
		return ctx.Err() != nil, nil
	}))
	if _, err := n.Join(ctx, broadcast, mgidOf(broadcast, 1), RoleFull, nil); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	n.awaitSettled()
	n.awaitState(mgidOf(broadcast, 1), 0)
}

func TestCyclesLeaveNothing(t *testing.T) {
	for name, interfaces := range map[Via][]hermon.KernelInterface{ViaMAD: nil, ViaRDMACM: {interfaceUp}} {
		t.Run(string(name), func(t *testing.T) {
			n, _ := startBesideKernel(t, quick, interfaces...)
			m, broadcast := n.broadcast(storage)
			var cycling sync.WaitGroup
			for range 4 {
				cycling.Go(func() {
					for i := range 500 {
						must(n.Join(t.Context(), broadcast, mgidOf(broadcast, i%7), RoleFull, nil)).Leave()
					}
				})
			}
			cycling.Wait()
			m.Leave()
			eventually(t, "nothing is left", func() bool { return len(n.states()) == 0 && len(n.journal.entries()) == 0 })
			n.awaitSettled()
			n.mu.Lock()
			defer n.mu.Unlock()
			if len(n.groups) != 0 {
				t.Errorf("%d groups are still in memory", len(n.groups))
			}
		})
	}
}

func TestGroupsAreFoundWhicheverQueryIsDropped(t *testing.T) {
	for _, dropped := range []ib.Method{ib.MethodGet, ib.MethodGetTable} {
		f := fabrictest.Start(t, partitions)
		port := newPort(t, f, guidA)
		port.setFault(on(ib.AttributeMCMemberRecord, func(_ *hermon.MADAddress, request ib.MAD) (bool, []ib.MAD) {
			return request.Method != dropped, nil
		}))
		n := startOn(t, f, port, quick, "")
		m, broadcast := n.broadcast(storage)
		_, err := n.Join(t.Context(), broadcast, mgidOf(broadcast, 1), RoleSendOnly, nil)
		checkError(t, err, ErrNoGroup, "")
		if got, want := n.sa.findByGet.Load(), dropped == ib.MethodGetTable; got != want {
			t.Errorf("without %v, Get goes first: %t", dropped, got)
		}
		check(t, f.RestartSM(fabric.Restart{Silent: true}))
		n.awaitHeld(m, ViaMAD)
	}
}

func TestLimitedMemberOfEveryPartition(t *testing.T) {
	f := fabrictest.Start(t, "Default=0x7fff, ipoib: ALL=limited;\nstorage=0x10, ipoib: ALL=limited;\n")
	n := startOn(t, f, newPort(t, f, guidA), quick, "")
	m, broadcast := n.broadcast(ib.DefaultPKey)
	created := n.join(broadcast, 1, RoleFull)
	n.awaitState(CanaryMGID, ib.JoinFull)
	check(t, f.RestartSM(fabric.Restart{Silent: true}))
	n.awaitHeld(m, ViaMAD)
	n.awaitHeld(created, ViaMAD)
}
