package fabric

import (
	"maps"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// Status is a view of a fabric at one moment.
type Status struct {
	SMLID  ib.LID `json:"smLID"`
	SMAway bool   `json:"smAway"`
	// SARequests counts the requests that have reached any of the switch's subnet managers.
	SARequests uint64        `json:"saRequests"`
	Loss       float64       `json:"loss"`
	Delay      time.Duration `json:"delayNanoseconds"`
	Ports      []PortStatus  `json:"ports"`  // by GUID
	Groups     []GroupStatus `json:"groups"` // by MLID; none while the manager is away
}

// PortStatus describes a port.
type PortStatus struct {
	GUID  ib.GUID   `json:"guid"`
	State string    `json:"state"` // a hermon.PortState, or "unplugged"
	LID   ib.LID    `json:"lid"`
	GID   ib.GID    `json:"gid"`
	PKeys []ib.PKey `json:"pkeys"` // by index, up to the last entry in use
	// Stations counts the processes that have the port open.
	Stations int      `json:"stations"`
	Counters Counters `json:"counters"`
}

// Counters add up all the stations that a port has had. A whole message of a
// reliable connection is one packet, and bytes are payload.
type Counters struct {
	SentPackets     uint64            `json:"sentPackets"`
	SentBytes       uint64            `json:"sentBytes"`
	ReceivedPackets uint64            `json:"receivedPackets"`
	ReceivedBytes   uint64            `json:"receivedBytes"`
	Drops           map[string]uint64 `json:"drops,omitempty"` // by reason
}

// GroupStatus describes a multicast group.
type GroupStatus struct {
	MGID    ib.GID                   `json:"mgid"`
	MLID    ib.LID                   `json:"mlid"`
	PKey    ib.PKey                  `json:"pkey"`
	QKey    ib.QKey                  `json:"qkey"`
	MTU     int                      `json:"mtu"`
	Members map[ib.GUID]ib.JoinState `json:"members"`
}

// Port returns one port's status, which is zero if it has never plugged in.
func (s Status) Port(guid ib.GUID) PortStatus {
	if at := slices.IndexFunc(s.Ports, func(p PortStatus) bool { return p.GUID == guid }); at >= 0 {
		return s.Ports[at]
	}
	return PortStatus{}
}

func (c *Counters) add(station *wire.Counters) {
	c.SentPackets += station.SentPackets.Load()
	c.SentBytes += station.SentBytes.Load()
	c.ReceivedPackets += station.ReceivedPackets.Load()
	c.ReceivedBytes += station.ReceivedBytes.Load()
	drops := make(map[string]uint64) // a new one, since copies of c share the old
	maps.Copy(drops, c.Drops)
	for reason := range station.Drops {
		if count := station.Drops[reason].Load(); count > 0 {
			drops[wire.Drop(reason).String()] += count
		}
	}
	c.Drops = drops
}

func (s *Switch) status() Status {
	status := Status{
		SMLID: s.smLID, SMAway: s.manager == nil, SARequests: s.saRequests, Loss: s.table.Loss(), Delay: s.table.Delay(),
		Ports: []PortStatus{}, Groups: []GroupStatus{},
	}
	for _, guid := range slices.Sorted(maps.Keys(s.ports)) {
		status.Ports = append(status.Ports, s.ports[guid].status())
	}
	if s.manager == nil {
		return status
	}
	for _, group := range s.manager.Groups() {
		r := group.Record
		status.Groups = append(status.Groups, GroupStatus{
			MGID: r.MGID, MLID: r.MLID, PKey: r.PKey, QKey: r.QKey, MTU: r.MTU.Bytes(), Members: group.Members,
		})
	}
	return status
}

func (p *port) status() PortStatus {
	used := len(p.info.PKeys)
	for used > 0 && !p.info.PKeys[used-1].IsValid() {
		used--
	}
	status := PortStatus{
		GUID: p.guid, State: p.info.State.String(), LID: p.info.LID, GID: p.info.GID,
		PKeys: slices.Clone(p.info.PKeys[:used]), Stations: len(p.stations), Counters: p.departed,
	}
	if p.unplugged {
		status.State = "unplugged"
	}
	for _, st := range p.stations {
		status.Counters.add(&st.header.Counters)
	}
	return status
}
