// Package sm is the software fabric's subnet manager and subnet administrator
// (SA). It answers as OpenSM does with QoS on and all else at its defaults,
// quirks included, so that a client which works here works there. It does no
// I/O, and the caller serialises all calls.
package sm

import (
	"cmp"
	"maps"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// LID is the manager's own address, which its notices carry. It lives in the
// switch, so SELF in a partitions file names no end port.
const LID ib.LID = 1

// subnetTimeout is OpenSM's default packet lifetime, about a second.
const subnetTimeout ib.Lifetime = 18

// A Port is an end port whose link is up.
type Port struct {
	GUID ib.GUID
	GID  ib.GID
	LID  ib.LID
	MTU  ib.MTU
	Rate ib.Rate
}

type endPort struct {
	Port
	pkeys         []ib.PKey
	subscriptions []ib.InformInfo
}

// pkeyFor returns the port's table entry for a partition, or zero.
func (p *endPort) pkeyFor(partition ib.PKey) ib.PKey {
	if at := slices.IndexFunc(p.pkeys, partition.SamePartition); at >= 0 {
		return p.pkeys[at]
	}
	return 0
}

func (p *endPort) isIn(partition ib.PKey) bool { return p.pkeyFor(partition).IsValid() }

// commonPKey returns p's first entry on which it may talk to other, or zero.
func (p *endPort) commonPKey(other *endPort) ib.PKey {
	for _, pkey := range p.pkeys {
		if pkey.Admits(other.pkeyFor(pkey)) {
			return pkey
		}
	}
	return 0
}

// sees reports whether the SA lets p learn of other or act for it.
func (p *endPort) sees(other *endPort) bool { return p == other || p.commonPKey(other).IsValid() }

// A Manager is one run of the subnet manager. A new one knows no memberships.
type Manager struct {
	partitions *Partitions
	ports      map[ib.GUID]*endPort
	// pastPKeys holds, for each port, the key that last had each index.
	pastPKeys map[ib.GUID][]ib.PKey

	groups      map[ib.GID]*group
	byMLID      [MaxGroups]*group
	rerouted    map[ib.LID]struct{}
	nextGroupID uint32

	reports   []Report
	reportTID uint64
}

// New returns a manager with no ports.
func New(partitions *Partitions) *Manager {
	m := &Manager{
		ports:     map[ib.GUID]*endPort{},
		pastPKeys: map[ib.GUID][]ib.PKey{},
		groups:    map[ib.GID]*group{},
		rerouted:  map[ib.LID]struct{}{},
	}
	m.SetPartitions(partitions)
	return m
}

// AddPort brings a port into the subnet, or updates one that is there.
func (m *Manager) AddPort(port Port) {
	if known := m.ports[port.GUID]; known != nil {
		known.Port = port
		return
	}
	pkeys, _ := m.partitions.pkeysOf(port.GUID)
	m.ports[port.GUID] = &endPort{Port: port, pkeys: pkeys}
	m.syncConfiguredGroups()
}

// RemovePort forgets a port, with its memberships and subscriptions.
func (m *Manager) RemovePort(guid ib.GUID) {
	delete(m.ports, guid)
	delete(m.pastPKeys, guid)
	for g := range m.allGroups {
		if joined, isMember := g.members[guid]; isMember {
			m.removeRoles(g, guid, joined.state)
		}
	}
	m.syncConfiguredGroups()
}

// SetPartitions is a reread of the partitions file. As with OpenSM, a group that
// exists keeps its parameters, and a port that loses a partition stays in its
// groups: only the P_Key table shuts it out.
func (m *Manager) SetPartitions(partitions *Partitions) {
	m.partitions = partitions
	for guid, port := range m.ports {
		port.pkeys, _ = partitions.pkeysOf(guid)
	}
	m.syncConfiguredGroups()
}

func (m *Manager) sortedPorts() []*endPort {
	return slices.SortedFunc(maps.Values(m.ports), func(a, b *endPort) int { return cmp.Compare(a.GUID, b.GUID) })
}

// portByGID takes the link-local prefix for the subnet's own, as OpenSM does.
func (m *Manager) portByGID(gid ib.GID) *endPort {
	port := m.ports[gid.GUID()]
	if port == nil || !port.hasPrefix(gid) {
		return nil
	}
	return port
}

func (p *endPort) hasPrefix(gid ib.GID) bool {
	return gid.SubnetPrefix() == p.GID.SubnetPrefix() || gid.SubnetPrefix() == ib.DefaultSubnetPrefix
}

func (m *Manager) portByLID(lid ib.LID) *endPort {
	for _, port := range m.ports {
		if port.LID == lid {
			return port
		}
	}
	return nil
}
