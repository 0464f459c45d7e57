package hermontest

import (
	"fmt"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

// ascents lists, from the InfiniBand specification, what the steps to INIT, RTR
// and RTS require.
var ascents = map[hermon.QPType][3]hermon.QPMask{
	hermon.UD: {hermon.AttrPKeyIndex | hermon.AttrPort | hermon.AttrQKey, 0, hermon.AttrSendPSN},
	hermon.RC: {
		hermon.AttrPKeyIndex | hermon.AttrPort | hermon.AttrAccess,
		hermon.AttrRoute | hermon.AttrPathMTU | hermon.AttrRemoteQPN | hermon.AttrReceivePSN | hermon.AttrResponderDepth | hermon.AttrRNRTimer,
		hermon.AttrSendPSN | hermon.AttrAckTimeout | hermon.AttrRetries | hermon.AttrRNRRetries | hermon.AttrInitiatorDepth,
	},
}

func testStates(t *testing.T, a, b *host) {
	for kind := range ascents {
		e := a.endpoint(a.config(kind))
		e.aimAt(b.endpoint(b.config(kind)))
		refuse := func(state hermon.QPState) {
			t.Helper()
			wantError(t, "moving to "+state.String(), e.Modify(hermon.QPAttr{State: state}, 0), hermon.ErrInvalid)
		}
		e.wantState(hermon.StateReset)
		refuse(hermon.StateRTR)
		refuse(hermon.StateError)
		_, err := e.PostReceive([]hermon.Receive{{Buffer: e.mr.Span(e.buffer(64))}})
		wantError(t, "a receive in RESET", err, hermon.ErrInvalid)

		for _, state := range []hermon.QPState{hermon.StateInit, hermon.StateRTR, hermon.StateRTS} {
			_, err := e.PostSend([]hermon.Send{e.request(1, e.buffer(8))})
			wantError(t, "a send before "+state.String(), err, hermon.ErrInvalid)
			e.attr.State = state
			check(t, e.Advance(e.attr))
			e.wantState(state)
		}
		refuse(hermon.StateRTR)
		refuse(hermon.StateSQE)
		e.moveTo(hermon.StateRTS)
		e.moveTo(hermon.StateError)
		e.wantState(hermon.StateError)
		refuse(hermon.StateRTS)
		e.moveTo(hermon.StateReset)
		e.wantState(hermon.StateReset)
	}
}

func testRequiredAttributes(t *testing.T, a, b *host) {
	for kind, steps := range ascents {
		e := a.endpoint(a.config(kind))
		e.aimAt(b.endpoint(b.config(kind)))
		for from, required := range steps {
			e.attr.State = hermon.QPState(from + 1)
			for rest := required; rest != 0; rest &= rest - 1 {
				missing := rest & -rest
				wantError(t, fmt.Sprintf("%s to %s without %s", kind, e.attr.State, missing), e.Modify(e.attr, required&^missing), hermon.ErrInvalid)
			}
			wantError(t, "every attribute at once", e.Modify(e.attr, steps[0]|steps[1]|steps[2]), hermon.ErrInvalid)
			e.wantState(hermon.QPState(from))
			check(t, e.Modify(e.attr, required))
		}
		wantError(t, "a new P_Key in RTS", e.Modify(e.attr, hermon.AttrPKeyIndex), hermon.ErrInvalid)
	}
}

func testQuery(t *testing.T, a, b *host) {
	datagram, _ := pair(hermon.UD, a, b)
	datagram.attr.QKey++
	check(t, datagram.Modify(datagram.attr, hermon.AttrQKey))
	got, err := datagram.Query()
	check(t, err)
	if want := datagram.attr; got.State != want.State || got.QKey != want.QKey || got.Port != want.Port || got.PKeyIndex != want.PKeyIndex {
		t.Errorf("got %+v, want %+v", got, want)
	}

	connected, _ := pair(hermon.RC, a, b)
	got, err = connected.Query()
	check(t, err)
	want := connected.attr
	// RC has no Q_Key. Cards report a rate of their own, and on RoCE the kernel
	// takes the hop limit from the IP route.
	want.QKey, want.Route.Rate, want.Route.HopLimit = got.QKey, got.Route.Rate, got.Route.HopLimit
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func testResetKeepsNumber(t *testing.T, a, b *host) {
	from, to := pair(hermon.UD, a, b)
	number := to.Number()
	to.offer(3, 300)
	to.moveTo(hermon.StateReset)
	check(t, to.Advance(to.attr))
	if to.Number() != number {
		t.Fatalf("the number changed from %s to %s", number, to.Number())
	}
	// RESET forgets receives without a completion.
	to.wantNothing(to.Granted().ReceiveCQ)
	exchange(from, to)
}

func testFlush(_ *testing.T, kind hermon.QPType, a, b *host) {
	e, _ := pair(kind, a, b)
	e.offer(4, 64)
	unsignaled := e.request(8, e.buffer(64))
	unsignaled.Signaled = false
	if kind == hermon.RC { // it stays queued, as the peer has no buffer
		e.post(unsignaled)
	}
	e.moveTo(hermon.StateError)
	e.wantReceived(hermon.StatusFlushed, firstIDs(4)...)
	if kind == hermon.RC {
		e.wantSent(hermon.StatusFlushed, unsignaled.ID)
	}
	// Teardown relies on a marker posted in ERR coming back.
	e.post(e.request(9))
	e.wantSent(hermon.StatusFlushed, 9)
}

func testDrainedEvent(t *testing.T, a, b *host) {
	srq := keep(a.pd.CreateSRQ(depth))(t)
	e, _ := connect(a.endpoint(a.sharedConfig(hermon.RC, srq)), b.endpoint(b.config(hermon.RC)))
	offered := e.offer(1, 300)
	drained := make(chan struct{}, 1)
	subscription := a.port.Subscribe(func(event hermon.Event) {
		if event == (hermon.Event{Kind: hermon.EventQPDrained, QPN: e.Number()}) && len(drained) == 0 {
			drained <- struct{}{}
		}
	})
	defer subscription.Close()
	e.moveTo(hermon.StateError)
	eventually(t, "the drained event", func() bool { return len(drained) > 0 })

	// The shared buffer was not flushed: it serves the next queue pair.
	heir, peer := connect(a.endpoint(a.sharedConfig(hermon.RC, srq)), b.endpoint(b.config(hermon.RC)))
	heir.wantMessage(offered, 0, peer.send(300))
}
