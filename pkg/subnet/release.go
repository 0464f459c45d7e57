package subnet

import (
	"errors"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// leavingOrder has the full state last, for the reason given in release.
var leavingOrder = []ib.JoinState{ib.JoinNonMember, ib.JoinSendOnly, ib.JoinSendOnlyFull, ib.JoinFull}

var statesOf = [roleCount]ib.JoinState{
	RoleFull:     ib.JoinFull,
	RoleSendOnly: ib.JoinSendOnly | ib.JoinSendOnlyFull,
	RoleListener: ib.JoinNonMember,
}

var (
	errShared    = errors.New("the host has an interface in the partition")
	errAbandoned = errors.New("a successor has the memberships")
)

// release gives up what nobody wants any more.
func (s *Subnet) release(g *group) error {
	var keep ib.JoinState
	s.mu.Lock()
	for role := range roleCount {
		if g.seats[role].wanted() {
			keep |= statesOf[role]
		}
	}
	g.byMAD, g.inherited = g.byMAD|g.inherited, 0
	s.mu.Unlock()

	for _, role := range []Role{RoleSendOnly, RoleFull} {
		if keep&statesOf[role] == 0 && s.uncount(&g.seats[role]) && keep != 0 {
			g.disturbed = true
		}
	}
	surplus := g.byMAD &^ keep
	if surplus == 0 || s.abandoned.Load() {
		return nil
	}

	// When the last full member keeps another state, OpenSM drops the port
	// altogether, and if that state is send-only-full it never frees the group's
	// MLID. So all states go, and those still wanted are asked for anew.
	leaving := surplus
	if surplus&keepsAlive != 0 && g.byMAD&keep&ib.JoinFull == 0 {
		leaving = g.byMAD
		s.mu.Lock()
		g.doubt()
		s.mu.Unlock()
	}
	// One at a time, as the SA refuses a Delete that names any state too many.
	for _, state := range leavingOrder {
		if leaving&state == 0 {
			continue
		}
		switch err := s.unset(s.ctx, g.mgid, state, func() error { return s.mayDelete(g.pkey) }); {
		case errors.Is(err, errShared):
			// What the kernel does not take waits for its interface to go.
			if s.leaveThroughKernel(g, surplus) && keep != 0 {
				g.disturbed = true
			}
			return nil
		case err != nil:
			return err
		}
		s.forget(g, state)
	}
	return nil
}

// mayDelete looks at the host afresh: the SA does not count users, so a Delete
// would end the host's membership along with ours.
func (s *Subnet) mayDelete(pkey ib.PKey) error {
	_, shared, err := s.host.lookup(pkey, time.Now())
	switch {
	case s.abandoned.Load():
		return errAbandoned
	case shared:
		return errShared
	}
	return err
}
