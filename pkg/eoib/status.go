package eoib

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// Counters describe a station's traffic.
type Counters struct {
	Sent     datapath.Count `json:"sent"`
	Received datapath.Count `json:"received"`
	// Drops has every reason, by name.
	Drops map[string]uint64 `json:"drops"`
}

// Status describes an instance at one moment.
type Status struct {
	QPN      ib.QPN         `json:"qpn"`
	MTU      int            `json:"mtu"`
	Gateways []KnownGateway `json:"gateways"`
	// VNICs are this node's, and Peers the others in the vHub's table.
	VNICs []VNICStatus `json:"vnics"`
	Peers []VNICStatus `json:"peers"`
	Counters
}

// A State says what a gateway or a vNIC is doing.
type State string

// The states.
const (
	StateActive    State = "active"
	StateStandby   State = "standby"
	StateInUse     State = "in use"
	StateLost      State = "lost"
	StateLoggedIn  State = "logged in"
	StateLoggingIn State = "logging in"
	StateRefused   State = "refused"
	StateLingering State = "lingering"
)

// A KnownGateway is one that an instance has heard.
type KnownGateway struct {
	GUID    ib.GUID `json:"guid"`
	Name    string  `json:"name"`
	LID     ib.LID  `json:"lid"`
	State   State   `json:"state"`
	Problem string  `json:"problem,omitempty"`
}

// VNICStatus describes one MAC of a vHub.
type VNICStatus struct {
	MAC     ether.MAC `json:"mac"`
	Name    string    `json:"name,omitempty"`
	LID     ib.LID    `json:"lid"`
	QPN     ib.QPN    `json:"qpn"`
	State   State     `json:"state"`
	Problem string    `json:"problem,omitempty"`
}

// GatewayStatus describes a gateway at one moment.
type GatewayStatus struct {
	State   State        `json:"state"`
	VNICs   []VNICStatus `json:"vnics"`
	Refused uint64       `json:"refusedLogins"`
	Counters
}

func (s *station) counters() Counters {
	var drops [dropReasons]uint64
	c := Counters{Drops: make(map[string]uint64)}
	for qp, w := range s.queuePairs {
		w.Call(func() {
			drops[dropSendStalled] += qp.Stalled
			drops[dropNoBuffer] += qp.Starved
			drops[dropSendFailed] += qp.Lost
		})
	}
	for _, l := range s.lanes {
		l.worker.Call(func() {
			c.Sent.Merge(l.sent)
			c.Received.Merge(l.received)
			if l.uplink != nil {
				l.uplink.CountDrops(c.Drops)
			}
		})
	}
	for reason := notDropped + 1; reason < dropReasons; reason++ {
		c.Drops[dropNames[reason]] += drops[reason] + s.drops[reason].Load()
	}
	return c
}

// Status describes the instance now.
func (in *Instance) Status() Status {
	s := Status{QPN: in.data().QP.Number(), MTU: in.MTU(), Counters: in.counters()}
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, g := range in.discovery.gateways {
		s.Gateways = append(s.Gateways, in.gatewayStatus(g))
	}
	slices.SortFunc(s.Gateways, func(a, b KnownGateway) int { return cmp.Compare(a.GUID, b.GUID) })
	for _, v := range in.vnics {
		status := VNICStatus{MAC: v.mac, Name: v.name(), LID: in.lid, QPN: s.QPN, State: StateLoggingIn}
		if v.mac == in.nodeMAC {
			status.Name = "node"
		}
		if v.refusal != nil {
			status.State, status.Problem = StateRefused, v.refusal.Error()
		} else if in.isListed(v) {
			status.State = StateLoggedIn
		}
		s.VNICs = append(s.VNICs, status)
	}
	if in.hub != nil {
		for mac, e := range in.hub.table.vnics {
			status := VNICStatus{MAC: mac, LID: e.LID, QPN: e.QPN, State: StateLoggedIn}
			if e.lingers || in.session == nil {
				status.State = StateLingering
			}
			if in.vnics[mac] == nil {
				s.Peers = append(s.Peers, status)
			}
		}
	}
	sortByMAC(s.VNICs)
	sortByMAC(s.Peers)
	return s
}

func (in *Instance) gatewayStatus(g *gateway) KnownGateway {
	status := KnownGateway{GUID: g.address.GUID, Name: g.SystemName, LID: g.lid, State: StateStandby}
	switch s := in.session; {
	case s != nil && s.gateway == g && s.hadTable:
		status.State = StateInUse
	case g.failure != nil && (g.available || !g.heard.After(g.failedAt)):
		status.State, status.Problem = StateLost, g.failure.Error()
	case g.available:
		status.State = StateActive
	}
	return status
}

// Status describes the gateway now.
func (g *Gateway) Status() GatewayStatus {
	s := GatewayStatus{State: StateStandby, Counters: g.counters()}
	g.mu.Lock()
	defer g.mu.Unlock()
	if s.Refused = g.refused; g.active {
		s.State = StateActive
	}
	for mac, m := range g.members {
		s.VNICs = append(s.VNICs, VNICStatus{MAC: mac, Name: m.name, LID: m.LID, QPN: m.QPN, State: StateLoggedIn})
	}
	sortByMAC(s.VNICs)
	return s
}

func sortByMAC(vnics []VNICStatus) {
	slices.SortFunc(vnics, func(a, b VNICStatus) int { return bytes.Compare(a.MAC[:], b.MAC[:]) })
}
