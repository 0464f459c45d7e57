// Package subnet gives a port its paths and its multicast memberships, and keeps
// both true while links, subnet managers and the host's own interfaces come and go.
//
// Callers say which memberships they want. A worker per unsettled group makes the
// subnet administrator (SA) agree: by MAD, through rdma_cm where the kernel
// shares the partition, or not at all on RoCE. Whatever casts doubt on a
// membership only marks it and wakes that worker, so joining, healing and
// changing over are the same code.
package subnet

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/time/rate"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// The refusals that callers may act on.
var (
	ErrNoGroup    = errors.New("the multicast group does not exist")
	ErrNoPath     = errors.New("the subnet has no path")
	ErrGroupLimit = errors.New("the subnet is out of multicast LIDs")
	ErrUnsafe     = errors.New("not safe beside the host's own IPoIB")
	ErrNoAnswer   = errors.New("no subnet manager answers")
	ErrPortDown   = errors.New("the port is not active")
	ErrOverloaded = errors.New("too many requests wait for the subnet manager")
)

// A Port is what this package needs of a [hermon.Port].
type Port interface {
	String() string
	Info() hermon.PortInfo
	Refresh() (hermon.PortInfo, error)
	OpenSA() (hermon.SAChannel, error)
	OpenKernelGroups() (hermon.KernelGroups, error)
}

// Config describes a [Subnet].
type Config struct {
	Log logrus.FieldLogger
	// JournalDir is where memberships are noted for the next process to clean up.
	// It should not outlive the machine. Empty means no journal.
	JournalDir string
}

// timing holds the periods that tests shorten.
type timing struct {
	patience time.Duration // for one request, over all its attempts
	guard    time.Duration // between looks at the canary, and at the host's interfaces
	grace    time.Duration // for claiming a predecessor's memberships
	noPath   time.Duration // for which a missing path is remembered
}

var defaultTiming = timing{patience: 4 * time.Second, guard: 2500 * time.Millisecond, grace: 5 * time.Second, noPath: time.Second}

// closePatience is how long Close waits for an SA that has stopped answering.
const closePatience = time.Second

// A Subnet is one port's view of the fabric. Any goroutine may call its methods.
type Subnet struct {
	port   Port
	log    logrus.FieldLogger
	timing timing
	ctx    context.Context
	cancel context.CancelFunc
	undo   undo.Stack

	// These are nil on RoCE.
	sa      *client
	host    *host
	journal *journal

	paths  *pathCache
	canary canary
	traps  subscription
	calls  callQueue

	complaints rate.Sometimes

	// epoch counts the times that everything the SA said came into doubt.
	epoch        atomic.Uint64
	capabilities atomic.Pointer[capabilities]
	abandoned    atomic.Bool
	shared       atomic.Bool

	turns      chan struct{} // bounds the workers of ordinary groups
	workers    sync.WaitGroup
	guards     sync.WaitGroup
	stopGuards context.CancelFunc
	wakeGuard  chan struct{}
	wakeHost   chan struct{}
	wakeHeir   chan struct{}

	mu             sync.Mutex
	closed         bool
	members        int
	groups         map[ib.GID]*group
	watchers       map[*watcher]struct{}
	trafficClasses map[ib.PKey]uint8 // of each partition's broadcast group
}

// Open starts serving a port, which may be down.
func Open(port Port, config Config) (*Subnet, error) { return open(port, config, defaultTiming) }

