package subnet

import (
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// startQuiet returns once the guard has nothing more to ask.
func startQuiet(t *testing.T, timing timing) *node {
	n := start(t, timing)
	check(t, n.subscribe(t.Context()))
	return n
}

func TestPathIsAskedForOnce(t *testing.T) {
	n := startQuiet(t, unguarded)
	peer, before := n.fabric.Port(t, guidB), n.sa.answers.Load()
	var asking sync.WaitGroup
	for range 50 {
		asking.Go(func() { must(n.Path(t.Context(), storage.Limited(), peer.Info().GID)) })
	}
	asking.Wait()
	n.checkPathTo(peer)
	if queries := n.sa.answers.Load() - before; queries != 1 {
		t.Errorf("asked %d times", queries)
	}
	if mask := n.port.requests(ib.MethodGet, ib.AttributePathRecord)[0].ComponentMask; mask != 0x340c {
		t.Errorf("mask %#x is not Linux's", mask)
	}

	old := peer.Info().LID
	check(t, n.fabric.ChangeLID(guidB))
	eventually(t, "the peer has its new LID", func() bool { return peer.Info().LID != old })
	n.ForgetPath(storage, peer.Info().GID)
	n.checkPathTo(peer)
}

func TestMissingPathIsRemembered(t *testing.T) {
	for _, memory := range []time.Duration{0, time.Hour} {
		timing := unguarded
		timing.noPath = memory
		n := start(t, timing)
		gid := ib.NewGID(ib.DefaultSubnetPrefix, guidB)
		_, err := n.Path(t.Context(), storage, gid)
		checkError(t, err, ErrNoPath, gid.String())
		n.fabric.Port(t, guidB)
		if _, err := n.Path(t.Context(), storage, gid); errors.Is(err, ErrNoPath) != (memory > 0) {
			t.Errorf("remembering for %v: %v", memory, err)
		}
	}
}

func TestStalePath(t *testing.T) {
	n := start(t, unguarded)
	peer, await := n.fabric.Port(t, guidB), n.watch()
	n.checkPathTo(peer)
	n.port.setFault(loseAll)
	n.Notify(hermon.Event{Kind: hermon.EventReregister})
	await(Notice{Kind: PathsStale})
	n.checkPathTo(peer)

	n.port.setFault(nil)
	old := peer.Info().LID
	check(t, n.fabric.ChangeLID(guidB))
	eventually(t, "the path is renewed", func() bool { return must(n.Path(t.Context(), storage, peer.Info().GID)).Address.DLID != old })
}

func TestPathOfVirtualFunction(t *testing.T) {
	f := fabrictest.Start(t, partitions)
	port := newPort(t, f, guidA)
	port.amend = func(info *hermon.PortInfo) { info.NeedsGRH = true }
	n, gid := startOn(t, f, port, unguarded, ""), f.Port(t, guidB).Info().GID
	if to := must(n.Path(t.Context(), storage, gid)).Address; !to.Global || to.DGID != gid {
		t.Errorf("got %+v", to)
	}
}

func TestRoCE(t *testing.T) {
	f := fabrictest.Start(t, "")
	port := newPort(t, f, guidA)
	port.amend = func(info *hermon.PortInfo) { info.RoCE, info.MTU = true, ib.MTU1024 }
	n := startOn(t, f, port, quick, "")
	_, one := n.broadcast(storage)
	_, other := n.broadcast(foreign)
	if one.QKey == other.QKey || one.QKey.IsControlled() || one.MLID != 0 || one.MTU != ib.MTU1024 {
		t.Errorf("got %+v and %+v", one, other)
	}
	m := n.join(one, 1, RoleSendOnly)
	if group := groupOf(m); m.Via() != ViaDirect || group.QKey != one.QKey || group.Address.DGID != mgidOf(one, 1) {
		t.Errorf("got %+v by %s", group, m.Via())
	}
	gid := ib.NewGID(ib.DefaultSubnetPrefix, guidB)
	if path := must(n.Path(t.Context(), storage, gid)); !path.Address.Global || path.Address.DGID != gid || path.Address.HopLimit < 2 {
		t.Errorf("got %+v", path)
	}
	_, err := n.Groups(t.Context(), storage)
	checkError(t, err, errors.ErrUnsupported, "RoCE")

	check(t, f.SetLink(guidA, false))
	eventually(t, "the membership is lost", func() bool { return !isHeld(m) })
	check(t, f.SetLink(guidA, true))
	eventually(t, "the membership is back", func() bool { return isHeld(m) })
	if requests := must(f.Status()).SARequests; requests != 0 {
		t.Errorf("sent %d MADs", requests)
	}
}
