package hermontest

import (
	"testing"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func testBatches(_ *testing.T, kind hermon.QPType, a, b *host) {
	from, to := pair(kind, a, b)
	// Either part may be empty, and sizes lie on both sides of what goes inline.
	shapes := [][2]int{{4, 60}, {0, 1}, {1, 0}, {0, 0}, {24, 1000}, {0, 1024}, {1024, 0}, {62, 62}, {64, 65}, {100, 157}, {3, 510}}
	const count = 100
	for range 2 { // the second round wraps the rings
		offered := to.offer(count, 1024)
		var batch []hermon.Send
		var messages [][][]byte
		for i, id := range firstIDs(count) {
			shape := shapes[i%len(shapes)]
			second, first := from.buffer(shape[1]), from.buffer(shape[0]) // not adjacent in order
			batch, messages = append(batch, from.request(id, first, second)), append(messages, [][]byte{first, second})
		}
		from.post(batch...)
		for i, got := range to.wantReceived(hermon.StatusSuccess, firstIDs(count)...) {
			to.wantContent(got, offered[i], messages[i]...)
		}
		from.wantSent(hermon.StatusSuccess, firstIDs(count)...)
	}
}

func testLargeMessage(_ *testing.T, a, b *host) {
	from, to := pair(hermon.RC, a, b)
	header, body := from.buffer(10), from.buffer(256<<10)
	offered := to.offer(1, len(header)+len(body))
	from.post(from.request(1, header, body))
	to.wantContent(to.wantReceived(hermon.StatusSuccess, 0)[0], offered[0], header, body)
	from.wantSent(hermon.StatusSuccess, 1)
	exchange(to, from)
}

// One completion must free the slots of the unsignaled sends before it.
func testUnsignaled(_ *testing.T, kind hermon.QPType, a, b *host) {
	from, to := pair(kind, a, b)
	const count = depth / 2
	batch := make([]hermon.Send, count)
	for i, id := range firstIDs(count) {
		batch[i] = from.request(id, from.buffer(16))
		batch[i].Signaled = i == count-1
	}
	for range from.Granted().Depths.Send/count + 2 {
		to.offer(count, 16)
		from.post(batch...)
		to.wantReceived(hermon.StatusSuccess, firstIDs(count)...)
		from.wantSent(hermon.StatusSuccess, count-1)
	}
	from.wantNothing(from.Granted().SendCQ)
}

func testDatagramSource(t *testing.T, a, b *host) {
	from, to := pair(hermon.UD, a, b)
	source, destination := a.port.Info(), b.port.Info()
	global := hermon.Address{DLID: destination.LID, Global: true, DGID: destination.GID, HopLimit: 1}
	size := min(source.MTU, destination.MTU).Bytes()
	for _, address := range []hermon.Address{a.addressOf(b), global} {
		from.ah = a.handle(address)
		offered := to.offer(1, size)
		got := to.wantMessage(offered, 0, from.send(size))
		if got.SourceQPN != from.Number() || got.SourceLID != source.LID || got.HasGRH != address.Global {
			t.Errorf("got %+v, want QPN %s, LID %#x, GRH %t", got, from.Number(), source.LID, address.Global)
		}
		if grh := offered[0]; address.Global && (ib.SourceGID(grh) != source.GID || ib.DestinationGID(grh) != destination.GID) {
			t.Errorf("the GRH says %s to %s, want %s to %s", ib.SourceGID(grh), ib.DestinationGID(grh), source.GID, destination.GID)
		}
	}
}

func testSharedReceiveQueue(t *testing.T, kind hermon.QPType, a, b *host) {
	srq := keep(b.pd.CreateSRQ(depth))(t)
	var senders, receivers [2]*endpoint
	for i := range senders {
		senders[i], receivers[i] = connect(a.endpoint(a.config(kind)), b.endpoint(b.sharedConfig(kind, srq)))
	}
	_, err := receivers[0].PostReceive(make([]hermon.Receive, 1))
	wantError(t, "a receive beside the shared queue", err, hermon.ErrInvalid)

	offered := receivers[0].offer(6, 500)
	for i, id := range firstIDs(len(offered)) {
		receivers[i%2].wantMessage(offered, id, senders[i%2].send(500-i))
	}
}

func testOnePort(_ *testing.T, kind hermon.QPType, a, _ *host) {
	one, other := pair(kind, a, a)
	exchange(one, other)
	exchange(other, one)
}

func testNoAllocation(t *testing.T, kind hermon.QPType, a, b *host) {
	from, to := pair(kind, a, b)
	exchange(from, to) // a provider may set things up at the first packet
	sends := []hermon.Send{from.request(1, from.buffer(4), from.buffer(500))}
	receives := []hermon.Receive{{Buffer: to.mr.Span(to.buffer(1024))}}
	completions := make([]hermon.Completion, 4)
	const runs = depth / 2
	sent, received := 0, 0
	count := func(n int, err error) int {
		if err != nil {
			t.Fatal(err)
		}
		return n
	}
	allocations := testing.AllocsPerRun(runs-1, func() { // it adds a run to warm up
		count(to.PostReceive(receives))
		count(from.PostSend(sends))
		sent += count(from.Granted().SendCQ.Poll(completions))
		received += count(to.Granted().ReceiveCQ.Poll(completions))
	})
	if allocations != 0 {
		t.Errorf("%v allocations for each message", allocations)
	}
	to.await(to.Granted().ReceiveCQ, runs-received)
	from.await(from.Granted().SendCQ, runs-sent)
}
