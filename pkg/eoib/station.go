package eoib

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gopacket/gopacket/layers"
	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// A role is what tells a host from a gateway.
type role interface {
	// These run with the station locked.
	handle(letter, time.Time)
	// step does whatever is due, and returns what keeps the role from its work.
	step(time.Time) error
	describe() *view
	farewell()

	// These run on the workers, for every frame.
	route(v *view, destination, source ether.MAC) (datapath.Target, dropReason)
	admit(v *view, frame []byte, from origin) dropReason
}

// A station is a role's queue pairs, and the goroutine that runs it.
type station struct {
	role   role
	engine *datapath.Engine
	config Config
	log    logrus.FieldLogger
	guid   ib.GUID

	admin, control *channel
	lanes          []*lane
	queuePairs     map[*datapath.Datagrams]*datapath.Worker // all of the above
	view           atomic.Pointer[view]
	health         atomic.Pointer[error]
	limited        atomic.Bool
	drops          [dropReasons]atomic.Uint64
	tap            datapath.TapPoint

	inbox     chan letter
	wake      chan struct{}
	reviewDue atomic.Bool
	viewDue   atomic.Bool
	joinsDue  atomic.Bool

	ctx      context.Context
	tasks    sync.WaitGroup
	teardown undo.Stack

	// No worker takes this lock, so its holder may wait for them.
	mu        sync.Mutex
	lid       ib.LID
	portFault error
	handles   handles
	groups    map[*group]struct{}
	stepped   chan struct{} // closed and replaced after each step
}

// open makes the queue pairs. dataHeader starts each frame that the station sends.
func (s *station) open(e *datapath.Engine, config Config, r role, dataHeader uint32) (err error) {
	if err := CheckPort(e.Port); err != nil {
		return err
	}
	config.PKey = config.PKey.Full()
	s.role, s.engine, s.config, s.guid = r, e, config, e.Port.Info().GID.GUID()
	s.log = e.Log.WithField("pkey", config.PKey)
	s.inbox, s.wake, s.stepped = make(chan letter, maxInbox), make(chan struct{}, 1), make(chan struct{})
	s.groups, s.handles.byRoute = make(map[*group]struct{}), make(map[hermon.Route]*handle)
	s.queuePairs = make(map[*datapath.Datagrams]*datapath.Worker)
	s.view.Store(&view{})
	s.health.Store(new(errors.New("EoIB is starting")))
	defer s.teardown.UnwindOnError(&err)
	s.teardown.Push(s.closeHandles)

	if s.admin, err = s.openChannel(ib.DefaultPKey); err != nil {
		return err
	}
	if s.control, err = s.openChannel(config.PKey); err != nil {
		return err
	}
	for number := range max(len(config.Uplinks), 1) {
		if err := s.openLane(number, dataHeader); err != nil {
			return err
		}
	}
	var cancel context.CancelFunc
	s.ctx, cancel = context.WithCancel(context.Background())
	s.teardown.Push(func() error {
		s.stop(cancel)
		return nil
	})
	for _, l := range s.lanes {
		if l.worker.Call(func() { err = l.start() }); err != nil {
			return err
		}
	}
	return nil
}

func (s *station) openQueuePair(w *datapath.Worker, pkey ib.PKey, qkey ib.QKey, receives bool) (*datapath.Datagrams, error) {
	attr, err := s.attrFor(pkey, qkey)
	if err != nil {
		return nil, err
	}
	qp, err := w.OpenDatagrams(attr, receives, s.Review)
	if err != nil {
		return nil, fmt.Errorf("open a queue pair with EoIB's Q_Key, which takes CAP_NET_RAW: %w", err)
	}
	s.queuePairs[qp] = w
	s.teardown.Push(func() error {
		w.Call(func() { w.Unlisten(qp.QP.Number()) })
		qp.Finish()
		return qp.Close()
	})
	return qp, nil
}

func (s *station) attrFor(pkey ib.PKey, qkey ib.QKey) (hermon.QPAttr, error) {
	index, _, err := s.engine.Port.PKeyFor(pkey)
	return hermon.QPAttr{Port: s.engine.Port.Number(), PKeyIndex: index, QKey: qkey}, err
}

// run steps the role after every event, and at least once a tick.
func (s *station) run(tick time.Duration) {
	s.engine.Admit(s)
	s.Review()
	s.tasks.Go(func() {
		ticker := time.NewTicker(tick)
		defer ticker.Stop()
		for {
			var letters []letter
			select {
			case <-s.ctx.Done():
				return
			case <-s.wake:
			case <-ticker.C:
			case first := <-s.inbox:
				letters = append(letters, first)
			}
			// What has arrived is read before anyone is given up for silent.
			for range len(s.inbox) {
				letters = append(letters, <-s.inbox)
			}
			s.turn(letters, time.Now())
		}
	})
}

