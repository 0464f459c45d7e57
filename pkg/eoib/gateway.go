package eoib

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	defaultPeriod = time.Second
	// In periods: how long a standby listens before it takes over, how often a vNIC sends
	// a keepalive, and how long it may fail to.
	listenPeriods, keepalivePeriods, expiryPeriods = 3, 2, 10

	// electionGroup is a group of our own, where a vHub's gateways advertise to each other.
	// It is in the vHub's partition, so that no outsider has a vote.
	electionGroup fip.GroupType = 0x7f
)

// GatewayConfig describes a gateway.
type GatewayConfig struct {
	Config
	// Name is what hosts show for it.
	Name string
	// Period is the time between advertisements and between heartbeats. It defaults to
	// a second, and must be the same for all of a vHub's gateways.
	Period time.Duration
}

// A Gateway keeps the table of one partition's vHub and bridges it to an Ethernet, or
// stands by for another that does. Its methods may be called from any goroutine until Close.
type Gateway struct {
	station
	name   string
	period time.Duration
	hub    hubName
	mac    ether.MAC

	// Guarded by the station's lock.
	solicit, advertise, election, frames, updates, tables *group

	active bool
	beatAt time.Time
	quiet  int // periods since a gateway with a better right was heard

	tusn       uint32
	members    map[ether.MAC]*member
	acks       []letter // with changes, what publishChanges has yet to send
	changes    []fip.Entry
	pending    []pendingLogin
	solicitors map[ib.LID]ib.QPN
	refused    uint64
}

// hubOf names a partition's vHub. All its gateways arrive at the same groups, so hosts
// stay in them when one takes over from another.
func hubOf(pkey ib.PKey) (hub hubName, portID uint16) {
	portID = uint16(pkey) & 0xfff
	return hubName{id: fip.NewHubID(portID, 0), prefix: fip.Prefix{0xff, 0x12, 0xe0, 0x1b, byte(pkey >> 12 << 4)}}, portID
}

// StartGateway starts a gateway, as a standby.
func StartGateway(e *datapath.Engine, config GatewayConfig) (*Gateway, error) {
	if len(config.Uplinks) > 1 { // hosts know the gateway's frames by their one queue pair
		return nil, fmt.Errorf("a gateway takes one uplink at most, not %d", len(config.Uplinks))
	}
	g := &Gateway{
		name: config.Name, period: cmp.Or(config.Period, defaultPeriod),
		members: make(map[ether.MAC]*member), solicitors: make(map[ib.LID]ib.QPN),
	}
	if err := g.open(e, config.Config, g, bridgedData); err != nil {
		return nil, err
	}
	pkey := g.config.PKey
	g.hub, _ = hubOf(pkey)
	g.mac = derivedMAC(g.guid, pkey, "gateway")
	g.change(func() {
		g.solicit = g.keep(discoveryGroup(fip.SolicitMGID, true), g.admin.Datagrams)
		g.advertise = g.keep(discoveryGroup(fip.AdvertiseMGID, true), nil)
		g.election = g.keep(g.hub.group(electionGroup, pkey, true), g.control.Datagrams)
		g.frames = g.keep(g.hub.group(fip.DataGroup, pkey, true), g.data())
		g.updates = g.keep(g.hub.group(fip.UpdateGroup, pkey, true), nil)
		g.tables = g.keep(g.hub.group(fip.TableGroup, pkey, true), nil)
	})
	g.run(g.period / 4)
	return g, nil
}

func (g *Gateway) handle(l letter, _ time.Time) {
	switch {
	case l.by == g.admin && l.Kind == fip.Solicit:
		g.solicitors[l.from.lid] = l.from.qpn
		answer := g.advertisement()
		answer.Solicited = true
		g.admin.sendTo(l.from, answer.Address.SL, answer)
	case l.by == g.control && l.Kind == fip.Advertise:
		g.hearRival(l)
	case l.by == g.admin && l.Kind == fip.Login && g.active:
		g.takeLogin(l)
	case l.by == g.control && (l.Kind == fip.Keepalive || l.Kind == fip.Logout):
		g.hearMember(l)
	default:
		g.drop(dropControlStray)
	}
}

// hearRival applies the election's rule: an active gateway stays so, and between equals
// the lower GUID wins.
func (g *Gateway) hearRival(l letter) {
	ranksFirst := cmp.Or(cmp.Compare(l.Address.GUID, g.guid), cmp.Compare(l.Address.QPN, g.admin.QP.Number())) < 0
	if l.Available && (ranksFirst || !g.active) || ranksFirst && !g.active {
		g.quiet = 0
		g.setActive(false)
	}
}

