package ipoib

import (
	"cmp"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// MaxWorkers is the most workers that a port may have.
const MaxWorkers = 64

// The shared receive queues of a worker. Only the first worker has the second:
// a link address names one queue pair, and verbs has no RSS for datagrams.
const (
	connectionRing = iota
	datagramRing
)

// cacheSkew keeps buffers from all starting in the same cache set.
const cacheSkew = 64

var defaultSizes = datapath.Sizes{
	Pool: []datapath.Class{
		{Size: smallBuffer + cacheSkew, Count: 512},
		{Size: 65<<10 + cacheSkew, Count: 32},
		{Size: MaxFrame + cacheSkew, Count: 32},
	},
	Rings: []datapath.Class{
		connectionRing: {Size: messageSize + cacheSkew, Count: 256},
		datagramRing:   {Size: ib.MTU4096.Bytes() + cacheSkew, Count: 2048},
	},
}

// EngineConfig describes an engine.
type EngineConfig struct {
	// Workers defaults to one for every four processors, from one to four.
	Workers int
	// JournalDir is where memberships are noted for a successor to clean up.
	JournalDir string
	Log        logrus.FieldLogger

	sizes *datapath.Sizes
}

// An Engine is what the instances of one port share: the workers with their
// buffers, and the client of the subnet administrator.
type Engine struct {
	port     *hermon.Port
	pd       *hermon.PD
	subnet   *subnet.Subnet
	workers  []*worker
	log      logrus.FieldLogger
	fault    atomic.Pointer[error]
	teardown undo.Stack

	mu        sync.Mutex
	instances map[*Instance]struct{}
	draining  map[ib.QPN]chan struct{}
}

// A worker adds what its lanes must share out among themselves.
type worker struct {
	*datapath.Worker
	held              int
	outbound, inbound int // connections
}

// NewEngine starts the workers of a port, which need not be up.
func NewEngine(port *hermon.Port, config EngineConfig) (_ *Engine, err error) {
	if config.Workers < 0 || config.Workers > MaxWorkers {
		return nil, fmt.Errorf("%d workers is out of range: use 1 to %d", config.Workers, MaxWorkers)
	}
	e := &Engine{
		port:      port,
		log:       config.Log.WithField("port", port.String()),
		instances: make(map[*Instance]struct{}),
		draining:  make(map[ib.QPN]chan struct{}),
	}
	defer e.teardown.UnwindOnError(&err)
	if e.pd, err = port.Device().AllocPD(); err != nil {
		return nil, err
	}
	e.teardown.Push(e.pd.Close)

	sizes := *cmp.Or(config.sizes, &defaultSizes)
	for range cmp.Or(config.Workers, min(max(runtime.GOMAXPROCS(0)/4, 1), 4)) {
		w, err := datapath.NewWorker(port.Device(), e.pd, sizes, e.fail)
		if err != nil {
			return nil, err
		}
		e.teardown.Push(w.Close)
		e.workers = append(e.workers, &worker{Worker: w})
		sizes.Rings = sizes.Rings[:datagramRing]
	}

	if e.subnet, err = subnet.Open(port, subnet.Config{Log: e.log, JournalDir: config.JournalDir}); err != nil {
		return nil, err
	}
	e.teardown.Push(e.subnet.Close)
	stopWatching := e.subnet.Watch(func(notice subnet.Notice) { e.eachInstance(func(in *Instance) { in.notice(notice) }) })
	events := port.Subscribe(e.handleEvent)
	e.teardown.Push(func() error {
		events.Close()
		stopWatching()
		return nil
	})
	return e, nil
}

// Workers returns how many uplinks an instance needs.
func (e *Engine) Workers() int { return len(e.workers) }

// Close frees the engine. Its instances must be closed.
func (e *Engine) Close() error { return e.teardown.Unwind() }

func (e *Engine) eachInstance(visit func(*Instance)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for in := range e.instances {
		visit(in)
	}
}

func (e *Engine) fail(err error) {
	e.fault.CompareAndSwap(nil, &err)
	e.eachInstance((*Instance).review)
}

func (e *Engine) handleEvent(event hermon.Event) {
	switch event.Kind {
	case hermon.EventQPDrained:
		e.mu.Lock()
		if drained, awaited := e.draining[event.QPN]; awaited {
			close(drained)
			delete(e.draining, event.QPN)
		}
		e.mu.Unlock()
		// Cards say no more than this of some queue pairs that they have failed.
		fallthrough
	case hermon.EventQPFailed:
		e.eachInstance(func(in *Instance) { in.queuePairFailed(event.QPN) })
	default:
		e.subnet.Notify(event)
		e.eachInstance((*Instance).review)
	}
}

// drainLimit ends the wait for an event that came already, or that the driver
// never raises, as Soft-RoCE's does not.
const drainLimit = 100 * time.Millisecond

// quiesce stops a queue pair and takes back the buffers that it drew from a
// shared receive queue. Only then may it be reset or destroyed.
func (e *Engine) quiesce(qp *hermon.QP, w *worker) {
	drained := make(chan struct{})
	e.mu.Lock()
	e.draining[qp.Number()] = drained
	e.mu.Unlock()
	if qp.Modify(hermon.QPAttr{State: hermon.StateError}, 0) == nil && qp.Granted().SRQ != nil {
		select {
		case <-drained:
		case <-time.After(drainLimit):
		}
	}
	e.mu.Lock()
	delete(e.draining, qp.Number())
	e.mu.Unlock()
	w.Call(w.Settle)
}
