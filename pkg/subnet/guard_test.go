package subnet

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func manyPartitions(t *testing.T, count int, timing timing) (*node, []*Membership) {
	var conf strings.Builder
	conf.WriteString("Default=0x7fff, ipoib: ALL=full;\n")
	for i := 1; i < count; i++ {
		fmt.Fprintf(&conf, "p%d=%#x, ipoib: ALL=full;\n", i, i)
	}
	f := fabrictest.Start(t, conf.String())
	n := startOn(t, f, newPort(t, f, guidA), timing, t.TempDir())
	var members []*Membership
	for _, pkey := range n.port.Info().Memberships() {
		m, broadcast := n.broadcast(pkey)
		members = append(members, m, n.join(broadcast, 1, RoleFull))
	}
	return n, members
}

func TestHealing(t *testing.T) {
	restart := func(how fabric.Restart) func(*fabrictest.Fabric) error {
		return func(f *fabrictest.Fabric) error { return f.RestartSM(how) }
	}
	for name, c := range map[string]struct {
		timing timing
		upset  func(*fabrictest.Fabric) error
	}{
		"reregister":      {unguarded, restart(fabric.Restart{})},
		"new LID":         {unguarded, func(f *fabrictest.Fabric) error { return f.ChangeLID(guidA) }},
		"new GID":         {unguarded, func(f *fabrictest.Fabric) error { return f.SetSubnetPrefix(0xfec0 << 48) }},
		"silent restart":  {quick, restart(fabric.Restart{Silent: true})},
		"silent failover": {quick, restart(fabric.Restart{Silent: true, NewLID: true, Away: 300 * time.Millisecond})},
	} {
		t.Run(name, func(t *testing.T) {
			n := start(t, c.timing)
			await := n.watch()
			var changes atomic.Int32
			m := must(n.JoinBroadcast(t.Context(), bare, func() { changes.Add(1) }))
			broadcast := groupOf(m)
			members := []*Membership{m, n.join(broadcast, 1, RoleFull), n.join(broadcast, 1, RoleSendOnly)}
			check(t, c.upset(n.fabric))
			await(Notice{Kind: PathsStale})
			for _, m := range members {
				n.awaitHeld(m, ViaMAD)
			}
			eventually(t, "the change is announced", func() bool { return changes.Load() > 0 })

			// Reports come again too.
			peer, mgid := n.peer(), mgidOf(broadcast, 2)
			eventually(t, "the subscription is renewed", func() bool {
				n.traps.mu.Lock()
				defer n.traps.mu.Unlock()
				return n.traps.epoch == n.epoch.Load()
			})
			peer.join(broadcast, 2, RoleFull).Leave()
			await(Notice{Kind: GroupCreated, MGID: mgid})
			await(Notice{Kind: GroupDeleted, MGID: mgid})
			if len(n.port.requests(ib.MethodReportResponse, ib.AttributeNotice)) < 2 {
				t.Error("the Reports had no answer")
			}
		})
	}
}

func TestLinkFlapWith128Partitions(t *testing.T) {
	n, members := manyPartitions(t, 128, unguarded)
	check(t, n.fabric.SetLink(guidA, false))
	for _, m := range members {
		eventually(t, "the membership is lost", func() bool { return !isHeld(m) })
	}
	check(t, n.fabric.SetLink(guidA, true))
	for _, m := range members {
		eventually(t, "the membership is back", func() bool { return isHeld(m) })
	}
	if states := n.states(); len(members) != 256 || len(states) != len(members)+1 {
		t.Errorf("the SA has %d memberships for %d and the canary", len(states), len(members))
	}
}

func TestOpenWhileDown(t *testing.T) {
	f := fabrictest.Start(t, partitions)
	port := newPort(t, f, guidA)
	check(t, f.SetLink(guidA, false))
	eventually(t, "the port is down", func() bool { return port.Info().State != hermon.PortActive })
	n := startOn(t, f, port, unguarded, "")
	_, err := n.JoinBroadcast(t.Context(), storage, nil)
	checkError(t, err, ErrPortDown, "cable")
	check(t, f.SetLink(guidA, true))
	eventually(t, "the port is up", func() bool { return port.Info().State == hermon.PortActive })
	m, _ := n.broadcast(storage)
	n.awaitHeld(m, ViaMAD)
}

