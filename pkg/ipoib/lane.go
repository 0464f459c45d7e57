package ipoib

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

const sweepInterval = time.Second

// A lane is an instance's part on one worker. Past the first group of fields,
// only that worker touches it.
type lane struct {
	in          *Instance
	number      int
	worker      *datapath.Worker
	uplink      Uplink
	datagrams   *datapath.Datagrams
	connections atomic.Int32

	link     *link
	paused   bool // another instance has the uplink
	stopped  bool
	sweeping bool

	neighbours map[MAC]*neighbour
	unresolved int
	peers      map[LinkAddr]*peer
	groups     map[ib.GID]*sendGroup
	outbound   map[*connection]struct{}
	inbound    map[inboundKey]*inbound
	places     map[remotePort]int // of the worker's for inbound connections
	budgets    map[MAC]*budget
	held       int

	// These are here so that no packet allocates them.
	current    packet
	sendingTo  *destination
	segmenter  offload.Segmenter
	fragmenter offload.Fragmenter
	arrivals   arrivals
	outbox     datapath.Outbox

	traffic Traffic
	drops   [dropReasons]uint64
}

func newLane(in *Instance, number int, w *datapath.Worker, view link) (*lane, error) {
	l := &lane{
		in: in, number: number, worker: w, uplink: in.config.Uplinks[number],
		neighbours: make(map[MAC]*neighbour),
		peers:      make(map[LinkAddr]*peer),
		groups:     make(map[ib.GID]*sendGroup),
		outbound:   make(map[*connection]struct{}),
		inbound:    make(map[inboundKey]*inbound),
		places:     make(map[remotePort]int),
		budgets:    make(map[MAC]*budget),
	}
	if number == 0 {
		l.arrivals.init(in.config.Limits)
	}
	var err error
	if l.datagrams, err = w.OpenDatagrams(in.datagramAttr(view), number == 0, in.Review); err != nil {
		return nil, err
	}
	l.datagrams.Sent = l.noteSent
	return l, nil
}

func (l *lane) start(view *link) error {
	l.link = view
	l.worker.Listen(l.datagrams.QP.Number(), l)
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
	l.worker.Unlisten(l.datagrams.QP.Number())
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
	// On the beat of the worker's clock, so that all its lanes cost one wake-up.
	l.after(sweepInterval-l.worker.Now()%sweepInterval, func() {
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
