package sm

import (
	"maps"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// MaxGroups is the number of multicast LIDs.
const MaxGroups = 1024

const (
	keepingRoles   = ib.JoinFull | ib.JoinSendOnlyFull
	receivingRoles = ib.JoinFull | ib.JoinNonMember
)

type group struct {
	ib.MCMemberRecord
	members map[ib.GUID]member
	// keepers counts as OpenSM does; see removeRoles for where it outruns members.
	keepers int
	// configured groups come from the partitions file and outlive their members.
	configured bool
}

type member struct {
	state   ib.JoinState
	byProxy bool
}

func (g *group) hasMember(port *endPort) bool { return port != nil && g.members[port.GUID].state != 0 }

// A Group is a view of a multicast group at one moment.
type Group struct {
	Record  ib.MCMemberRecord
	Members map[ib.GUID]ib.JoinState
}

// Groups lists the groups in the order of their MLIDs.
func (m *Manager) Groups() []Group {
	var groups []Group
	for g := range m.allGroups {
		members := map[ib.GUID]ib.JoinState{}
		for guid, joined := range g.members {
			members[guid] = joined.state
		}
		groups = append(groups, Group{Record: g.publicRecord(), Members: members})
	}
	return groups
}

// publicRecord is what the SA shows to a client without the SM_Key.
func (g *group) publicRecord() ib.MCMemberRecord {
	record := g.MCMemberRecord
	record.PortGID, record.JoinState, record.ProxyJoin = ib.GID{}, 0, false
	return record
}

// TakeForwarding returns the receiving ports of each MLID that has changed since
// the last call. An empty list means that nobody receives it any more.
func (m *Manager) TakeForwarding() map[ib.LID][]ib.GUID {
	forwarding := make(map[ib.LID][]ib.GUID, len(m.rerouted))
	for mlid := range m.rerouted {
		var receivers []ib.GUID
		if g := m.byMLID[mlid-ib.FirstMulticastLID]; g != nil {
			receivers = slices.DeleteFunc(slices.Sorted(maps.Keys(g.members)), func(guid ib.GUID) bool {
				return g.members[guid].state&receivingRoles == 0
			})
		}
		forwarding[mlid] = receivers
	}
	clear(m.rerouted)
	return forwarding
}

// allGroups goes by MLID, and lets the loop's body delete groups.
func (m *Manager) allGroups(yield func(*group) bool) {
	for _, g := range &m.byMLID {
		if g != nil && !yield(g) {
			return
		}
	}
}

// addGroup gives the group the MLID in its record if that is free, and else the
// lowest. It returns nil if none is left.
func (m *Manager) addGroup(record ib.MCMemberRecord) *group {
	at := int(record.MLID) - int(ib.FirstMulticastLID)
	if at < 0 || at >= MaxGroups || m.byMLID[at] != nil {
		if at = slices.Index(m.byMLID[:], nil); at < 0 {
			return nil
		}
	}
	record.MLID = ib.FirstMulticastLID + ib.LID(at)
	g := &group{MCMemberRecord: withExactSelectors(record), members: map[ib.GUID]member{}}
	m.groups[g.MGID], m.byMLID[at] = g, g
	return g
}

func withExactSelectors(record ib.MCMemberRecord) ib.MCMemberRecord {
	record.MTUSelector, record.RateSelector, record.LifetimeSelector = ib.SelectExactly, ib.SelectExactly, ib.SelectExactly
	return record
}

// addRoles merges roles into the port's one state, however often it has joined.
func (m *Manager) addRoles(g *group, guid ib.GUID, roles ib.JoinState, byProxy bool) ib.JoinState {
	joined, isMember := g.members[guid]
	if !isMember {
		joined.byProxy = byProxy
	}
	becomesKeeper := roles&keepingRoles != 0 && joined.state&keepingRoles == 0
	joined.state |= roles
	g.members[guid] = joined
	m.rerouted[g.MLID] = struct{}{}
	if becomesKeeper {
		if g.keepers++; g.keepers == 1 {
			m.notify(ib.TrapGroupCreated, g)
		}
	}
	return joined.state
}

// removeRoles returns the roles that the port is left with. When the only keeper
// gives up JoinFull, OpenSM drops its other roles too. If JoinSendOnlyFull was
// among them it goes on counting the port, and the group never goes away.
func (m *Manager) removeRoles(g *group, guid ib.GUID, roles ib.JoinState) ib.JoinState {
	joined := g.members[guid]
	before, after := joined.state, joined.state&^roles
	if after == 0 || before&roles&ib.JoinFull != 0 && g.keepers == 1 || g.keepers == 0 {
		delete(g.members, guid)
	} else {
		g.members[guid] = member{after, joined.byProxy}
	}
	m.rerouted[g.MLID] = struct{}{}
	remaining := g.members[guid].state
	if before&keepingRoles != 0 && after&keepingRoles == 0 {
		if g.keepers--; g.keepers == 0 {
			m.notify(ib.TrapGroupDeleted, g)
			m.dissolve(g)
		}
	}
	return remaining
}

// dissolve ends the memberships of a group that has no keeper, and the group too
// unless it is configured.
func (m *Manager) dissolve(g *group) {
	if len(g.members) > 0 {
		clear(g.members)
		m.rerouted[g.MLID] = struct{}{}
	}
	if !g.configured {
		delete(m.groups, g.MGID)
		m.byMLID[g.MLID-ib.FirstMulticastLID] = nil
	}
}

// syncConfiguredGroups keeps the file's groups for as long as their partition has
// a member.
func (m *Manager) syncConfiguredGroups() {
	for g := range m.allGroups {
		if g.configured && !m.partitions.isPopulated(g.PKey.Full(), m.ports) {
			if g.configured = false; g.keepers == 0 {
				m.dissolve(g)
			}
		}
	}
	for _, record := range m.partitions.groups {
		if !m.partitions.isPopulated(record.PKey, m.ports) {
			continue
		}
		g := m.groups[record.MGID]
		if g == nil {
			g = m.addGroup(record)
		}
		if g != nil {
			g.configured = true
		}
	}
}