func (g *Gateway) setActive(active bool) {
	if g.active == active {
		return
	}
	g.active, g.tusn = active, rand.Uint32()
	clear(g.members)
	g.acks, g.changes = nil, nil
	g.viewDue.Store(true)
	g.log.WithField("active", active).Info("The EoIB gateway changes its role")
	g.advertiseToAll()
}

func (g *Gateway) step(now time.Time) error {
	g.publishChanges()
	unfit := cmp.Or(g.portFault, g.checkMembership())
	if unfit != nil {
		g.quiet = 0
		g.setActive(false)
		return unfit
	}
	// Time is counted in periods in which the gateway could hear, so that neither a
	// stalled process nor a restart of the SM looks like the silence of others.
	if err := firstProblem(g.solicit, g.advertise, g.election, g.frames, g.updates, g.tables); err != nil {
		g.quiet = 0
		return err
	}
	if now.Before(g.beatAt) {
		return nil
	}
	g.beatAt = now.Add(g.period * 7 / 8) // the next tick but three, however they jitter
	if g.quiet++; g.quiet > listenPeriods && !g.active {
		g.setActive(true)
		return nil
	}
	g.advertiseToAll()
	if g.active {
		g.ageMembers()
		g.publishChanges()
		g.sendUpdate(fip.Entry{})
	}
	return nil
}

// checkMembership refuses to serve from a port that limited members could not reach.
func (g *Gateway) checkMembership() error {
	for _, pkey := range []ib.PKey{ib.DefaultPKey, g.config.PKey} {
		if _, entry, _ := g.engine.Port.Info().FindPKey(pkey); !entry.IsFull() {
			return fmt.Errorf("an EoIB gateway must be a full member of partition %s: write %s=full on its line in the subnet manager's partitions.conf", pkey, g.guid)
		}
	}
	return nil
}

func (g *Gateway) address(qp *datapath.Datagrams, in *group) fip.Address {
	_, portID := hubOf(g.config.PKey)
	return fip.Address{QPN: qp.QP.Number(), SL: in.known.Address.SL, PortID: portID, LID: g.lid, GUID: g.guid}
}

func (g *Gateway) advertisement() fip.Message {
	return fip.Message{Kind: fip.Advertise, Available: g.active, Address: g.address(g.admin.Datagrams, g.advertise), Gateway: fip.Gateway{
		HostVNICs: true, VNICs: maxHubVNICs, SystemGUID: g.guid, SystemName: g.name, PortName: g.config.PKey.String(),
		AdvertisePeriod: g.period, HeartbeatPeriod: g.period, KeepalivePeriod: keepalivePeriods * g.period,
	}}
}

func (g *Gateway) advertiseToAll() {
	g.admin.publish(g.advertise, g.advertisement())
	g.control.publish(g.election, g.advertisement())
}

func (g *Gateway) farewell() { g.setActive(false) }

func (g *Gateway) describe() *view {
	v := &view{lid: g.lid, active: g.active, mtu: g.frames.mtu(), group: g.groupTarget(g.frames), ways: make(map[ether.MAC]way, len(g.members))}
	for mac, m := range g.members {
		v.ways[mac] = g.wayTo(m.Entry)
	}
	return v
}

// route takes a frame from the Ethernet.
func (g *Gateway) route(v *view, destination, source ether.MAC) (to datapath.Target, reason dropReason) {
	_, fromVNIC := v.ways[source]
	way, toVNIC := v.ways[destination]
	switch {
	case !v.active:
		return to, dropStandby
	case fromVNIC:
		return to, dropLooped
	case isLinkLocal(destination):
		return to, dropLinkLocal
	case destination.IsGroup():
		return v.group, notDropped
	case !toVNIC:
		return to, dropNoVNIC
	}
	return way.Target, notDropped
}

// admit takes a frame for the Ethernet. Nothing goes from vNIC to vNIC by way of the
// gateway, which would let limited members reach each other.
func (g *Gateway) admit(v *view, frame []byte, from origin) dropReason {
	_, toVNIC := v.ways[destinationOf(frame)]
	switch {
	case !v.active:
		return dropStandby
	case from.bridged:
		return dropLooped
	case v.ways[sourceOf(frame)].lid != from.lid:
		return dropUnknownSource
	case isLinkLocal(destinationOf(frame)):
		return dropLinkLocal
	case toVNIC || len(g.config.Uplinks) == 0:
		return dropNotForEthernet
	}
	return notDropped
}
