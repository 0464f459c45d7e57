package ipoib

import (
	"bytes"
	"maps"
	"net/netip"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// Status describes an instance at one moment.
type Status struct {
	Address    LinkAddr          `json:"address"`
	Mode       Mode              `json:"mode"`
	MTU        int               `json:"mtu"`
	QKey       ib.QKey           `json:"qkey"`
	Limited    bool              `json:"limited"`
	Limits     FrameLimits       `json:"frameLimits"`
	Workers    int               `json:"workers"`
	Groups     []GroupStatus     `json:"groups"` // the broadcast group first
	Neighbours []NeighbourStatus `json:"neighbours"`
	Conflicts  []ConflictError   `json:"conflicts,omitempty"`
	// Connections counts both directions.
	Connections int     `json:"connections"`
	Traffic     Traffic `json:"traffic"`
	// Drops has every reason, by name.
	Drops map[string]uint64 `json:"drops"`
}

// GroupStatus describes a group that the instance receives, or fails to.
type GroupStatus struct {
	MGID  ib.GID     `json:"mgid"`
	MLID  ib.LID     `json:"mlid"`
	Via   subnet.Via `json:"via,omitempty"`
	Error string     `json:"error,omitempty"`
}

// A Reach says how packets get to a neighbour now.
type Reach string

// The ways to a neighbour.
const (
	ReachUnresolved Reach = "unresolved"
	ReachDatagram   Reach = "datagram"
	ReachConnected  Reach = "connected"
)

// NeighbourStatus describes a remote next hop.
type NeighbourStatus struct {
	Addr    netip.Addr `json:"ip"`
	Address LinkAddr   `json:"address"`
	Mode    Reach      `json:"mode"`
}

// Traffic counts what has crossed the fabric. A frame, on a connection, may stand
// for a hundred packets or more.
type Traffic struct {
	DatagramsSent     Count `json:"datagramsSent"`
	DatagramsReceived Count `json:"datagramsReceived"`
	FramesSent        Count `json:"framesSent"`
	FramesReceived    Count `json:"framesReceived"`
}

// A Count is a number of packets, and their bytes from the IP header on.
type Count = datapath.Count

// Status gathers the instance's state from its workers.
func (in *Instance) Status() Status {
	view := in.link.Load()
	s := Status{
		Address: view.address, Mode: in.config.Mode, MTU: view.mtu(), QKey: view.broadcast.QKey, Limited: in.Limited(),
		Limits: in.config.Limits, Workers: len(in.lanes), Groups: in.groupStatus(), Drops: make(map[string]uint64),
	}
	neighbours := make(map[netip.Addr]NeighbourStatus)
	in.callLanes(func(l *lane) {
		s.Traffic.DatagramsSent.Merge(l.traffic.DatagramsSent)
		s.Traffic.DatagramsReceived.Merge(l.traffic.DatagramsReceived)
		s.Traffic.FramesSent.Merge(l.traffic.FramesSent)
		s.Traffic.FramesReceived.Merge(l.traffic.FramesReceived)
		s.Connections += int(l.connections.Load())
		l.uplink.CountDrops(s.Drops)
		drops := l.drops
		drops[dropSendStalled] += l.datagrams.Stalled
		drops[dropNoBuffer] += l.datagrams.Starved
		drops[dropSendFailed] += l.datagrams.Lost
		for reason, count := range drops {
			s.Drops[dropNames[reason]] += count
		}
		for _, n := range l.neighbours {
			if neighbours[n.addr].Mode != ReachConnected {
				neighbours[n.addr] = n.status()
			}
		}
	})
	s.Neighbours = slices.SortedFunc(maps.Values(neighbours), func(a, b NeighbourStatus) int { return a.Addr.Compare(b.Addr) })

	in.addresses.mu.RLock()
	defer in.addresses.mu.RUnlock()
	for addr, h := range in.addresses.held {
		if h.isInUse() && h.hasRival() {
			s.Conflicts = append(s.Conflicts, ConflictError{Addr: addr, Holder: h.rival})
		}
	}
	return s
}

func (n *neighbour) status() NeighbourStatus {
	switch {
	case n.peer == nil:
		return NeighbourStatus{Addr: n.addr, Mode: ReachUnresolved}
	case n.peer.connection != nil && n.peer.connection.phase == phaseOpen:
		return NeighbourStatus{Addr: n.addr, Address: n.peer.address, Mode: ReachConnected}
	default:
		return NeighbourStatus{Addr: n.addr, Address: n.peer.address, Mode: ReachDatagram}
	}
}

func (in *Instance) groupStatus() []GroupStatus {
	var groups []GroupStatus
	in.joins.mu.Lock()
	for key, j := range in.joins.joins {
		if j.membership != nil {
			groups = append(groups, membershipStatus(j.membership))
		} else if j.err != nil {
			groups = append(groups, GroupStatus{MGID: key.mgid, Error: j.err.Error()})
		}
	}
	in.joins.mu.Unlock()
	slices.SortFunc(groups, func(a, b GroupStatus) int { return bytes.Compare(a.MGID[:], b.MGID[:]) })
	return append([]GroupStatus{membershipStatus(in.broadcast)}, slices.Compact(groups)...)
}

func membershipStatus(m *subnet.Membership) GroupStatus {
	group, held := m.Group()
	s := GroupStatus{MGID: group.MGID, MLID: group.MLID, Via: m.Via()}
	if !held {
		s.Error = "being renewed"
	}
	return s
}
