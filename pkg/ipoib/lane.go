package ipoib

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

const (
	datagramDepth = 1024
	sweepInterval = time.Second
	// farewellLimit bounds the wait for the last sends of a lane that is closing.
	farewellLimit = 100 * time.Millisecond
)

// A lane is an instance's part on one worker. Past the first group of fields,
// only that worker touches it.
type lane struct {
	in          *Instance
	number      int
	worker      *worker
	uplink      Uplink
	qp          *hermon.QP
	connections atomic.Int32

	link      *link
	datagrams *datapath.SendQueue
	resetting bool // the datagram queue pair takes no sends
	paused    bool // another instance has the uplink
	stopped   bool
	sweeping  bool

	neighbours map[MAC]*neighbour
	unresolved int
	peers      map[LinkAddr]*peer
	groups     map[ib.GID]*sendGroup
	outbound   map[*connection]struct{}
	inbound    map[inboundKey]*inbound
	budgets    map[MAC]*budget
	held       int

	// These are here so that no packet allocates them.
	current    packet
	segmenter  offload.Segmenter
	fragmenter offload.Fragmenter
	arrivals   arrivals
	outbox     outbox

	traffic Traffic
	drops   [dropReasons]uint64
}

func newLane(in *Instance, number int, w *worker, view link) (*lane, error) {
	l := &lane{
		in: in, number: number, worker: w, uplink: in.config.Uplinks[number],
		neighbours: make(map[MAC]*neighbour),
		peers:      make(map[LinkAddr]*peer),
		groups:     make(map[ib.GID]*sendGroup),
		outbound:   make(map[*connection]struct{}),
		inbound:    make(map[inboundKey]*inbound),
		budgets:    make(map[MAC]*budget),
	}
	var ring *datapath.Ring
	if number == 0 {
		ring = w.Ring(datagramRing)
		l.arrivals.init(in.config.Limits)
	}
	var err error
	if l.qp, err = in.engine.pd.OpenQP(w.QPConfig(hermon.UD, datagramDepth, ring), in.datagramAttr(view)); err != nil {
		return nil, err
	}
	w.Call(func() {
		l.datagrams = w.NewSendQueue(l.qp, datagramDepth)
		l.datagrams.Failed = func(error) { in.review() }
	})
	return l, nil
}

func (l *lane) start(view *link) error {
	l.link = view
	l.worker.Listen(l.qp.Number(), l)
	if l.paused = l.in.config.Inheritance != nil; l.paused {
		return nil
	}
	return l.worker.AddUplink(l.uplink, l)
}

func (l *lane) setLink(view *link) {
	old := l.link
	l.link = view
	l.doubtDestinations()
	if !old.sameEnd(view) {
		l.hangUpAll()
	}
}

func (l *lane) stop() {
	l.stopped = true
	l.worker.RemoveUplink(l.uplink)
	l.worker.Unlisten(l.qp.Number())
	l.hangUpAll()
	for _, n := range l.neighbours {
		l.forgetNeighbour(n)
	}
	for _, p := range l.peers {
		l.retire(&p.destination)
	}
	for _, g := range l.groups {
		l.retire(&g.destination)
	}
}

// finishSending lets the farewells go, and then starts the tasks that free what
// they used.
func (l *lane) finishSending() {
	sent := make(chan struct{})
	l.worker.Do(func() { l.datagrams.AfterSends(func() { close(sent) }) })
	select {
	case <-sent:
	case <-time.After(farewellLimit):
	}
	l.in.engine.quiesce(l.qp, l.worker)
	l.worker.Call(l.datagrams.Abandon)
	l.worker.Call(func() {}) // comes after what Abandon mailed
}

func (l *lane) close() error {
	err := l.qp.Close()
	l.worker.Call(l.datagrams.Close)
	return err
}

// do mails a task that is void once the lane has stopped.
func (l *lane) do(task func()) { l.worker.Do(l.unlessStopped(task)) }

// tryDo is do for tasks that packets cause.
func (l *lane) tryDo(task func()) bool { return l.worker.TryDo(l.unlessStopped(task)) }

// later mails a task that a received packet caused.
func (l *lane) later(task func()) {
	if !l.tryDo(task) {
		l.drop(dropWorkerBehind)
	}
}

func (l *lane) after(delay time.Duration, task func()) { l.worker.After(delay, l.unlessStopped(task)) }

func (l *lane) unlessStopped(task func()) func() {
	return func() {
		if !l.stopped {
			task()
		}
	}
}

// offWorker runs slow in the background, and then its result on the worker, even
// if the lane has stopped: there may be something to free.
func (l *lane) offWorker(slow func() (apply func())) {
	l.in.tasks.Go(func() { l.worker.Call(slow()) })
}

// sweepSoon sees to it that idle things expire. A lane with none has no timer.
func (l *lane) sweepSoon() {
	if l.sweeping {
		return
	}
	l.sweeping = true
	l.after(sweepInterval, func() {
		l.sweeping = false
		if l.sweepPeers()+l.sweepInbound()+l.sweepGroups() > 0 {
			l.sweepSoon()
		}
	})
}

func sleep(ctx context.Context, delay time.Duration) (completed bool) {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(delay):
		return true
	}
}
