package hermontest

import (
	"bytes"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// An endpoint is a queue pair and the peer that it sends to.
type endpoint struct {
	*host
	*hermon.QP
	attr hermon.QPAttr // all that it needs to reach RTS
	ah   *hermon.AH
}

// endpoint makes a queue pair in RESET.
func (h *host) endpoint(config hermon.QPConfig) *endpoint {
	h.t.Helper()
	index, _, err := h.port.PKeyFor(ib.DefaultPKey)
	check(h.t, err)
	const nearWrap = ib.MaxPSN - 5
	return &endpoint{host: h, QP: keep(h.pd.CreateQP(config))(h.t), attr: hermon.QPAttr{
		State: hermon.StateRTS, Port: h.port.Number(), PKeyIndex: index, QKey: qkey,
		SendPSN: nearWrap, ReceivePSN: nearWrap, PathMTU: ib.MTU1024,
		RNRTimer: 14, AckTimeout: 18, Retries: 7, RNRRetries: hermon.RetryForever,
	}}
}

func (e *endpoint) aimAt(peer *endpoint) {
	e.t.Helper()
	e.attr.Route, e.attr.RemoteQPN = e.port.Route(e.addressOf(peer.host)), peer.Number()
	if e.Granted().Type == hermon.UD {
		e.ah = e.handle(e.attr.Route.Address)
	}
}

// connect aims two endpoints at each other and takes them to RTS.
func connect(a, b *endpoint) (_, _ *endpoint) {
	a.t.Helper()
	a.aimAt(b)
	b.aimAt(a)
	check(a.t, a.Advance(a.attr))
	check(b.t, b.Advance(b.attr))
	return a, b
}

func pair(kind hermon.QPType, a, b *host) (from, to *endpoint) {
	a.t.Helper()
	return connect(a.endpoint(a.config(kind)), b.endpoint(b.config(kind)))
}

func (e *endpoint) moveTo(state hermon.QPState) {
	e.t.Helper()
	check(e.t, e.Modify(hermon.QPAttr{State: state}, 0))
}

func (e *endpoint) wantState(want hermon.QPState) {
	e.t.Helper()
	eventually(e.t, "state "+want.String(), func() bool {
		attr, err := e.Query()
		check(e.t, err)
		return attr.State == want
	})
}

// headroom is what precedes a message in a receive buffer.
func (e *endpoint) headroom() int {
	if e.Granted().Type == hermon.UD {
		return ib.GRHLen
	}
	return 0
}

// request makes a signaled send of up to two parts.
func (e *endpoint) request(id hermon.WorkID, parts ...[]byte) hermon.Send {
	send := hermon.Send{ID: id, Signaled: true, AH: e.ah, QPN: e.attr.RemoteQPN, QKey: qkey}
	for i, part := range parts {
		send.Parts[i] = e.mr.Span(part)
	}
	return send
}

func (e *endpoint) post(batch ...hermon.Send) {
	e.t.Helper()
	if posted, err := e.PostSend(batch); posted != len(batch) || err != nil {
		e.t.Fatalf("posted %d sends of %d: %v", posted, len(batch), err)
	}
}

// send sends a message and waits for its completion.
func (e *endpoint) send(size int) []byte {
	e.t.Helper()
	message := e.buffer(size)
	e.post(e.request(1, message))
	e.wantSent(hermon.StatusSuccess, 1)
	return message
}

// postReceive posts to the queue that the endpoint takes its buffers from.
func (e *endpoint) postReceive(batch []hermon.Receive) (int, error) {
	if srq := e.Granted().SRQ; srq != nil {
		return srq.PostReceive(batch)
	}
	return e.PostReceive(batch)
}

// offer posts, in one batch, buffers for count messages. Their IDs count from 0.
func (e *endpoint) offer(count, size int) [][]byte {
	e.t.Helper()
	buffers, batch := make([][]byte, count), make([]hermon.Receive, count)
	for i := range count {
		buffers[i] = e.buffer(e.headroom() + size)
		batch[i] = hermon.Receive{ID: hermon.WorkID(i), Buffer: e.mr.Span(buffers[i])}
	}
	if posted, err := e.postReceive(batch); posted != count || err != nil {
		e.t.Fatalf("posted %d receives of %d: %v", posted, count, err)
	}
	return buffers
}

// await takes exactly count completions off a queue.
func (h *host) await(cq *hermon.CQ, count int) []hermon.Completion {
	h.t.Helper()
	batch, taken := make([]hermon.Completion, count), 0
	eventually(h.t, "completions", func() bool {
		n, err := cq.Poll(batch[taken:])
		check(h.t, err)
		taken += n
		return taken == count
	})
	return batch
}

func (e *endpoint) wantCompletions(cq *hermon.CQ, status hermon.Status, ids ...hermon.WorkID) []hermon.Completion {
	e.t.Helper()
	batch := e.await(cq, len(ids))
	for i, got := range batch {
		if got.ID != ids[i] || got.Status != status || got.QPN != e.Number() {
			e.t.Fatalf("got completion %+v, want ID %d, status %q, QPN %s", got, ids[i], status, e.Number())
		}
	}
	return batch
}

func (e *endpoint) wantSent(status hermon.Status, ids ...hermon.WorkID) {
	e.t.Helper()
	e.wantCompletions(e.Granted().SendCQ, status, ids...)
}

func (e *endpoint) wantReceived(status hermon.Status, ids ...hermon.WorkID) []hermon.Completion {
	e.t.Helper()
	return e.wantCompletions(e.Granted().ReceiveCQ, status, ids...)
}

func (e *endpoint) wantContent(got hermon.Completion, buffer []byte, parts ...[]byte) {
	e.t.Helper()
	want := slices.Concat(parts...)
	if int(got.Length) != e.headroom()+len(want) {
		e.t.Fatalf("receive %d has length %d, want %d + %d", got.ID, got.Length, e.headroom(), len(want))
	}
	if !bytes.Equal(buffer[e.headroom():got.Length], want) {
		e.t.Fatalf("receive %d does not hold the %d bytes sent", got.ID, len(want))
	}
}

// wantMessage expects the next message to be this one, in this buffer of an offer.
func (e *endpoint) wantMessage(offered [][]byte, id hermon.WorkID, message []byte) hermon.Completion {
	e.t.Helper()
	got := e.wantReceived(hermon.StatusSuccess, id)[0]
	e.wantContent(got, offered[id], message)
	return got
}

// wantNothing polls all the while, as a provider may do its work in Poll.
func (h *host) wantNothing(cqs ...*hermon.CQ) {
	h.t.Helper()
	for deadline := time.Now().Add(quiet); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		for _, cq := range cqs {
			var got [1]hermon.Completion
			if n, err := cq.Poll(got[:]); n != 0 || err != nil {
				h.t.Fatalf("got completion %+v and error %v, want neither", got[0], err)
			}
		}
	}
}

// exchange proves that one message gets through.
func exchange(from, to *endpoint) {
	from.t.Helper()
	offered := to.offer(1, 300)
	to.wantMessage(offered, 0, from.send(300))
}

func firstIDs(count int) []hermon.WorkID {
	ids := make([]hermon.WorkID, count)
	for i := range ids {
		ids[i] = hermon.WorkID(i)
	}
	return ids
}