func (s *station) turn(letters []letter, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return
	}
	wasLimited := s.Limited()
	if s.reviewDue.Swap(false) || s.portFault != nil {
		s.portFault = s.mend()
		s.viewDue.Store(true)
	}
	if s.joinsDue.Swap(false) {
		s.hurryJoins()
	}
	for _, l := range letters {
		s.role.handle(l, now)
	}
	err := s.role.step(now)
	if s.portFault != nil {
		err = s.portFault
	}
	if sweep := s.handles.isSweepDue(now); s.viewDue.Swap(false) || sweep {
		s.view.Store(s.role.describe())
		if sweep {
			s.sweepHandles(now)
		}
	}
	changed := fmt.Sprint(err) != fmt.Sprint(s.Health())
	s.health.Store(&err)
	if (changed || wasLimited != s.Limited()) && s.config.OnChange != nil {
		s.config.OnChange()
	}
	close(s.stepped)
	s.stepped = make(chan struct{})
}

// mend brings the queue pairs in line with the port.
func (s *station) mend() error {
	if err := s.engine.Health(); err != nil {
		return err
	}
	_, entry, err := s.engine.Port.PKeyFor(s.config.PKey)
	if err != nil {
		return err
	}
	s.lid = s.engine.Port.Info().LID
	s.limited.Store(!entry.IsFull())
	mend := func(qp *datapath.Datagrams, pkey ib.PKey, qkey ib.QKey) error {
		attr, err := s.attrFor(pkey, qkey)
		if err != nil {
			return err
		}
		return qp.Mend(attr)
	}
	faults := []error{mend(s.admin.Datagrams, ib.DefaultPKey, fip.ControlQKey), mend(s.control.Datagrams, s.config.PKey, fip.ControlQKey)}
	for _, l := range s.lanes {
		faults = append(faults, mend(l.datagrams, s.config.PKey, fip.DataQKey))
	}
	return errors.Join(faults...)
}

// change runs f with the station locked, and has a step follow.
func (s *station) change(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() == nil {
		f()
		datapath.Nudge(s.wake)
	}
}

// await calls pending, with the station locked, after each step until it returns nil.
// If ctx ends first, the last error is returned.
func (s *station) await(ctx context.Context, pending func() error) error {
	for {
		s.mu.Lock()
		err, stepped := pending(), s.stepped
		s.mu.Unlock()
		if err == nil {
			return nil
		}
		select {
		case <-stepped:
		case <-ctx.Done():
			return err
		case <-s.ctx.Done():
			return err
		}
	}
}

func (s *station) stop(cancel context.CancelFunc) {
	s.engine.Dismiss(s)
	s.mu.Lock()
	s.role.farewell()
	cancel()
	s.mu.Unlock()
	for _, l := range s.lanes {
		l.worker.Call(l.stop)
	}
	s.tasks.Wait()
}

// data is the queue pair by which others know the station.
func (s *station) data() *datapath.Datagrams { return s.lanes[0].datagrams }

// Close says goodbye and frees everything. The uplinks stay open.
func (s *station) Close() error { return s.teardown.Unwind() }

// Health returns why the vHub is not in working order, or nil. Frames may flow all the same.
func (s *station) Health() error { return *s.health.Load() }

// Limited reports whether the port is only a limited member of the partition.
func (s *station) Limited() bool { return s.limited.Load() }

// Capture writes the frames that cross the fabric to out, as [datapath.TapPoint.Capture] does.
func (s *station) Capture(ctx context.Context, out io.Writer, snapLen int) (missed uint64, err error) {
	return s.tap.Capture(ctx, s.ctx.Done(), out, layers.LinkTypeEthernet, max(snapLen, datapath.EthernetLen))
}

// Review implements [datapath.Tenant].
func (s *station) Review() {
	s.reviewDue.Store(true)
	datapath.Nudge(s.wake)
}

// QueuePairFailed implements [datapath.Tenant].
func (s *station) QueuePairFailed(ib.QPN) { s.Review() }

// Notice implements [datapath.Tenant]. A new group may be one that is waited for.
func (s *station) Notice(notice subnet.Notice) {
	if notice.Kind == subnet.PathsStale || notice.MGID == fip.SolicitMGID || notice.MGID == fip.AdvertiseMGID {
		s.joinsDue.Store(true)
		datapath.Nudge(s.wake)
	}
}
