package sm

import (
	"encoding/binary"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	joinComponents   = ib.MCMemberMGID | ib.MCMemberPortGID | ib.MCMemberJoinState
	createComponents = joinComponents | ib.MCMemberQKey | ib.MCMemberPKey | ib.MCMemberSL | ib.MCMemberFlowLabel | ib.MCMemberTrafficClass

	// assignedSignature marks the MGIDs that the SA makes up.
	assignedSignature = 0xa01b
)

type memberRequest = request[ib.MCMemberRecord]

func groupWishes(r memberRequest) (wish[ib.MTU], wish[ib.Rate]) {
	return wishOf(r.mask, ib.MCMemberMTUSelector|ib.MCMemberMTU, r.record.MTUSelector, r.record.MTU),
		wishOf(r.mask, ib.MCMemberRateSelector|ib.MCMemberRate, r.record.RateSelector, r.record.Rate)
}

func (m *Manager) memberRecords(r memberRequest) ([]ib.MCMemberRecord, ib.MADStatus) {
	mtu, rate := groupWishes(r)
	switch {
	case !r.isQuery() && !r.mask.Has(joinComponents):
		return nil, ib.StatusInsufficientComponents
	case !mtus.isValid(mtu) || !rates.isValid(rate):
		return nil, ib.StatusInvalidRequest
	case r.isQuery():
		return m.findGroups(r), ib.StatusOK
	case !r.from.hasPrefix(r.record.PortGID):
		return nil, ib.StatusInvalidGID
	}
	port := m.ports[r.record.PortGID.GUID()]
	if port == nil || r.record.JoinState == 0 && r.method == ib.MethodDelete {
		return nil, ib.StatusInvalidRequest
	}
	if r.method == ib.MethodDelete {
		return m.leave(r, port)
	}
	return m.join(r, port)
}

// findGroups hides the groups of partitions that the requester is not in.
func (m *Manager) findGroups(r memberRequest) (found []ib.MCMemberRecord) {
	for g := range m.allGroups {
		state := g.JoinState
		if r.mask.Has(ib.MCMemberPortGID) {
			state = g.members[r.record.PortGID.GUID()].state
		}
		if state == 0 ||
			differs(r.mask, ib.MCMemberMGID, r.record.MGID, g.MGID) ||
			differs(r.mask, ib.MCMemberMLID, r.record.MLID, g.MLID) ||
			differs(r.mask, ib.MCMemberScope, r.record.Scope, g.Scope) ||
			differs(r.mask, ib.MCMemberJoinState, r.record.JoinState, state) ||
			differs(r.mask, ib.MCMemberProxyJoin, r.record.ProxyJoin, g.ProxyJoin) {
			continue
		}
		if r.from.isIn(g.PKey) && g.hasKeysAndRoute(r) && g.hasMTUAndRate(r) {
			found = append(found, g.publicRecord())
		}
	}
	return found
}

func (g *group) hasKeysAndRoute(r memberRequest) bool {
	return (!r.mask.Has(ib.MCMemberPKey) || r.record.PKey.Admits(g.PKey)) &&
		!differs(r.mask, ib.MCMemberQKey, r.record.QKey, g.QKey) &&
		!differs(r.mask, ib.MCMemberTrafficClass, r.record.TrafficClass, g.TrafficClass) &&
		!differs(r.mask, ib.MCMemberSL, r.record.SL, g.SL) &&
		!differs(r.mask, ib.MCMemberFlowLabel, r.record.FlowLabel, g.FlowLabel) &&
		!differs(r.mask, ib.MCMemberHopLimit, r.record.HopLimit, g.HopLimit)
}

// hasMTUAndRate compares wherever a selector counts, even if its value does not.
func (g *group) hasMTUAndRate(r memberRequest) bool {
	return mtus.satisfies(g.MTU, wishOf(r.mask, ib.MCMemberMTUSelector, r.record.MTUSelector, r.record.MTU)) &&
		rates.satisfies(g.Rate, wishOf(r.mask, ib.MCMemberRateSelector, r.record.RateSelector, r.record.Rate))
}

// mayChange reports whether requester may change port's part in the group.
func (g *group) mayChange(requester, port *endPort) bool {
	joined, isMember := g.members[port.GUID]
	if joined.byProxy {
		return requester.isIn(g.PKey)
	}
	return !isMember || requester == port
}

