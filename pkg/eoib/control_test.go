package eoib

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

func awaitProblem(t *testing.T, health func() error, text string) {
	t.Helper()
	eventually(t, "the problem is that "+text, func() bool { err := health(); return err != nil && strings.Contains(err.Error(), text) })
}

func (g *lan) awaitState(want State) {
	g.t.Helper()
	eventually(g.t, "the gateway is "+string(want), func() bool { return g.Health() == nil && g.Status().State == want })
}

func TestAHostWaitsForGroupsAndCreatesNone(t *testing.T) {
	f := fabrictest.Start(t, testPartitions)
	a := startHost(t, f, 1)
	awaitProblem(t, a.Health, "--eoib-gateway 0x8010")
	status, err := f.Status()
	must(t, err)
	if groups := status.Groups; len(groups) > 1 { // the subnet client's own
		t.Errorf("the subnet has %v", groups)
	}
	talk(a.end, startGateway(t, f, 9).end)
}

func TestLogoutAndSilenceRemoveAVNIC(t *testing.T) {
	f, g, a, b := startHub(t)
	eventually(t, "a logout removes the vNIC before silence can", func() (gone bool) {
		must(t, b.Login(b.mac))
		a.awaitPeer(b.mac, true)
		b.Logout(b.mac)
		for polls := 0; polls < 500 && !gone; polls++ {
			time.Sleep(2 * time.Millisecond)
			g.change(func() {
				if gone = g.members[b.mac] == nil; !gone {
					g.members[b.mac].silent = 0
				}
			})
		}
		return gone
	})
	a.awaitPeer(b.mac, false)
	must(t, f.SetLink(b.guid, false))
	a.awaitPeer(b.nodeMAC, false)
	must(t, b.Login(b.mac))
	must(t, f.SetLink(b.guid, true))
	talk(a.end, b.end)
}

func TestAMACBelongsToOnePort(t *testing.T) {
	_, _, a, b := startHub(t)
	must(t, b.Login(a.mac))
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	if err := b.AwaitLogin(ctx, a.mac); err == nil || !strings.Contains(err.Error(), "another port has the MAC") {
		t.Fatalf("got %v", err)
	}
	a.Logout(a.mac)
	eventually(t, "the MAC moves", func() bool { return b.AwaitLogin(ctx, a.mac) == nil })
}

func TestTheGatewayRefusesAPortOutsideThePartition(t *testing.T) {
	f := fabrictest.Start(t, "Default=0x7fff : ALL=full; blue=0x10 : 0x100001=full, 0x100009=full; red=0x20 : ALL=full;")
	g, a := startGateway(t, f, 9), startHost(t, f, 1)
	talk(a.end, g.end)
	e, config := newEnd(t, f, 2)
	config.PKey = 0x8020
	outsider, err := Start(e.engine, config, nil)
	e.own(outsider, err)
	// Under its own name, and under a member's.
	for _, named := range []*end{e, a.end} {
		before := g.Status().Refused
		eventually(t, "the login is refused", func() bool {
			outsider.change(func() {
				outsider.admin.sendTo(endpoint{g.end.engine.Port.Info().LID, g.admin.QP.Number()}, 0, fip.Message{
					Kind: fip.Login, Address: fip.Address{QPN: 7, GUID: named.guid}, VNIC: fip.VNIC{OwnMAC: true, MAC: e.mac},
				})
			})
			return g.Status().Refused > before+3
		})
	}
	if slices.ContainsFunc(g.Status().VNICs, func(v VNICStatus) bool { return v.MAC == e.mac }) {
		t.Error("the outsider is in the table")
	}
	awaitProblem(t, outsider.Health, "no EoIB gateway is active for partition 0x8020")
}

func TestAGatewayMustBeAFullMember(t *testing.T) {
	f := fabrictest.Start(t, "blue=0x10 : ALL=full;")
	awaitProblem(t, startGateway(t, f, 9).Health, "full member of partition 0xffff")
}

func TestALargeTableIsRefetchedAfterAGap(t *testing.T) {
	_, g, a, b := startHub(t)
	for i := range byte(150) {
		must(t, b.Login(ether.MAC{2, 5: i}))
	}
	eventually(t, "all are listed", func() bool { return len(a.Status().Peers) == 152 })
	unannounced := ether.MAC{2, 1}
	eventually(t, "a vNIC whose update was lost is found", func() bool {
		g.change(func() {
			if g.members[unannounced] == nil {
				g.members[unannounced] = &member{Valid: true, MAC: unannounced, LID: 1, QPN: 7}
				g.tusn++
			}
		})
		return len(a.Status().Peers) == 153
	})
}

