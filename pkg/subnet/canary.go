package subnet

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// CanaryMGID names the group, ff12:1bc1:ffff::1, that a port is in while its
// Subnet has memberships or watchers. It carries no traffic. All agents share it,
// so it costs the subnet one MLID.
var CanaryMGID = ib.GID{0xff, 0x12, 0x1b, 0xc1, 0xff, 0xff, 15: 1}

// Its parameters are the least there are, so that any port can join.
var canaryGroup = Group{
	MGID: CanaryMGID, PKey: ib.DefaultPKey, QKey: ib.IPoIBQKey, MTU: ib.MTU256,
	Address: hermon.Address{Rate: slowestRate},
}

var canaryEntry = entry{CanaryMGID, ib.DefaultPKey, ib.JoinFull}

// The canary is a membership taken before all others of its epoch: as long as the
// SA knows it, it knows them. An IPoIB group would not do, since the kernel may
// rejoin that by itself. The kernel never joins this one, so deleting it is safe.
type canary struct {
	plantings     atomic.Uint64
	refusedChecks int // owned by the guard

	mu       sync.Mutex // held across requests
	epoch    uint64     // in which it was planted or refused; zero if neither
	smLID    ib.LID
	refused  bool
	mayBeSet bool
	failure  error
	failedAt time.Time
}

// plantCanary comes before every join. It fails only if the SA cannot be asked:
// if the SA refuses, the guard makes do without.
func (s *Subnet) plantCanary() error {
	asked, c := time.Now(), &s.canary
	c.mu.Lock()
	defer c.mu.Unlock()
	epoch := s.epoch.Load()
	if c.epoch == epoch {
		return nil
	}
	if c.failedAt.After(asked) { // those who queued share one timeout
		return c.failure
	}
	c.mayBeSet = true
	s.journal.add(canaryEntry)
	_, err := s.set(s.ctx, createMask, canaryGroup, ib.JoinFull)
	if err == nil {
		err = s.findCanary(s.ctx) // an SA that never shows it would seem to restart at every check
	}
	if err != nil && !isRefusal(err) {
		c.failure, c.failedAt = err, time.Now()
		return err
	}
	if err != nil && !c.refused {
		s.log.WithError(err).Warnf("Cannot join and look up group %s: an unannounced restart of the subnet manager will be slow to heal", CanaryMGID)
	}
	c.epoch, c.smLID, c.refused = epoch, s.port.Info().SMLID, err != nil
	c.plantings.Add(1)
	return nil
}

// checkCanary reports whether the SA has lost the port's memberships.
func (s *Subnet) checkCanary(ctx context.Context) (lost bool, err error) {
	c, plantings := &s.canary, s.canary.plantings.Load()
	if err := s.plantCanary(); err != nil || plantings != c.plantings.Load() {
		return false, err
	}
	c.mu.Lock()
	epoch, smLID, refused := c.epoch, c.smLID, c.refused
	c.mu.Unlock()
	if refused {
		// With nothing to look at, everything is asked for again now and then.
		if c.refusedChecks++; c.refusedChecks%repeatExposed == 0 {
			s.doubt(false)
		}
		return false, nil
	}
	err = s.findCanary(ctx)
	switch {
	case epoch != s.epoch.Load():
		return false, nil
	case errors.Is(err, ib.StatusNoRecords):
		return true, nil
	}
	return err == nil && smLID != s.port.Info().SMLID, err
}

func (s *Subnet) findCanary(ctx context.Context) error {
	found, err := s.table(ctx, ib.MCMemberMGID|ib.MCMemberPortGID, canaryGroup)
	if err == nil && len(found) == 0 {
		return ib.StatusNoRecords
	}
	return err
}

func (s *Subnet) removeCanary(ctx context.Context) {
	c := &s.canary
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.mayBeSet || s.inUse() {
		return
	}
	c.epoch = 0
	if s.unset(ctx, CanaryMGID, ib.JoinFull, s.checkNotAbandoned) == nil {
		c.mayBeSet = false
		s.journal.remove(canaryEntry)
	}
}
