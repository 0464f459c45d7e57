package sm

import (
	"math"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

type pathRequest = request[ib.PathRecord]

func pathWishes(r pathRequest) (wish[ib.MTU], wish[ib.Rate], wish[ib.Lifetime]) {
	return wishOf(r.mask, ib.PathMTUSelector|ib.PathMTU, r.record.MTUSelector, r.record.MTU),
		wishOf(r.mask, ib.PathRateSelector|ib.PathRate, r.record.RateSelector, r.record.Rate),
		wishOf(r.mask, ib.PathLifetimeSelector|ib.PathLifetime, r.record.LifetimeSelector, r.record.Lifetime)
}

func (m *Manager) paths(r pathRequest) ([]ib.PathRecord, ib.MADStatus) {
	mtu, rate, _ := pathWishes(r)
	switch {
	case !mtus.isValid(mtu) || !rates.isValid(rate):
		return nil, ib.StatusInvalidRequest
	case r.mask&ib.PathServiceID != 0 && !r.mask.Has(ib.PathServiceID):
		return nil, ib.StatusInsufficientComponents
	case r.method == ib.MethodGetTable && r.mask.Has(ib.PathNumPaths) && r.record.NumPaths == 0:
		return nil, ib.StatusOK
	case r.mask.Has(ib.PathDGID) && r.record.DGID.IsMulticast():
		return m.pathToGroup(r), ib.StatusOK
	}
	sources, sourceAgrees := m.pathEnds(r.mask.Has(ib.PathSGID), r.record.SGID, r.mask.Has(ib.PathSLID), r.record.SLID)
	destinations, destinationAgrees := m.pathEnds(r.mask.Has(ib.PathDGID), r.record.DGID, r.mask.Has(ib.PathDLID), r.record.DLID)
	if !sourceAgrees || !destinationAgrees {
		return nil, ib.StatusInvalidRequest
	}
	var found []ib.PathRecord
	for _, destination := range destinations {
		for _, source := range sources {
			if path, exists := m.pathBetween(r, source, destination); exists {
				found = append(found, path)
				if r.method == ib.MethodGet {
					return found, ib.StatusOK
				}
			}
		}
	}
	return found, ib.StatusOK
}

// pathEnds returns the ports that one end of a query may be, and whether its GID
// and LID agree.
func (m *Manager) pathEnds(hasGID bool, gid ib.GID, hasLID bool, lid ib.LID) (ports []*endPort, agree bool) {
	if hasGID {
		ports = append(ports, m.portByGID(gid))
	}
	if hasLID {
		ports = append(ports, m.portByLID(lid))
	}
	if len(ports) == 0 {
		return m.sortedPorts(), true
	}
	first, last := ports[0], ports[len(ports)-1]
	if first == nil || last == nil {
		return nil, true
	}
	return ports[:1], first == last
}

func (m *Manager) pathBetween(r pathRequest, source, destination *endPort) (path ib.PathRecord, exists bool) {
	if !r.from.sees(source) || !r.from.sees(destination) {
		return path, false
	}
	path = ib.PathRecord{
		SGID: source.GID, SLID: source.LID, DGID: destination.GID, DLID: destination.LID,
		PKey: source.commonPKey(destination), Reversible: true,
		MTUSelector: ib.SelectExactly, RateSelector: ib.SelectExactly, LifetimeSelector: ib.SelectExactly,
	}
	if r.mask.Has(ib.PathPKey) {
		path.PKey = r.record.PKey
	}
	if !source.pkeyFor(path.PKey).Admits(destination.pkeyFor(path.PKey)) {
		return path, false
	}
	path.SL = m.partitions.byPKey[path.PKey.Full()].sl
	if r.mask.Has(ib.PathSL) {
		path.SL = r.record.SL
	}

	mtu, rate, lifetime := pathWishes(r)
	fastest, longest := rates.least(source.Rate, destination.Rate), subnetTimeout
	if source == destination {
		longest = 0
	}
	var hasMTU, hasRate, hasLifetime bool
	path.MTU, hasMTU = mtus.grant(min(source.MTU, destination.MTU), mtu)
	path.Rate, hasRate = rates.grant(fastest, rate)
	path.Lifetime, hasLifetime = lifetimes.grant(longest, lifetime)
	// OpenSM lowers an MTU or a lifetime to an exact wish, but never a rate.
	if rate.selector == ib.SelectExactly && path.Rate != fastest {
		return path, false
	}
	return path, hasMTU && hasRate && hasLifetime
}

// pathToGroup answers with the query itself, overlaid with the group's parameters.
func (m *Manager) pathToGroup(r pathRequest) []ib.PathRecord {
	path, g := r.record, m.groups[r.record.DGID]
	if g == nil ||
		r.mask.Has(ib.PathSGID) && !g.hasMember(m.portByGID(path.SGID)) ||
		r.mask.Has(ib.PathSLID) && !g.hasMember(m.portByLID(path.SLID)) ||
		differs(r.mask, ib.PathDLID, path.DLID, g.MLID) ||
		differs(r.mask, ib.PathPKey, path.PKey, g.PKey) ||
		differs(r.mask, ib.PathSL, path.SL, g.SL) ||
		differs(r.mask, ib.PathFlowLabel, path.FlowLabel, g.FlowLabel) ||
		differs(r.mask, ib.PathHopLimit, path.HopLimit, g.HopLimit) ||
		differs(r.mask, ib.PathTrafficClass, path.TrafficClass, g.TrafficClass) {
		return nil
	}
	path.DLID, path.PKey, path.SL, path.QoSClass = g.MLID, g.PKey, g.SL, 0
	path.TrafficClass, path.FlowLabel, path.HopLimit = g.TrafficClass, g.FlowLabel, g.HopLimit
	path.MTU, path.Rate, path.Lifetime = g.MTU, g.Rate, g.Lifetime
	path.MTUSelector, path.RateSelector, path.LifetimeSelector = ib.SelectExactly, ib.SelectExactly, ib.SelectExactly
	path.RawTraffic, path.Reversible, path.NumPaths = false, false, 1
	if g.MGID.Scope() != ib.ScopeLink {
		path.HopLimit = math.MaxUint8
	}
	return []ib.PathRecord{path}
}
