package subnet

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A NoticeKind is something that happened to the subnet.
type NoticeKind string

// The notices that exist. Those about groups come only where the port's Reports
// can be had, may come twice, and may be lost.
const (
	// PathsStale says that every path should be asked for again.
	PathsStale   NoticeKind = "paths stale"
	GroupCreated NoticeKind = "group created"
	GroupDeleted NoticeKind = "group deleted"
)

// A Notice names its group, if it is about one.
type Notice struct {
	Kind NoticeKind
	MGID ib.GID
}

var trapKinds = map[ib.Trap]NoticeKind{ib.TrapGroupCreated: GroupCreated, ib.TrapGroupDeleted: GroupDeleted}

type watcher struct {
	handle  func(Notice)
	stopped atomic.Bool
}

// Watch calls handle with every notice, in order. It must not block, and a last
// call may overlap with stop.
func (s *Subnet) Watch(handle func(Notice)) (stop func()) {
	w := &watcher{handle: handle}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watchers[w] = struct{}{}; len(s.watchers) == 1 {
		signal(s.wakeGuard)
	}
	return func() {
		w.stopped.Store(true)
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.watchers, w)
	}
}

// publish needs the subnet's mutex.
func (s *Subnet) publish(notice Notice) {
	for w := range s.watchers {
		s.calls.add(func() {
			if !w.stopped.Load() {
				w.handle(notice)
			}
		})
	}
}

func (s *Subnet) reported(notice ib.Notice) {
	kind, known := trapKinds[notice.Trap]
	if !known || !notice.Generic || !notice.GID.IsMulticast() || notice.GID == CanaryMGID {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.publish(Notice{Kind: kind, MGID: notice.GID})
	g := s.groups[notice.GID]
	if g == nil || !g.wanted() || s.abandoned.Load() {
		return
	}
	// The Report may be older than our join, so the SA is asked, not believed.
	if kind == GroupDeleted {
		g.doubt()
	}
	s.wake(g)
}

// A subscription is the port's standing request for Reports about groups.
type subscription struct {
	mu    sync.Mutex // held across requests
	asked bool
	// The SA may have lost it if either of these has moved on.
	epoch, plantings uint64

	claims int     // on the port's Reports, since the first was refused
	late   *client // has the one that was granted
}

// maxClaims outlasts a predecessor. A host that has another taker for Reports would
// otherwise see the kernel log a refusal every few seconds.
const maxClaims = 12

// hasReports claims the port's Reports if their holder has let go. It needs the
// subscription's mutex.
func (s *Subnet) hasReports() bool {
	t := &s.traps
	if s.sa.channel.ReceivesReports() || t.late != nil {
		return true
	}
	if s.shared.Load() || t.claims == maxClaims {
		return false
	}
	t.claims++
	late, err := openClient(s.ctx, s.port, s.log, s.reported)
	if err == nil && late.channel.ReceivesReports() {
		t.late = late
	} else if err == nil {
		_ = late.close() // nothing was sent on it
	}
	return t.late != nil
}

func (t *subscription) close() error {
	if t.late == nil {
		return nil
	}
	return t.late.close()
}

func (s *Subnet) subscribe(ctx context.Context) error {
	t := &s.traps
	t.mu.Lock()
	defer t.mu.Unlock()
	epoch, plantings := s.epoch.Load(), s.canary.plantings.Load()
	if !s.hasReports() || t.epoch == epoch && t.plantings == plantings {
		return nil
	}
	t.asked = true
	if err := s.inform(ctx, true); err != nil {
		return err
	}
	t.epoch, t.plantings = epoch, plantings
	return nil
}

func (s *Subnet) unsubscribe() {
	s.traps.mu.Lock()
	defer s.traps.mu.Unlock()
	if s.traps.asked {
		_ = s.inform(s.ctx, false) // at worst the SA sends Reports that nobody reads
	}
}

func (s *Subnet) inform(ctx context.Context, subscribe bool) error {
	const responseTime = 18 // about a second
	for trap := range trapKinds {
		// OpenSM ends only the subscription that matches in every field, the QPN too.
		record := ib.InformInfo{
			FirstLID: ib.AnyLID, Generic: true, Subscribe: subscribe, Trap: trap, QPN: ib.ManagementQPN,
			Type: ib.NoticeSubnetManagement, Producer: ib.ProducerClassManager, ResponseTime: responseTime,
		}
		err := s.sa.do(ctx, request{
			method: ib.MethodSet, attribute: ib.AttributeInformInfo, record: record.Marshal(),
			patience: s.timing.patience, allowed: s.checkNotAbandoned,
		})
		if err != nil && !isRefusal(err) { // traps are optional
			return err
		}
	}
	return nil
}
