package subnet

import (
	"context"
	"errors"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A kernelCount is a membership that the kernel holds for us.
type kernelCount struct {
	hermon.KernelMembership
	index int // of the interface
	state ib.JoinState
	done  chan struct{}
}

func (k *kernelCount) isLost() bool {
	select {
	case <-k.Lost():
		return true
	default:
		return false
	}
}

// count has the kernel hold the claim if it can, and lets go of a count that is
// void or on an interface that no longer works. It returns the state counted.
func (s *Subnet) count(c claim, iface hermon.KernelInterface, state ib.JoinState) ib.JoinState {
	g, t := c.group, &c.group.seats[c.role]
	if state == ib.JoinSendOnly {
		state = ib.JoinFull // rdma_cm has no such state
	}
	if old := t.count; old != nil {
		if iface.Up && iface.Index == old.index && state == old.state && !old.isLost() {
			return state
		}
		if s.uncount(t) {
			g.disturbed = true
		}
	}
	patience := s.timing.patience
	if c.established && !c.held {
		patience = 2 * firstRepeat // traffic waits, and the kernel takes 3 s to repeat a lost join
	}
	membership, joined := s.joinKernel(g, iface, state, patience)
	if !joined {
		return 0
	}
	count := &kernelCount{KernelMembership: membership, index: iface.Index, state: state, done: make(chan struct{})}
	t.count = count
	s.workers.Go(func() {
		select {
		case <-count.done:
		case <-count.Lost():
			s.countLost(g, t, count)
		}
	})
	return state
}

func (s *Subnet) countLost(g *group, t *seat, count *kernelCount) {
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-count.done: // the worker saw it first
	default:
		t.doubted = true
		t.setHeld(false)
		s.wake(g)
		signal(s.wakeHost)
	}
}

// uncount reports whether the kernel may now send a Delete.
func (s *Subnet) uncount(t *seat) bool {
	count := t.count
	if count == nil {
		return false
	}
	t.count = nil
	s.mu.Lock()
	close(count.done)
	s.mu.Unlock()
	lost := count.isLost()
	s.leaveKernel(count)
	return !lost
}

// joinKernel may fail quietly, as a join by MAD follows and gives a better reason.
func (s *Subnet) joinKernel(g *group, iface hermon.KernelInterface, state ib.JoinState, patience time.Duration) (hermon.KernelMembership, bool) {
	if !iface.Up {
		return nil, false
	}
	ctx, cancel := context.WithTimeout(s.ctx, patience)
	defer cancel()
	membership, err := s.host.kernel.Join(ctx, iface, g.mgid, state == ib.JoinSendOnlyFull)
	switch {
	case errors.Is(err, hermon.ErrNoRDMACM):
		s.host.noRDMACM.Do(func() {
			s.log.WithError(err).Warnf("Groups shared with %s are joined over and over and never left, and multicast may have gaps", iface.Name)
		})
	case err != nil:
		s.log.WithError(err).WithField("mgid", g.mgid).Debug("The kernel cannot join a group")
	default:
		s.forget(g, state) // now the kernel's to delete
	}
	return membership, err == nil
}

func (s *Subnet) leaveKernel(membership hermon.KernelMembership) {
	if err := membership.Leave(); err != nil {
		s.log.WithError(err).Warn("The kernel cannot leave a group")
	}
}

// leaveThroughKernel gets rid of states that were set by MAD in a partition that
// is now shared. Once the kernel has counted one, it deletes it unless the host
// needs it. The result says whether it may do so.
func (s *Subnet) leaveThroughKernel(g *group, states ib.JoinState) (left bool) {
	iface, _, _ := s.host.lookup(g.pkey, time.Time{})
	for _, state := range leavingOrder {
		if state&states&g.byMAD&keepsAlive == 0 {
			continue
		}
		if membership, joined := s.joinKernel(g, iface, state, s.timing.patience); joined {
			s.leaveKernel(membership)
			left = true
		}
	}
	return left
}