func (m *Manager) join(r memberRequest, port *endPort) ([]ib.MCMemberRecord, ib.MADStatus) {
	if !r.from.sees(port) || r.mask.Has(ib.MCMemberPKey) && !r.record.PKey.IsValid() {
		return nil, ib.StatusInvalidRequest
	}
	g, exists := m.groups[r.record.MGID]
	if !exists {
		var status ib.MADStatus
		if g, status = m.create(r, port); status != ib.StatusOK {
			return nil, status
		}
	}
	fitsPort := port.MTU >= g.MTU && !rates.less(port.Rate, g.Rate) && port.isIn(g.PKey)
	if r.record.JoinState == 0 || !fitsPort || exists && !g.hasKeysAndRoute(r) || !g.hasMTUAndRate(r) || !g.mayChange(r.from, port) {
		if !exists {
			m.dissolve(g)
		}
		return nil, ib.StatusInvalidRequest
	}
	answer := g.MCMemberRecord
	answer.PortGID, answer.ProxyJoin = r.record.PortGID, r.record.ProxyJoin
	answer.JoinState = m.addRoles(g, port.GUID, r.record.JoinState, r.from != port)
	return []ib.MCMemberRecord{answer}, ib.StatusOK
}

// create takes the record as it is, the fields outside the mask too.
func (m *Manager) create(r memberRequest, port *endPort) (*group, ib.MADStatus) {
	record := r.record
	switch {
	case record.JoinState&keepingRoles == 0:
		return nil, ib.StatusInvalidRequest
	case !r.mask.Has(createComponents):
		return nil, ib.StatusInsufficientComponents
	case record.MGID == ib.GID{}:
		record.MGID = m.assignMGID(r, port)
	case !isValidMGID(record.MGID):
		return nil, ib.StatusInvalidRequest
	}
	if name, needsOne := broadcastOf(record.MGID); needsOne {
		if broadcast := m.groups[name]; broadcast == nil || !broadcast.hasKeysAndRoute(r) {
			return nil, ib.StatusInvalidRequest
		}
	}
	mtu, rate := groupWishes(r)
	var hasMTU, hasRate bool
	record.MTU, hasMTU = mtus.grant(port.MTU, mtu)
	record.Rate, hasRate = rates.grant(port.Rate, rate)
	if !hasMTU || !hasRate {
		return nil, ib.StatusInvalidRequest
	}
	if g := m.addGroup(record); g != nil {
		return g, ib.StatusOK
	}
	return nil, ib.StatusNoResources
}

func (m *Manager) assignMGID(r memberRequest, port *endPort) ib.GID {
	scope := ib.ScopeLink
	if r.mask.Has(ib.MCMemberScope) {
		scope = r.record.Scope
	}
	mgid := ib.GID{0xff, 0x10 | byte(scope)}
	binary.BigEndian.PutUint16(mgid[2:], assignedSignature)
	binary.BigEndian.PutUint64(mgid[4:], port.GID.SubnetPrefix())
	for {
		binary.LittleEndian.PutUint32(mgid[10:], m.nextGroupID)
		if m.nextGroupID++; m.groups[mgid] == nil {
			return mgid
		}
	}
}

// leave answers with the request's own fields, not the group's.
func (m *Manager) leave(r memberRequest, port *endPort) ([]ib.MCMemberRecord, ib.MADStatus) {
	g := m.groups[r.record.MGID]
	if g == nil || r.record.JoinState&^g.members[port.GUID].state != 0 || !g.mayChange(r.from, port) {
		return nil, ib.StatusInvalidRequest
	}
	answer := withExactSelectors(r.record)
	answer.Scope = g.Scope
	answer.JoinState = m.removeRoles(g, port.GUID, r.record.JoinState)
	return []ib.MCMemberRecord{answer}, ib.StatusOK
}

// isValidMGID reports whether a client or the file may choose that name.
func isValidMGID(mgid ib.GID) bool {
	const reservedFlags = 0xe0
	if _, isIP := mgid.IPoIBPartition(); isIP {
		return true
	}
	isAssigned := binary.BigEndian.Uint16(mgid[2:]) == assignedSignature && mgid.Scope() == ib.ScopeLink
	return mgid.IsMulticast() && mgid[1]&reservedFlags == 0 && !isAssigned
}

// broadcastOf names the group that must exist before an IP group can.
func broadcastOf(mgid ib.GID) (broadcast ib.GID, needsOne bool) {
	pkey, isIP := mgid.IPoIBPartition()
	broadcast = ib.BroadcastMGID(pkey, mgid.Scope())
	binary.BigEndian.PutUint16(broadcast[4:], uint16(pkey)) // a limited key stays limited
	return broadcast, isIP && broadcast != mgid
}
