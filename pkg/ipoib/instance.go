package ipoib

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// An Instance is one partition on one port, shared by all its pods. Its methods
// may be called from any goroutine until Close.
type Instance struct {
	engine    *datapath.Engine
	config    Config
	log       logrus.FieldLogger
	lanes     []*lane
	broadcast *subnet.Membership
	link      atomic.Pointer[link]
	health    atomic.Pointer[error]
	reviews   chan struct{}

	addresses addressTable
	listeners listenerTable
	joins     joinTable
	tap       datapath.TapPoint
	awaited   sync.Map // by ProbePeer: a chan LinkAddr for each netip.Addr

	ctx      context.Context
	tasks    sync.WaitGroup
	teardown undo.Stack
}

// Start joins a partition and starts to carry its traffic.
func Start(ctx context.Context, e *datapath.Engine, config Config) (_ *Instance, err error) {
	if len(config.Uplinks) == 0 || len(config.Uplinks) > datapath.MaxWorkers {
		return nil, fmt.Errorf("an instance takes 1 to %d uplinks, not %d", datapath.MaxWorkers, len(config.Uplinks))
	}
	if _, _, err := e.Port.PKeyFor(config.PKey); err != nil {
		return nil, err
	}
	config.PKey = config.PKey.Full()
	in := &Instance{engine: e, config: config, log: e.Log.WithField("pkey", config.PKey), reviews: make(chan struct{}, 1)}
	in.addresses.init()
	in.listeners.init()
	in.joins.init()
	defer in.teardown.UnwindOnError(&err)

	if in.broadcast, err = e.Subnet.JoinBroadcast(ctx, config.PKey, in.Review); err != nil {
		return nil, err
	}
	in.teardown.Push(func() error {
		in.broadcast.Leave()
		return nil
	})
	view, err := in.observeLink()
	if err != nil {
		return nil, err
	}
	for number := range config.Uplinks {
		l, err := newLane(in, number, e.Workers[number%len(e.Workers)], view)
		if err != nil {
			return nil, err
		}
		in.teardown.Push(l.datagrams.Close)
		in.lanes = append(in.lanes, l)
	}
	view.address.QPN = in.lanes[0].datagrams.QP.Number()
	in.link.Store(&view)
	if err := in.lanes[0].datagrams.Attach(view.broadcast); err != nil {
		return nil, err
	}
	in.teardown.Push(func() error {
		in.lanes[0].datagrams.Detach(in.link.Load().broadcast)
		return nil
	})

	var cancel context.CancelFunc
	in.ctx, cancel = context.WithCancel(context.Background())
	in.teardown.Push(func() error {
		in.stop(cancel)
		return nil
	})
	in.callLanes(func(l *lane) { err = errors.Join(err, l.start(&view)) })
	if err != nil {
		return nil, err
	}
	e.Admit(in)
	in.tasks.Go(in.supervise)
	in.startListening()
	in.Review() // for what happened before the engine knew of the instance
	return in, nil
}

// stop ends all traffic and every task, and leaves the queue pairs to be closed.
func (in *Instance) stop(cancel context.CancelFunc) {
	in.engine.Dismiss(in)
	in.callLanes((*lane).stop)
	in.joins.mu.Lock() // no join starts once this is seen
	cancel()
	in.joins.mu.Unlock()
	in.listeners.stopTimer()
	for _, l := range in.lanes {
		l.datagrams.Finish()
	}
	in.tasks.Wait()
}

// Close leaves the partition. The uplinks stay open.
func (in *Instance) Close() error { return in.teardown.Unwind() }

// MTU returns the largest IP packet that any host of the partition takes.
func (in *Instance) MTU() int { return in.link.Load().mtu() }

// Limited reports whether the port is only a limited member of the partition.
func (in *Instance) Limited() bool { return !in.link.Load().pkey.IsFull() }

// Health returns why the instance cannot reach the fabric, or nil if it can.
func (in *Instance) Health() error {
	if err := in.health.Load(); err != nil {
		return *err
	}
	return nil
}

func (in *Instance) callLanes(task func(*lane)) {
	for _, l := range in.lanes {
		l.worker.Call(func() { task(l) })
	}
}

func (in *Instance) tellLanes(task func(*lane)) {
	for _, l := range in.lanes {
		l.do(func() { task(l) })
	}
}

// Notice implements [datapath.Tenant].
func (in *Instance) Notice(notice subnet.Notice) {
	if notice.Kind == subnet.PathsStale {
		in.tellLanes((*lane).doubtDestinations)
		return
	}
	if pkey, isIPoIB := notice.MGID.IPoIBPartition(); isIPoIB && pkey.SamePartition(in.config.PKey) {
		in.tellLanes(func(l *lane) { l.doubtGroup(notice.MGID) })
		datapath.Nudge(in.joins.changes)
	}
}

// QueuePairFailed implements [datapath.Tenant].
func (in *Instance) QueuePairFailed(qpn ib.QPN) {
	for _, l := range in.lanes {
		if l.datagrams.QP.Number() == qpn {
			in.Review()
		} else if l.connections.Load() > 0 {
			l.do(func() { l.connectionFailed(qpn) })
		}
	}
}
