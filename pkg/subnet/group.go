package subnet

import (
	"errors"
	"iter"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	firstBackoff = 100 * time.Millisecond
	lastBackoff  = 16 * time.Second
)

// A group is what the port wants of one multicast group, and what it has.
type group struct {
	mgid ib.GID
	pkey ib.PKey

	// Guarded by the subnet's mutex.
	broadcast Group // gives the parameters to create it with
	known     Group
	seats     [roleCount]seat
	inherited ib.JoinState  // found in the journal, and not yet seen by the worker
	repeatAt  time.Time     // when to join again, though nothing seems amiss
	woken     time.Time     // when the worker was last given something to do
	wake      chan struct{} // nil without a worker
	renewing  chan struct{} // of a broadcast group: open until it was asked for in this epoch

	// Owned by the worker.
	byMAD ib.JoinState // what our MADs may have set: the same as in the journal
	// disturbed says that the kernel has a Delete under way, which may overtake
	// our Set or take our other roles along.
	disturbed bool
}

// A seat is one role in a group, shared by all its members.
type seat struct {
	// Guarded by the subnet's mutex.
	members     map[*Membership]struct{}
	via         Via
	held        bool
	established bool // it has been held for these members
	doubted     bool // it must be asked for anew, even if it is held or being asked for

	count *kernelCount // owned by the worker
}

func (t *seat) wanted() bool { return len(t.members) > 0 }

// Everything from here to work needs the subnet's mutex.

func (t *seat) announce() {
	for m := range t.members {
		m.announce()
	}
}

func (t *seat) setHeld(held bool) {
	if t.held != held {
		t.held = held
		t.announce()
	}
}

func (g *group) members() iter.Seq[*Membership] {
	return func(yield func(*Membership) bool) {
		for role := range roleCount {
			for m := range g.seats[role].members {
				if !yield(m) {
					return
				}
			}
		}
	}
}

func (g *group) wanted() bool {
	return g.seats[RoleFull].wanted() || g.seats[RoleSendOnly].wanted() || g.seats[RoleListener].wanted()
}

func (g *group) doubt() {
	for role := range roleCount {
		g.seats[role].doubted = true
	}
}

func (g *group) repeatIn(d time.Duration) {
	if at := time.Now().Add(d); g.repeatAt.IsZero() || at.Before(g.repeatAt) {
		g.repeatAt = at
	}
}

func (s *Subnet) groupNamed(mgid ib.GID, pkey ib.PKey) *group {
	if s.groups[mgid] == nil {
		s.groups[mgid] = &group{mgid: mgid, pkey: pkey}
	}
	return s.groups[mgid]
}

// wake has the group's worker make another pass, and starts one if need be.
func (s *Subnet) wake(g *group) {
	if s.closed {
		return
	}
	g.woken = time.Now()
	if g.wake != nil {
		signal(g.wake)
		return
	}
	wake := make(chan struct{}, 1)
	g.wake = wake
	s.workers.Go(func() { s.work(g, wake) })
}

// work runs until the group is settled. One worker per group keeps its joins and
// leaves in order.
func (s *Subnet) work(g *group, wake chan struct{}) {
	for backoff := firstBackoff; ; {
		err := s.pass(g)
		if g.disturbed {
			sleep(s.ctx, firstRepeat, wake)
			s.afterDisturbance(g)
			continue
		}
		if s.retire(g, err) {
			return
		}
		if err != nil {
			s.log.WithError(err).WithField("mgid", g.mgid).Debug("A multicast group is unsettled")
		}
		timer := time.NewTimer(jitter(backoff))
		select {
		case <-wake:
			backoff = firstBackoff
		case <-timer.C:
			backoff = min(2*backoff, lastBackoff)
		}
		timer.Stop()
	}
}

func (s *Subnet) afterDisturbance(g *group) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g.disturbed = false
	g.doubt()
	g.repeatIn(s.timing.guard) // in case the kernel had to repeat its Delete
}

func (s *Subnet) retire(g *group, err error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(g.wake) > 0 || err != nil && !s.closed && !s.abandoned.Load() {
		return false
	}
	g.wake = nil
	if !g.wanted() && g.byMAD == 0 {
		delete(s.groups, g.mgid)
	}
	return true
}

// pass tries once to make the port's membership what its users want.
func (s *Subnet) pass(g *group) error {
	if isBroadcast(g.mgid) {
		defer s.renewed(g, s.epoch.Load())
	} else {
		s.awaitBroadcast(g)
		// Broadcast groups and paths take no turn, so they never queue behind these.
		s.turns <- struct{}{}
		defer func() { <-s.turns }()
	}
	err := s.release(g)
	for role := range roleCount {
		err = errors.Join(err, s.fill(g, role))
	}
	return err
}

// awaitBroadcast keeps a group from being created with the parameters of a
// broadcast group that a restarted SM has changed.
func (s *Subnet) awaitBroadcast(g *group) {
	var renewing chan struct{}
	s.mu.Lock()
	if broadcast := s.groups[g.broadcast.MGID]; broadcast != nil {
		renewing = broadcast.renewing
	}
	s.mu.Unlock()
	if renewing != nil {
		<-renewing
	}
}

func (s *Subnet) renewed(g *group, epoch uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if g.renewing != nil && epoch == s.epoch.Load() {
		close(g.renewing)
		g.renewing = nil
	}
}

// fill takes one role if it is wanted and not certain, and tells its members.
func (s *Subnet) fill(g *group, role Role) error {
	t := &g.seats[role]
	s.mu.Lock()
	if !t.wanted() || t.held && !t.doubted {
		s.mu.Unlock()
		return nil
	}
	t.doubted = false
	broadcast := g.broadcast
	if current := s.groups[broadcast.MGID]; current != nil && current.known != (Group{}) {
		broadcast = current.known
	}
	c := claim{group: g, role: role, want: broadcast.sibling(g.mgid), established: t.established, held: t.held, since: g.woken}
	s.mu.Unlock()

	got, err := s.acquire(c)

	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case t.doubted: // the answer may be from before, and another pass is due
		return nil
	case err != nil:
		s.refused(g, role, err)
	default:
		s.granted(g, t, got)
	}
	return err
}

func (s *Subnet) granted(g *group, t *seat, got grant) {
	if g.known != got.group {
		g.known = got.group
		for m := range g.members() {
			m.announce()
		}
	}
	if isBroadcast(g.mgid) {
		s.trafficClasses[g.pkey] = got.group.Address.TrafficClass
	}
	if got.repeat > 0 {
		g.repeatIn(got.repeat)
	}
	t.via, t.established = got.via, true
	t.setHeld(true)
	for m := range t.members {
		if !m.admitted {
			m.admit()
		}
	}
}

func (s *Subnet) refused(g *group, role Role, err error) {
	t := &g.seats[role]
	t.doubted = true
	// Silence is no reason to think that a membership has gone.
	if !errors.Is(err, ErrNoAnswer) && !errors.Is(err, ErrOverloaded) {
		t.setHeld(false)
		if t.established && !errors.Is(err, ErrPortDown) && !errors.Is(err, ErrNoGroup) && !s.closed {
			s.complaints.Do(func() {
				s.log.WithError(err).WithField("mgid", g.mgid).Warnf("Cannot regain a %s membership", role)
			})
		}
	}
	for m := range t.members {
		if !m.admitted {
			offer(m.outcome, err)
			m.leave()
		}
	}
}