func open(port Port, config Config, timing timing) (_ *Subnet, err error) {
	if config.Log == nil {
		config.Log = logrus.StandardLogger()
	}
	s := &Subnet{
		port:           port,
		log:            config.Log.WithField("port", port.String()),
		timing:         timing,
		complaints:     rate.Sometimes{Interval: 10 * time.Second},
		paths:          newPathCache(),
		turns:          make(chan struct{}, maxInFlight/2),
		wakeGuard:      make(chan struct{}, 1),
		wakeHeir:       make(chan struct{}, 1),
		wakeHost:       make(chan struct{}, 1),
		groups:         make(map[ib.GID]*group),
		watchers:       make(map[*watcher]struct{}),
		trafficClasses: make(map[ib.PKey]uint8),
	}
	s.epoch.Store(1)
	s.ctx, s.cancel = context.WithCancel(context.Background())
	guardCtx, stopGuards := context.WithCancel(s.ctx)
	s.stopGuards = stopGuards
	s.undo.Push(func() error { s.cancel(); s.calls.close(); return nil })
	defer s.undo.UnwindOnError(&err)
	if port.Info().RoCE {
		return s, nil
	}

	if s.journal, err = openJournal(config.JournalDir, port.Info().GID.GUID(), s.log); err != nil {
		return nil, err
	}
	kernel, err := port.OpenKernelGroups()
	if err != nil {
		return nil, fmt.Errorf("look for the host's IPoIB interfaces on %s: %w", port, err)
	}
	s.undo.Push(kernel.Close)
	s.host = &host{kernel: kernel, log: s.log, changed: s.hostChanged}
	if s.sa, err = openClient(s.ctx, port, s.log, s.reported); err != nil {
		return nil, err
	}
	s.undo.Push(s.sa.close)
	s.undo.Push(s.traps.close)

	s.guards.Go(func() { s.guard(guardCtx) })
	s.guards.Go(func() { s.watchHost(guardCtx) })
	s.guards.Go(func() { s.inherit(guardCtx) })
	return s, nil
}

// Notify takes an event of the port. It never blocks.
func (s *Subnet) Notify(event hermon.Event) {
	switch event.Kind {
	case hermon.EventPortActive, hermon.EventPortDown, hermon.EventLIDChanged, hermon.EventGIDChanged, hermon.EventReregister:
		s.doubt(true)
	case hermon.EventPKeyChanged, hermon.EventSMChanged:
		s.doubt(false)
	case hermon.EventDeviceFatal, hermon.EventQueueFailed:
		// Close must not wait for answers: the card is reopened only after it, and the
		// journal passes the memberships on.
		s.Abandon()
		s.cancel()
	}
}

// Share says whether another process has the same memberships, as in a handover.
// While it does, no Delete is sent, even by Close. Afterwards, whatever either has
// joined and this one does not want is left.
func (s *Subnet) Share(shared bool) {
	if s.shared.Swap(shared) && !shared {
		signal(s.wakeHeir)
	}
}

// Abandon hands the memberships to a successor process: from now on no Delete is
// sent and nothing is healed.
func (s *Subnet) Abandon() {
	s.abandoned.Store(true)
	s.stopGuards()
}

// Close leaves what is still joined, by this process or by a dead predecessor. If
// the SA is silent it soon gives up, and the journal passes the rest to the next
// process. No callback may call it.
func (s *Subnet) Close() error {
	if s.journal != nil && !s.abandoned.Load() && !s.shared.Load() {
		s.adoptJournal()
	}
	s.mu.Lock()
	if s.closed {
		s.mu.Unlock()
		return nil
	}
	for _, g := range s.groups {
		for m := range g.members() {
			m.leave()
		}
		s.wake(g)
	}
	s.closed = true
	s.mu.Unlock()
	s.stopGuards()

	if s.sa != nil {
		s.guards.Go(s.cancelOnSilence)
	}
	s.workers.Wait()
	if s.sa != nil {
		s.unsubscribe()
		s.removeCanary(s.ctx)
	}
	s.cancel()
	s.guards.Wait()
	return s.undo.Unwind()
}

// cancelOnSilence lets Close take as long as it makes progress, and no longer.
func (s *Subnet) cancelOnSilence() {
	for {
		answers := s.sa.answers.Load()
		if !sleep(s.ctx, closePatience, nil) {
			return
		}
		if s.sa.answers.Load() == answers {
			s.log.Warn("No subnet manager answers: the next agent will leave this one's multicast groups")
			s.cancel()
		}
	}
}

var errClosed = fmt.Errorf("the subnet client is %w", hermon.ErrClosed)

func checkActive(port Port) error {
	if state := port.Info().State; state != hermon.PortActive {
		return fmt.Errorf("%w: %s is %s: check its cable, and that a subnet manager runs", ErrPortDown, port, state)
	}
	return nil
}
