package subnet

import (
	"errors"
	"net/netip"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// When a group's last full member gives up that state and keeps another, OpenSM
// drops the port altogether, and if the other is send-only-full it never frees
// the MLID. So the other states go first, even those still wanted, which are then
// asked for anew.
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

	s.releaseCounts(g, keep)
	if g.byMAD&^keep == 0 || s.isHandedOver() {
		return nil
	}
	return s.releaseStates(g, keep)
}

func (s *Subnet) releaseCounts(g *group, keep ib.JoinState) {
	full, sendOnly := &g.seats[RoleFull], &g.seats[RoleSendOnly]
	leavingFull, left := keep&ib.JoinFull == 0 && full.count != nil, false
	if leavingFull || keep&ib.JoinSendOnly == 0 {
		left = s.uncount(sendOnly)
	}
	if leavingFull {
		left = s.uncount(full) || left
	}
	g.disturbed = left && keep != 0
}

func (s *Subnet) releaseStates(g *group, keep ib.JoinState) error {
	surplus := g.byMAD &^ keep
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
		switch err := s.unset(s.ctx, g.mgid, state, func() error { return s.mayDelete(g) }); {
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
func (s *Subnet) mayDelete(g *group) error {
	iface, shared, err := s.sharer(g, time.Now())
	// Many hosts have an ib0 that nobody ever brings up. Waiting for it would keep a
	// multicast LID for each IPv6 address that a pod has ever had.
	if shared && (!iface.Off || !isSolicitedNode(g.mgid)) {
		return errShared
	}
	return errors.Join(err, s.checkNotAbandoned())
}

func isSolicitedNode(mgid ib.GID) bool {
	pkey, _ := mgid.IPoIBPartition()
	group := netip.AddrFrom16([16]byte{0xff, 0x02, 11: 0x01, 0xff, mgid[13], mgid[14], mgid[15]})
	return mgid == ib.IPMulticastMGID(ib.BroadcastMGID(pkey, mgid.Scope()), group)
}

func (s *Subnet) isHandedOver() bool { return s.abandoned.Load() || s.shared.Load() }

func (s *Subnet) checkNotAbandoned() error {
	if s.isHandedOver() {
		return errAbandoned
	}
	return nil
}