func TestPartitionTakenAndGivenBack(t *testing.T) {
	n := start(t, unguarded)
	m, _ := n.broadcast(storage)
	n.fabric.SetPartitions(fabrictest.Partitions(t, "Default=0x7fff: ALL=full;"))
	eventually(t, "the membership is lost", func() bool { return !isHeld(m) })
	n.fabric.SetPartitions(fabrictest.Partitions(t, partitions))
	n.awaitHeld(m, ViaMAD)
}

func TestGroupsFollowAChangedBroadcastGroup(t *testing.T) {
	n := start(t, unguarded)
	_, broadcast := n.broadcast(storage)
	m := n.join(broadcast, 1, RoleFull)
	n.fabric.SetPartitions(fabrictest.Partitions(t, strings.Replace(partitions, "ipoib", "ipoib, mtu=3", 1)))
	check(t, n.fabric.RestartSM(fabric.Restart{}))
	eventually(t, "the group has the new MTU", func() bool { return groupOf(m).MTU == ib.MTU1024 })
}

func TestNothingIsGivenUpWhileTheSMIsAway(t *testing.T) {
	impatient := quick
	impatient.patience = time.Second
	n := start(t, impatient)
	var changes atomic.Int32
	m := must(n.JoinBroadcast(t.Context(), storage, func() { changes.Add(1) }))
	n.port.setFault(loseAll)
	n.Notify(hermon.Event{Kind: hermon.EventSMChanged})
	eventually(t, "the absence is logged", func() bool {
		entry := n.logs.LastEntry()
		return entry != nil && strings.Contains(entry.Message, "is away")
	})
	if !isHeld(m) || changes.Load() != 0 {
		t.Errorf("held %t after %d changes", isHeld(m), changes.Load())
	}
}

func TestIdleAsksOnlyForTheCanary(t *testing.T) {
	idle := quick
	idle.guard = 200 * time.Millisecond
	n, _ := manyPartitions(t, 16, idle)
	rounds := func(count int) {
		want := len(n.port.about(ib.MethodGetTable, CanaryMGID)) + count
		eventually(t, "the guard has made its rounds", func() bool { return len(n.port.about(ib.MethodGetTable, CanaryMGID)) >= want })
	}
	joins := func() int { return len(n.port.requests(ib.MethodSet, ib.AttributeMCMemberRecord)) }
	before := joins()
	rounds(3)
	n.awaitSettled()
	if repeated := joins() - before; repeated != 0 {
		t.Errorf("repeated %d joins", repeated)
	}
}

func TestRestartAfterRestart(t *testing.T) {
	n := start(t, unguarded)
	m, _ := n.broadcast(storage)
	for range 20 {
		check(t, n.fabric.RestartSM(fabric.Restart{Silent: true}))
		signal(n.wakeGuard)
		n.awaitHeld(m, ViaMAD)
	}
}

func TestHealingWithoutACanary(t *testing.T) {
	for method, status := range map[ib.Method]ib.MADStatus{ib.MethodSet: ib.StatusNoResources, ib.MethodGetTable: ib.StatusOK} {
		n := start(t, quick)
		n.port.setFault(on(ib.AttributeMCMemberRecord, func(_ *hermon.MADAddress, request ib.MAD) (bool, []ib.MAD) {
			if ib.GID(request.Data) != CanaryMGID || request.Method != method {
				return true, nil
			}
			return false, []ib.MAD{answer(request, status, nil)}
		}))
		var changes atomic.Int32
		m := must(n.JoinBroadcast(t.Context(), storage, func() { changes.Add(1) }))
		check(t, n.fabric.RestartSM(fabric.Restart{Silent: true}))
		n.awaitHeld(m, ViaMAD)
		if changes.Load() != 0 {
			t.Errorf("with no answer to %s, the membership was given up on a guess", method)
		}
	}
}
