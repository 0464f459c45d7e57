package subnet

import (
	"context"
	"errors"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

// doubt starts a new epoch, in which everything is asked for again. lost says that
// the memberships are known to be gone.
func (s *Subnet) doubt(lost bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || s.abandoned.Load() {
		return
	}
	s.epoch.Add(1)
	if s.sa != nil {
		s.sa.restart()
	}
	for _, g := range s.groups {
		if isBroadcast(g.mgid) && g.renewing == nil {
			g.renewing = make(chan struct{})
		}
		g.doubt()
		for role := range roleCount {
			g.seats[role].setHeld(g.seats[role].held && !lost)
		}
		s.wake(g)
	}
	s.publish(Notice{Kind: PathsStale})
	signal(s.wakeGuard)
	signal(s.wakeHost)
}

// guard notices an SM that has restarted or failed over without an event.
func (s *Subnet) guard(ctx context.Context) {
	for silent := false; ; {
		lost, err := s.inspect(ctx)
		if ctx.Err() != nil {
			return
		}
		wasSilent := silent
		silent = errors.Is(err, ErrNoAnswer)
		switch {
		case silent && !wasSilent:
			s.log.WithError(err).Warn("The subnet manager is away: known paths and groups stay in use")
		case wasSilent && err == nil:
			s.log.Info("The subnet manager is back")
			s.hurry()
		}

		if lost {
			s.log.Info("The subnet manager has forgotten this port: joining all groups again")
			s.doubt(true)
		}

		period := s.timing.guard
		if silent {
			period /= 10 // the request has done the waiting
		}
		if !sleep(ctx, jitter(period), s.wakeGuard) {
			return
		}
	}
}

// inspect is one round of the guard.
func (s *Subnet) inspect(ctx context.Context) (lost bool, err error) {
	if s.port.Info().State != hermon.PortActive {
		if _, err := s.port.Refresh(); err != nil {
			return false, err
		}
		if err := checkActive(s.port); err != nil {
			return false, err
		}
		s.hurry()
	}
	if s.inUse() {
		lost, err = s.checkCanary(ctx)
	} else {
		s.removeCanary(ctx)
	}
	if lost || err != nil {
		return lost, err
	}
	return false, s.subscribe(ctx)
}

// hurry cuts short the back-off of the groups that wait for the SA.
func (s *Subnet) hurry() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, g := range s.groups {
		if g.wake != nil {
			s.wake(g)
		}
	}
}

func (s *Subnet) inUse() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.closed && (s.members > 0 || len(s.watchers) > 0)
}