func TestUpdatesWaitForTheTable(t *testing.T) {
	entry := func(n byte) []fip.Entry { return []fip.Entry{{Valid: true, MAC: ether.MAC{2, n}}} }
	var f follower
	var got []fip.Entry
	for _, m := range []fip.Message{
		{Kind: fip.Table, TUSN: 3, Total: 2, Last: true, Entries: entry(9)}, // lacks its first half
		{Kind: fip.Update, TUSN: 1<<32 - 1, Entries: entry(9)},              // is in the table
		{Kind: fip.Table, TUSN: 1<<32 - 1, Total: 2, First: true, Entries: entry(1)},
		{Kind: fip.Update, TUSN: 0, Entries: entry(3)},
		{Kind: fip.Table, TUSN: 1<<32 - 1, Total: 2, Last: true, Entries: entry(2)},
		{Kind: fip.Update, TUSN: 0, Entries: []fip.Entry{{}}},
		{Kind: fip.Update, TUSN: 1, Entries: entry(4)},
		{Kind: fip.Update, TUSN: 3, Entries: entry(9)},
	} {
		entries, _ := f.take(m)
		got = append(got, entries...)
	}
	if want := slices.Concat(entry(1), entry(2), entry(3), entry(4)); !slices.Equal(got, want) || f.current {
		t.Errorf("applied %v; current is %v", got, f.current)
	}
}

func TestFramesFlowWhileTheGatewayIsAway(t *testing.T) {
	f, g, a, b := startHub(t)
	must(t, f.SetLink(g.guid, false))
	awaitProblem(t, a.Health, "gateway")
	eventually(t, "the gateway is aged out", func() bool { return len(a.Status().Gateways) == 0 })
	talk(a.end, b.end)
	must(t, f.SetLink(g.guid, true))
	talk(b.end, g.end)
}

func TestTheStandbyTakesOverAndStays(t *testing.T) {
	f, first, a, b := startHub(t)
	second := startGateway(t, f, 10)
	second.awaitState(StateStandby)
	awaitDrop(t, &second.station, dropStandby, func() { second.put(second.frameTo(ether.Broadcast)) })
	must(t, f.SetLink(first.guid, false))
	talk(a.end, second.end)
	talk(a.end, b.end)
	must(t, f.SetLink(first.guid, true))
	eventually(t, "one is active", func() bool { return first.Health() == nil && first.Status().State != second.Status().State })
}

func TestTwoActiveGatewaysMakeNoLoop(t *testing.T) {
	f, first, a, _ := startHub(t)
	second := startGateway(t, f, 10)
	second.awaitState(StateStandby)
	// With its goroutine held up, the second bridges and hears no election. It even takes
	// the sender for a vNIC at the first one's port.
	second.mu.Lock()
	resume := sync.OnceFunc(second.mu.Unlock)
	defer resume()
	second.active = true
	second.members[first.end.mac] = &member{MAC: first.end.mac, LID: first.end.engine.Port.Info().LID, QPN: 7}
	second.view.Store(second.describe())
	frame := first.frameTo(ether.Broadcast)
	awaitDrop(t, &second.station, dropLooped, func() { first.delivers(a.end, frame) })
	if second.next(10*time.Millisecond, frame) != nil {
		t.Error("a frame went from the Ethernet back to the Ethernet")
	}
	resume()
	second.awaitState(StateStandby)
}

func TestFaultsHeal(t *testing.T) {
	f, g, a, b := startHub(t)
	for _, fault := range []func() error{
		func() error { return f.RestartSM(fabric.Restart{}) },
		func() error { return f.RestartSM(fabric.Restart{Silent: true, NewLID: true}) },
		func() error { return f.ChangeLID(a.guid) },
		func() error { return f.ChangeLID(g.guid) },
		func() error { return f.FailQPs(a.guid) },
		func() error { return f.FailQPs(g.guid) },
	} {
		must(t, fault())
		talk(a.end, b.end)
		talk(a.end, g.end)
	}
	b.stop()
	talk(a.end, startHost(t, f, 2).end)
}

func TestIdleAddressHandlesAreFreed(t *testing.T) {
	_, g, a, b := startHub(t)
	count := func() (n int) {
		a.change(func() { n, a.handles.swept = len(a.handles.byRoute), time.Time{} })
		return n
	}
	a.change(func() {
		for lid := range ib.LID(100) {
			a.target(endpoint{1000 + lid, 7}, 0, fip.DataQKey)
		}
	})
	eventually(t, "the handles are swept", func() bool { return count() < 100 })
	talk(a.end, b.end)
	talk(a.end, g.end)
}

type describedPort struct {
	subnet.Port
	info hermon.PortInfo
}

func (p describedPort) Info() hermon.PortInfo { return p.info }
func (describedPort) String() string          { return "mlx5_0:1" }

func TestPortsThatNeedGIDsAreRefused(t *testing.T) {
	for want, info := range map[string]hermon.PortInfo{"RoCE": {RoCE: true, NeedsGRH: true}, "global route header": {NeedsGRH: true}} {
		if err := CheckPort(describedPort{info: info}); !errors.Is(err, ErrUnsupportedPort) || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v gave %v", info, err)
		}
	}
}
