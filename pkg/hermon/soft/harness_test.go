package soft_test

import (
	"bytes"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	guidA, guidB, guidC ib.GUID = 0x100001, 0x100002, 0x100003

	deadline = 30 * time.Second
	depth    = 128
	slotSize = 4096 + 64
	// sendBit marks the IDs of sends. The rest of an ID is its buffer's slot.
	sendBit hermon.WorkID = depth
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// must unwraps the result of a call that only a broken model fails.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(200 * time.Microsecond) {
		if time.Since(start) > deadline {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func awaitDrops(t *testing.T, f *fabrictest.Fabric, guid ib.GUID, reason string, count uint64) {
	t.Helper()
	eventually(t, guid.String()+" has counted its drops for "+reason, func() bool {
		return must(f.Status()).Port(guid).Counters.Drops[reason] >= count
	})
}

// A host is a port with the objects that every test needs.
type host struct {
	testing.TB
	port              *hermon.Port
	pd                *hermon.PD
	mr                *hermon.MR
	channel           *hermon.Channel
	sendCQ, receiveCQ *hermon.CQ
	sent              hermon.WorkID

	mu     sync.Mutex
	events []hermon.EventKind
}

func own[T interface{ Close() error }](t testing.TB, object T) T {
	t.Cleanup(func() { _ = object.Close() }) // the test may have closed it; if not, the card's Close tells
	return object
}

func newHost(t testing.TB, port *hermon.Port) *host {
	h, device := &host{TB: t, port: port}, port.Device()
	t.Cleanup(port.Subscribe(func(event hermon.Event) {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.events = append(h.events, event.Kind)
	}).Close)
	h.pd = own(t, must(device.AllocPD()))
	h.mr = own(t, must(h.pd.AllocMR(2*depth*slotSize)))
	h.channel = own(t, must(device.CreateChannel()))
	h.sendCQ = own(t, must(device.CreateCQ(hermon.CQConfig{Size: 8 * depth, Channel: h.channel})))
	h.receiveCQ = own(t, must(device.CreateCQ(hermon.CQConfig{Size: 8 * depth, Channel: h.channel})))
	return h
}

// awaitEvent waits for an event, and forgets it and all before it.
func (h *host) awaitEvent(kind hermon.EventKind) {
	h.Helper()
	eventually(h, string(kind)+" is raised", func() bool {
		h.mu.Lock()
		defer h.mu.Unlock()
		at := slices.Index(h.events, kind)
		h.events = h.events[at+1:]
		return at >= 0
	})
}

func (h *host) slot(id hermon.WorkID) []byte { return h.mr.Bytes()[id*slotSize:][:slotSize] }

// An end is a queue pair that is ready to send.
type end struct {
	*host
	qp *hermon.QP
}

func (h *host) newQP(kind hermon.QPType) *end {
	config := hermon.QPConfig{Type: kind, Depths: hermon.Depths{Send: 8 * depth, Receive: depth}, SendCQ: h.sendCQ, ReceiveCQ: h.receiveCQ}
	return &end{h, own(h, must(h.pd.CreateQP(config)))}
}

func (h *host) attr(pkey ib.PKey) hermon.QPAttr {
	h.Helper()
	index, _, err := h.port.PKeyFor(pkey)
	check(h, err)
	return hermon.QPAttr{
		State: hermon.StateRTS, Port: 1, PKeyIndex: index, QKey: ib.IPoIBQKey,
		PathMTU: ib.MTU1024, RNRTimer: 1, AckTimeout: 10, Retries: 7, RNRRetries: hermon.RetryForever,
		SendPSN: ib.MaxPSN - 20, ReceivePSN: ib.MaxPSN - 20,
	}
}

// ud returns a datagram queue pair with all of the host's receive buffers posted.
func (h *host) ud(pkey ib.PKey) *end {
	e := h.newQP(hermon.UD)
	check(h, e.qp.Advance(h.attr(pkey)))
	return e.stock()
}

func (e *end) connect(pkey ib.PKey, to destination) *end {
	attr := e.attr(pkey)
	attr.Route, attr.RemoteQPN = e.port.Route(to.Address), to.QPN
	check(e, e.qp.Advance(attr))
	return e.stock()
}

func connect(a, b *host, pkey ib.PKey) (*end, *end) {
	x, y := a.newQP(hermon.RC), b.newQP(hermon.RC)
	return x.connect(pkey, y.address()), y.connect(pkey, x.address())
}

func (e *end) stock() *end {
	for id := range hermon.WorkID(depth) {
		e.offer(id)
	}
	return e
}

func (e *end) offer(id hermon.WorkID) {
	must(e.qp.PostReceive([]hermon.Receive{{ID: id, Buffer: e.mr.Span(e.slot(id))}}))
}

type destination struct {
	hermon.Address
	QPN ib.QPN
}

func (e *end) address() destination {
	return destination{hermon.Address{DLID: e.port.Info().LID}, e.qp.Number()}
}

func (e *end) request(to destination, payload []byte) hermon.Send {
	id := sendBit + e.sent%depth
	e.sent++
	buffer := e.slot(id)[:len(payload)]
	copy(buffer, payload)
	send := hermon.Send{ID: id, Signaled: true, Parts: [2]hermon.Span{e.mr.Span(buffer[:len(buffer)/2]), e.mr.Span(buffer[len(buffer)/2:])}}
	if e.qp.Granted().Type == hermon.UD {
		send.AH, send.QPN, send.QKey = own(e, must(e.pd.CreateAH(e.port.Route(to.Address)))), to.QPN, ib.IPoIBQKey
	}
	return send
}

func (e *end) post(to destination, payload string) {
	must(e.qp.PostSend([]hermon.Send{e.request(to, []byte(payload))}))
}

func (e *end) send(to destination, payload string) {
	e.Helper()
	e.post(to, payload)
	e.awaitSend(hermon.StatusSuccess)
}

func (h *host) awaitSend(want hermon.Status) {
	h.Helper()
	if c := h.await(h.sendCQ); c.Status != want {
		h.Fatalf("a send ended with %q, want %q", c.Status, want)
	}
}

// await sleeps as a worker does, so a lost wake-up fails whichever test meets it.
func (h *host) await(cq *hermon.CQ) hermon.Completion {
	h.Helper()
	var c [1]hermon.Completion
	for must(cq.Poll(c[:])) == 0 {
		check(h, cq.Arm())
		if must(cq.Poll(c[:])) == 1 {
			break
		}
		if !isReadable(h.channel.FD(), deadline) {
			h.Fatal("no completion came")
		}
		check(h, h.channel.Drain())
	}
	return c[0]
}

func isReadable(fd int, within time.Duration) bool {
	timeout := unix.NsecToTimespec(int64(within))
	for {
		if n, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, &timeout, nil); err == nil {
			return n > 0
		}
	}
}

func (e *end) receive() (string, hermon.Completion) {
	e.Helper()
	c := e.await(e.receiveCQ)
	if c.Status != hermon.StatusSuccess {
		e.Fatalf("a receive ended with %q", c.Status)
	}
	payload := bytes.Clone(e.slot(c.ID)[:c.Length])
	e.offer(c.ID)
	if e.qp.Granted().Type == hermon.UD {
		payload = payload[ib.GRHLen:]
	}
	return string(payload), c
}

func (e *end) expect(want string) {
	e.Helper()
	if got, _ := e.receive(); got != want {
		e.Fatalf("received %q, want %q", got, want)
	}
}

func (e *end) reaches(other *end) {
	e.Helper()
	e.send(other.address(), "hello")
	other.expect("hello")
}

func twoHosts(t testing.TB) (f *fabrictest.Fabric, a, b *host) {
	f = fabrictest.Start(t, "")
	return f, newHost(t, f.Port(t, guidA)), newHost(t, f.Port(t, guidB))
}
