package datapath

import (
	"cmp"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// MaxWorkers is the most workers that a port may have.
const MaxWorkers = 64

// Config describes an engine.
type Config struct {
	// Workers defaults to one for every four processors, from one to four.
	Workers int
	// Sizes defaults to DefaultSizes.
	Sizes *Sizes
	// JournalDir is where memberships are noted for a successor to clean up.
	JournalDir string
	Log        logrus.FieldLogger
}

// A Tenant is a link protocol's instance on an engine. Its methods must not block.
type Tenant interface {
	// Review says that the port or the card may have changed.
	Review()
	Notice(subnet.Notice)
	// QueuePairFailed may name another tenant's queue pair.
	QueuePairFailed(ib.QPN)
}

// An Engine is what the partitions of one port share: the workers with their
// buffers, and the client of the subnet administrator.
type Engine struct {
	Port    *hermon.Port
	PD      *hermon.PD
	Subnet  *subnet.Subnet
	Workers []*Worker
	Log     logrus.FieldLogger

	fault    atomic.Pointer[error]
	teardown undo.Stack

	mu       sync.Mutex
	tenants  map[Tenant]struct{}
	draining map[ib.QPN]chan struct{}
}

// NewEngine starts the workers of a port, which need not be up.
func NewEngine(port *hermon.Port, config Config) (_ *Engine, err error) {
	if config.Workers < 0 || config.Workers > MaxWorkers {
		return nil, fmt.Errorf("%d workers is out of range: use 1 to %d", config.Workers, MaxWorkers)
	}
	e := &Engine{
		Port:     port,
		Log:      config.Log.WithField("port", port.String()),
		tenants:  make(map[Tenant]struct{}),
		draining: make(map[ib.QPN]chan struct{}),
	}
	defer e.teardown.UnwindOnError(&err)
	if e.PD, err = port.Device().AllocPD(); err != nil {
		return nil, err
	}
	e.teardown.Push(e.PD.Close)

	sizes := *cmp.Or(config.Sizes, &DefaultSizes)
	for range cmp.Or(config.Workers, min(max(runtime.GOMAXPROCS(0)/4, 1), 4)) {
		w, err := newWorker(e, sizes)
		if err != nil {
			return nil, err
		}
		e.teardown.Push(w.teardown.Unwind)
		e.Workers = append(e.Workers, w)
		sizes.Rings = sizes.Rings[:DatagramRing]
	}

	if e.Subnet, err = subnet.Open(port, subnet.Config{Log: e.Log, JournalDir: config.JournalDir}); err != nil {
		return nil, err
	}
	e.teardown.Push(e.Subnet.Close)
	stopWatching := e.Subnet.Watch(func(notice subnet.Notice) { e.eachTenant(func(t Tenant) { t.Notice(notice) }) })
	events := port.Subscribe(e.handleEvent)
	e.teardown.Push(func() error {
		events.Close()
		stopWatching()
		return nil
	})
	return e, nil
}

// Close frees the engine. Its tenants must have closed their queue pairs.
func (e *Engine) Close() error { return e.teardown.Unwind() }

// Admit starts to tell a tenant of events.
func (e *Engine) Admit(t Tenant) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.tenants[t] = struct{}{}
}

// Dismiss undoes Admit.
func (e *Engine) Dismiss(t Tenant) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.tenants, t)
}

// Health returns why no packet can pass the port, or nil.
func (e *Engine) Health() error {
	if fault := e.fault.Load(); fault != nil {
		return *fault
	}
	if device := e.Port.Device(); device.Failed() {
		return fmt.Errorf("card %s has failed or was removed", device.Name())
	}
	if state := e.Port.Info().State; state != hermon.PortActive {
		return fmt.Errorf("port %s is %s: check the cable and that a subnet manager runs", e.Port, state)
	}
	return nil
}

func (e *Engine) eachTenant(visit func(Tenant)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for t := range e.tenants {
		visit(t)
	}
}

func (e *Engine) fail(err error) {
	e.fault.CompareAndSwap(nil, &err)
	e.eachTenant(Tenant.Review)
}

func (e *Engine) handleEvent(event hermon.Event) {
	switch event.Kind {
	case hermon.EventQPDrained:
		e.mu.Lock()
		drained, awaited := e.draining[event.QPN]
		delete(e.draining, event.QPN)
		e.mu.Unlock()
		if awaited {
			close(drained)
			return
		}
		fallthrough // the card has put it in ERR, and may say no more
	case hermon.EventQPFailed:
		e.eachTenant(func(t Tenant) { t.QueuePairFailed(event.QPN) })
	default:
		e.Subnet.Notify(event)
		e.eachTenant(Tenant.Review)
	}
}

// drainLimit ends the wait for an event that came already, or that the driver
// never raises, as Soft-RoCE's does not.
const drainLimit = 100 * time.Millisecond

// Quiesce stops one of the worker's queue pairs and takes back the buffers that it
// drew from a shared receive queue. Only then may it be reset or destroyed. It
// blocks, so the worker itself must not call it.
func (w *Worker) Quiesce(qp *hermon.QP) {
	e, drained := w.engine, make(chan struct{})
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
