package eoib

import (
	"errors"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

const (
	solicitPeriod = time.Second
	// A gateway's periods are taken within these bounds.
	minPeriod, maxPeriod = 10 * time.Millisecond, time.Minute
	// A gateway is asked by unicast every so many of its advertise periods, and is
	// forgotten after so many in silence.
	solicitAfter, forgetAfter = 2, 5
)

// discovery is what a host knows of gateways. Everything here needs the station's lock.
type discovery struct {
	solicit, advertise *group
	solicitAt          time.Time
	gateways           map[endpoint]*gateway
}

// A gateway is one that has advertised itself.
type gateway struct {
	endpoint
	fip.Gateway
	address   fip.Address
	available bool
	// Anyone may advertise, so a gateway is used only once it is known to be in the partition.
	vouched, checking bool

	heard, solicitAt time.Time
	// After a failure, it is left alone until retryAt, and others are preferred.
	failure           error
	failedAt, retryAt time.Time
}

func (g *gateway) String() string { return g.address.GUID.String() }

func (in *Instance) startDiscovery() {
	in.discovery = discovery{
		solicit:   in.keep(discoveryGroup(fip.SolicitMGID, false), nil),
		advertise: in.keep(discoveryGroup(fip.AdvertiseMGID, false), in.admin.Datagrams),
		gateways:  make(map[endpoint]*gateway),
	}
}

// discover solicits, and ages the table of gateways.
func (in *Instance) discover(now time.Time) {
	d := &in.discovery
	solicitation := fip.Message{Kind: fip.Solicit, Address: fip.Address{QPN: in.admin.QP.Number(), LID: in.lid, GUID: in.guid}}
	if in.session == nil && d.solicit.err == nil && !now.Before(d.solicitAt) {
		d.solicitAt = now.Add(solicitPeriod)
		in.admin.publish(d.solicit, solicitation)
	}
	for at, g := range d.gateways {
		if inUse := in.session != nil && in.session.gateway == g; !inUse && !g.checking && now.Sub(g.heard) > forgetAfter*g.AdvertisePeriod {
			delete(d.gateways, at)
			continue
		}
		if g.available && !g.vouched && !g.checking && !now.Before(g.retryAt) {
			in.checkGateway(g)
		}
		if !now.Before(g.solicitAt) {
			g.solicitAt = now.Add(solicitAfter * g.AdvertisePeriod)
			in.admin.sendTo(g.endpoint, g.address.SL, solicitation)
		}
	}
}

func (in *Instance) checkGateway(g *gateway) {
	g.checking = true
	guid := g.address.GUID
	in.tasks.Go(func() {
		_, err := in.findPath(guid, g.lid)
		in.change(func() {
			g.checking, g.vouched, g.failure = false, err == nil, err
			if err != nil {
				g.failedAt = time.Now()
				g.retryAt = g.failedAt.Add(solicitPeriod)
			}
		})
	})
}

// hasRoom keeps one port from filling the table.
func (d *discovery) hasRoom(lid ib.LID) bool {
	atPort := 0
	for at := range d.gateways {
		if at.lid == lid {
			atPort++
		}
	}
	return atPort < maxPortGateways && len(d.gateways) < maxGateways
}

func (in *Instance) noteGateway(l letter, now time.Time) {
	// An advertisement has no P_Key, so ours put it in the port's name. Of other
	// gateways, only a login tells.
	if pkey, err := ib.ParsePKey(l.Gateway.PortName); err == nil && pkey != in.config.PKey {
		return
	}
	d, at := &in.discovery, endpoint{l.from.lid, l.Address.QPN}
	g := d.gateways[at]
	if g == nil {
		if !d.hasRoom(at.lid) {
			in.drop(dropTableFull)
			return
		}
		g = &gateway{endpoint: at}
		d.gateways[at] = g
	}
	g.Gateway, g.address, g.available, g.heard = l.Gateway, l.Address, l.Available && l.Gateway.HostVNICs, now
	for _, period := range []*time.Duration{&g.AdvertisePeriod, &g.HeartbeatPeriod, &g.KeepalivePeriod} {
		*period = min(max(*period, minPeriod), maxPeriod)
	}
	if s := in.session; s != nil && s.gateway == g && !g.available {
		in.endSession(errors.New("it has stood down"), now)
	}
}

// chooseGateway returns the available one whose last failure is the oldest, if any.
func (in *Instance) chooseGateway(now time.Time) (best *gateway) {
	for _, g := range in.discovery.gateways {
		if g.available && g.vouched && !now.Before(g.retryAt) && (best == nil || g.retryAt.Before(best.retryAt)) {
			best = g
		}
	}
	return best
}

func (in *Instance) whyNoGateway() error {
	d := &in.discovery
	for _, g := range d.gateways {
		if g.failure != nil {
			return fmt.Errorf("cannot use the EoIB gateway %s: %w", g, g.failure)
		}
	}
	if err := firstProblem(d.solicit, d.advertise); err != nil && !errors.Is(err, subnet.ErrNoGroup) {
		return err
	}
	return fmt.Errorf("no EoIB gateway is active for partition %[1]s: start one with ib-agent run --eoib-gateway %[1]s", in.config.PKey)
}
