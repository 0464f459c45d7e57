package subnet

import (
	"context"
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A Role is what a member does in a group.
type Role uint8

// The roles, in the order in which they are taken.
const (
	// RoleFull sends and receives, and creates the group if need be.
	RoleFull Role = iota
	// RoleSendOnly sends to a group that exists.
	RoleSendOnly
	// RoleListener receives from a group that exists, without keeping it alive.
	RoleListener

	roleCount
)

func (r Role) String() string {
	if r >= roleCount {
		return fmt.Sprintf("role %d", uint8(r))
	}
	return [...]string{"full", "send-only", "listener"}[r]
}

// Via says how a membership is held.
type Via string

// The ways to hold a membership.
const (
	ViaMAD    Via = "mad"
	ViaRDMACM Via = "rdma_cm"
	ViaDirect Via = "direct"
)

// A Membership is one user's claim on a role in a group. It is regained by
// itself whenever it is lost.
type Membership struct {
	subnet  *Subnet
	group   *group
	seat    *seat
	changed func()
	outcome chan error // of the first attempt

	// Guarded by the subnet's mutex.
	admitted, left, changePending bool
}

// Join takes a role in a group of the broadcast group's partition. changed, which
// may be nil, is called whenever [Membership.Group] has something new to say. It
// must not block, and a last call may overlap with Leave.
func (s *Subnet) Join(ctx context.Context, broadcast Group, mgid ib.GID, role Role, changed func()) (*Membership, error) {
	m, err := s.enrol(broadcast, mgid, role, changed)
	if err == nil {
		select {
		case err = <-m.outcome:
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err == nil {
			return m, nil
		}
		m.Leave()
	}
	return nil, fmt.Errorf("join group %s as a %s member: %w", mgid, role, err)
}

func (s *Subnet) enrol(broadcast Group, mgid ib.GID, role Role, changed func()) (*Membership, error) {
	if !mgid.IsMulticast() || role >= roleCount || !broadcast.PKey.IsValid() || !broadcast.MTU.IsValid() {
		return nil, fmt.Errorf("%w: it takes a multicast GID, a role, and the group that JoinBroadcast gave", hermon.ErrInvalid)
	}
	broadcast.PKey = broadcast.PKey.Full()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, errClosed
	}
	g := s.groupNamed(mgid, broadcast.PKey)
	if g.pkey != broadcast.PKey {
		return nil, fmt.Errorf("%w: the group is in partition %s, not %s", hermon.ErrInvalid, g.pkey, broadcast.PKey)
	}
	g.broadcast = broadcast
	m := &Membership{subnet: s, group: g, seat: &g.seats[role], changed: changed, outcome: make(chan error, 1)}
	if m.seat.members == nil {
		m.seat.members = make(map[*Membership]struct{})
	}
	m.seat.members[m] = struct{}{}
	s.members++
	if m.seat.held {
		m.admit()
	} else {
		s.wake(g)
	}
	return m, nil
}

// Group returns the group as last known. held is false while the membership is
// being regained, and after Leave.
func (m *Membership) Group() (group Group, held bool) {
	m.subnet.mu.Lock()
	defer m.subnet.mu.Unlock()
	return m.group.known, m.seat.held && !m.left
}

// Via returns how the membership was last held.
func (m *Membership) Via() Via {
	m.subnet.mu.Lock()
	defer m.subnet.mu.Unlock()
	return m.seat.via
}

// Leave gives up the claim and returns at once. The port leaves in the background
// if it was the last, in order with any later join.
func (m *Membership) Leave() {
	m.subnet.mu.Lock()
	defer m.subnet.mu.Unlock()
	m.leave()
}

// The methods below need the subnet's mutex.

func (m *Membership) admit() {
	m.admitted = true
	offer(m.outcome, nil)
}

func (m *Membership) leave() {
	if m.left {
		return
	}
	m.left = true
	offer(m.outcome, errClosed) // only Close finds a Join still waiting
	delete(m.seat.members, m)
	m.subnet.members--
	if !m.seat.wanted() {
		m.seat.held, m.seat.established, m.seat.doubted = false, false, true
		m.subnet.wake(m.group)
	}
}

func (m *Membership) announce() {
	if !m.admitted || m.changed == nil || m.changePending {
		return
	}
	m.changePending = true
	m.subnet.calls.add(func() {
		m.subnet.mu.Lock()
		m.changePending = false
		left := m.left
		m.subnet.mu.Unlock()
		if !left {
			m.changed()
		}
	})
}
