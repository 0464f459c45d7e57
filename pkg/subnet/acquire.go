package subnet

import (
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// keepsAlive is the states that create a group and keep it, and its MLID, in being.
const keepsAlive = ib.JoinFull | ib.JoinSendOnlyFull

// How often a join is repeated, in guard periods, where it can be lost unseen.
const (
	// Beside a working kernel interface, whose joins and leaves delete our states.
	repeatContested = 1
	// Beside one that is down but may have been up between two looks, and in a
	// group that can be deleted under us.
	repeatExposed = 12
	// Anywhere else it takes a third party's Delete.
	repeatSafe = 240
)

// A claim is a request for one role.
type claim struct {
	group       *group
	role        Role
	want        Group
	established bool
	held        bool
	since       time.Time // an older view of the host's interfaces will not do
}

// A grant is the answer to a claim.
type grant struct {
	group  Group
	via    Via
	repeat time.Duration
}

func (s *Subnet) acquire(c claim) (grant, error) {
	if err := checkPartition(s.port, c.want.PKey); err != nil {
		return grant{}, err
	}
	if s.sa == nil {
		return grant{group: directGroup(s.port.Info(), c.want.PKey, c.want.MGID), via: ViaDirect}, nil
	}
	iface, shared, _ := s.sharer(c.group, c.since) // a join harms nobody, so the last view will do
	if shared && c.role == RoleListener {
		return grant{}, fmt.Errorf("%w: %s is in partition %s too, and the kernel deletes memberships that it does not count", ErrUnsafe, iface.Name, c.want.PKey)
	}
	if err := s.plantCanary(); err != nil {
		return grant{}, err
	}
	// Once established, a sender does bring its group back, so that it need not
	// wait for the receivers to rejoin after the SM has lost them all.
	if c.role != RoleFull && !c.established {
		if _, err := s.find(s.ctx, c.want.MGID); err != nil {
			return grant{}, err
		}
	}
	state, err := s.stateFor(c.role)
	if err != nil {
		return grant{}, err
	}

	if counted := s.count(c, iface, state); counted != 0 {
		// The kernel answers from its cache, which a silent restart of the SM leaves
		// wrong, and tells no MTU. Setting a state that it counts is safe.
		group, err := s.join(c.want, counted)
		return grant{group: group, via: ViaRDMACM, repeat: jitter(repeatSafe * s.timing.guard)}, err
	}
	got := grant{via: ViaMAD, repeat: jitter(repeatSafe * s.timing.guard)}
	switch {
	case iface.Up:
		got.repeat = repeatContested * s.timing.guard / 2 // so that no round misses it
	case shared || state&keepsAlive == 0:
		got.repeat = jitter(repeatExposed * s.timing.guard)
	}
	isNew := c.group.byMAD&state == 0
	s.remember(c.group, state)
	if got.group, err = s.join(c.want, state); isNew && isRefusal(err) {
		s.forget(c.group, state)
	}
	return got, err
}

func (s *Subnet) stateFor(role Role) (ib.JoinState, error) {
	switch role {
	case RoleFull:
		return ib.JoinFull, nil
	case RoleListener:
		return ib.JoinNonMember, nil
	}
	supported, err := s.supportsSendOnlyFull()
	if supported {
		return ib.JoinSendOnlyFull, nil
	}
	return ib.JoinSendOnly, err
}

// join sends the Set, and creates the group if state allows.
func (s *Subnet) join(want Group, state ib.JoinState) (got Group, err error) {
	// A broadcast group is taken as it is. Any other must match its broadcast group.
	broadcast := isBroadcast(want.MGID)
	if broadcast {
		got, err = s.set(s.ctx, joinMask, want, state)
	}
	if !broadcast || isRefusal(err) {
		got, err = s.set(s.ctx, createMask, want, state)
	}
	if isRefusal(err) {
		err = s.explain(want, state, err)
	}
	return got, err
}

// remember comes before the Set, so that no crash leaves a state unrecorded.
func (s *Subnet) remember(g *group, state ib.JoinState) {
	s.journal.add(entry{g.mgid, g.pkey, state})
	g.byMAD |= state
}

func (s *Subnet) forget(g *group, state ib.JoinState) {
	if g.byMAD&state != 0 && !s.abandoned.Load() {
		s.journal.remove(entry{g.mgid, g.pkey, state})
	}
	g.byMAD &^= state
}
