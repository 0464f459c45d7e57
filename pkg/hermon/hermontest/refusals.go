package hermontest

import (
	"testing"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

func testWrongQKey(t *testing.T, a, b *host) {
	from, to := pair(hermon.UD, a, b)
	before := b.port.Drops()[hermon.DropQKey]
	offered := to.offer(2, 100)
	wrong := from.request(1, from.buffer(100))
	wrong.QKey++
	from.post(wrong)
	from.wantSent(hermon.StatusSuccess, 1)
	to.wantMessage(offered, 0, from.send(99))
	eventually(t, "the card to count the drop", func() bool { return b.port.Drops()[hermon.DropQKey] > before })
}

func testDatagramWithoutReceive(t *testing.T, a, b *host) {
	// Nothing tells when a datagram has been dropped, and on a slow machine it may
	// arrive after the buffer. A provider that keeps it does so every time.
	eventually(t, "a datagram to be dropped", func() bool {
		from, to := pair(hermon.UD, a, b)
		from.send(10)
		to.wantNothing(to.Granted().ReceiveCQ)
		to.offer(1, 20)
		from.send(20)
		return int(to.wantReceived(hermon.StatusSuccess, 0)[0].Length) == to.headroom()+20
	})
}

func testReceiverNotReady(_ *testing.T, a, b *host) {
	from, to := pair(hermon.RC, a, b)
	first, second := from.buffer(2000), from.buffer(10)
	from.post(from.request(1, first), from.request(2, second))
	from.wantNothing(from.Granted().SendCQ, to.Granted().ReceiveCQ)
	offered := to.offer(2, 2000)
	from.wantSent(hermon.StatusSuccess, 1, 2)
	to.wantMessage(offered, 0, first)
	to.wantMessage(offered, 1, second)
}

// wantBroken expects the first of two sends to fail and take the queue pair along.
func (e *endpoint) wantBroken(status hermon.Status) {
	e.t.Helper()
	e.post(e.request(1, e.buffer(600)), e.request(2, e.buffer(600)))
	e.wantSent(status, 1)
	e.wantSent(hermon.StatusFlushed, 2)
	e.wantState(hermon.StateError)
}

func testReceiverNeverReady(_ *testing.T, a, b *host) {
	from, to := a.endpoint(a.config(hermon.RC)), b.endpoint(b.config(hermon.RC))
	from.attr.RNRRetries = 2
	connect(from, to)
	from.wantBroken(hermon.StatusRNRRetryExceeded)
	to.wantState(hermon.StateRTS)
}

func testDeadPeer(t *testing.T, a, b *host) {
	from, to := a.endpoint(a.config(hermon.RC)), b.endpoint(b.config(hermon.RC))
	from.attr.AckTimeout, from.attr.Retries = 12, 2
	connect(from, to)
	check(t, to.Close())
	from.wantBroken(hermon.StatusRetryExceeded)
}

func testDatagramBufferTooSmall(_ *testing.T, a, b *host) {
	from, to := pair(hermon.UD, a, b)
	offered := to.offer(1, 599)
	from.send(600)
	if b.isSoftRoCE() { // it drops the packet and keeps the buffer
		to.wantMessage(offered, 0, from.send(599))
		return
	}
	to.wantReceived(hermon.StatusLocalLength, 0)
}

func testConnectedBufferTooSmall(_ *testing.T, a, b *host) {
	from, to := pair(hermon.RC, a, b)
	to.offer(2, 599)
	atSender, atReceiver := hermon.StatusRemoteInvalid, hermon.StatusLocalLength
	if b.isSoftRoCE() { // it takes a buffer that runs out for a malformed request
		atSender, atReceiver = hermon.StatusRemoteOperation, hermon.StatusLocalOperation
	}
	from.wantBroken(atSender)
	to.wantReceived(atReceiver, 0)
	to.wantReceived(hermon.StatusFlushed, 1)
	to.wantState(hermon.StateError)
}

func testBadLKey(t *testing.T, kind hermon.QPType, a, b *host) {
	from, to := pair(kind, a, b)
	offered := to.offer(1, 1024)
	foreign := newHost(t, a.port)
	bad := from.request(1)
	bad.Signaled = false                                 // a failure completes regardless
	bad.Parts[0] = foreign.mr.Span(foreign.buffer(1024)) // too long to go inline, where no key is checked
	from.post(bad)
	got := from.await(from.Granted().SendCQ, 1)[0]
	// Soft-RoCE has no SQE. It enters ERR first, and may flush the culprit too.
	if got.ID != 1 || got.Status != hermon.StatusLocalProtection && (!a.isSoftRoCE() || got.Status != hermon.StatusFlushed) {
		t.Fatalf("got completion %+v, want %q", got, hermon.StatusLocalProtection)
	}
	if kind == hermon.RC || a.isSoftRoCE() {
		from.wantState(hermon.StateError)
		return
	}
	from.wantState(hermon.StateSQE)
	from.moveTo(hermon.StateRTS)
	to.wantMessage(offered, 0, from.send(100))
}

// wantOverrun expects a queue to have taken what it was granted, and not all of a
// far larger batch. Soft-RoCE's rings hold up to twice what it admits to.
func (h *host) wantOverrun(granted, posted int, err error) {
	h.t.Helper()
	wantError(h.t, "overrunning a queue", err, hermon.ErrQueueFull)
	if posted != granted && (!h.isSoftRoCE() || posted < granted) {
		h.t.Fatalf("a queue of %d took %d requests", granted, posted)
	}
}

func testReceiveOverrun(t *testing.T, a, b *host) {
	srq := keep(b.pd.CreateSRQ(100))(t)
	for _, config := range []hermon.QPConfig{b.config(hermon.UD), b.sharedConfig(hermon.UD, srq)} {
		from, to := connect(a.endpoint(a.config(hermon.UD)), b.endpoint(config))
		granted := to.Granted().Depths.Receive
		if config.SRQ != nil {
			granted = srq.Depth()
		}
		batch, buffer := make([]hermon.Receive, 4*granted), to.buffer(200)
		for i := range batch {
			batch[i].Buffer = to.mr.Span(buffer)
		}
		posted, err := to.postReceive(batch)
		to.wantOverrun(granted, posted, err)
		to.wantMessage([][]byte{buffer}, 0, from.send(100))
		to.offer(1, 100) // in the slot just freed
	}
}

func testSendOverrun(_ *testing.T, a, b *host) {
	from, to := pair(hermon.RC, a, b)
	granted := from.Granted().Depths.Send
	batch, message := make([]hermon.Send, 4*granted), from.buffer(8)
	for i, id := range firstIDs(len(batch)) {
		batch[i] = from.request(id, message)
	}
	posted, err := from.PostSend(batch[:granted/2]) // none can complete: the peer has no buffer
	check(a.t, err)
	more, err := from.PostSend(batch[posted:])
	from.wantOverrun(granted, posted+more, err)
	offered := to.offer(1, 8)
	to.wantMessage(offered, 0, message)
	from.wantSent(hermon.StatusSuccess, 0)
	from.post(batch[0]) // in the slot just freed
}
