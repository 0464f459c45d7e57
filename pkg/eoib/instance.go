package eoib

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ether"
)

const hostTick = 250 * time.Millisecond

// An Instance is one partition's vNICs on one port. Its methods may be called from any
// goroutine until Close.
type Instance struct {
	station
	// nodeMAC is a vNIC of the instance's own. Its login finds the vHub before there is
	// a pod, and probes for addresses come from it.
	nodeMAC ether.MAC
	onLease func(Lease)
	claims  claims

	// Guarded by the station's lock.
	discovery discovery
	session   *session // nil without a gateway
	hub       *hub     // outlives sessions, so that frames flow while the gateway is away
	vnics     map[ether.MAC]*vnic
	lastID    uint16
}

// Start starts to look for a gateway, and does not wait for one. onLease, if set, is told
// of what DHCP servers behind the gateway grant to vNICs. It must not block.
func Start(e *datapath.Engine, config Config, onLease func(Lease)) (*Instance, error) {
	if len(config.Uplinks) == 0 || len(config.Uplinks) > datapath.MaxWorkers {
		return nil, fmt.Errorf("an instance takes 1 to %d uplinks, not %d", datapath.MaxWorkers, len(config.Uplinks))
	}
	in := &Instance{onLease: onLease, vnics: make(map[ether.MAC]*vnic)}
	in.claims.init()
	if err := in.open(e, config, in, plainData); err != nil {
		return nil, err
	}
	in.nodeMAC = derivedMAC(in.guid, in.config.PKey, "node")
	in.change(func() {
		in.startDiscovery()
		in.addVNIC(in.nodeMAC)
	})
	in.run(hostTick)
	return in, nil
}

// AwaitHealth returns once Health is nil, or with its error when ctx ends.
func (in *Instance) AwaitHealth(ctx context.Context) error { return in.await(ctx, in.Health) }

// MTU returns the largest payload of a frame, or zero until the vHub is known.
func (in *Instance) MTU() int { return in.view.Load().mtu }

func (in *Instance) handle(l letter, now time.Time) {
	s := in.session
	fromGateway := s != nil && l.from.lid == s.gateway.lid
	switch {
	case l.by == in.admin && l.Kind == fip.Advertise:
		in.noteGateway(l, now)
	case l.by == in.admin && l.Kind == fip.LoginAck && fromGateway:
		in.takeAck(l.Message, now)
	case l.by == in.control && fromGateway && s.isOpen() && l.Hub == in.hub.id && (l.Kind == fip.Table || l.Kind == fip.Update):
		in.follow(l.Message, now)
	default:
		in.drop(dropControlStray)
	}
}

func (in *Instance) step(now time.Time) error {
	in.discover(now)
	if s := in.session; s != nil && now.After(s.deadline) {
		in.endSession(errors.New("it has stopped answering"), now)
	}
	if in.session == nil && in.portFault == nil {
		in.beginSession(now)
	}
	if in.hub != nil && in.hub.table.expire(now) {
		in.viewDue.Store(true)
	}
	in.recheckRivals(now)
	s := in.session
	if s == nil {
		return in.whyNoGateway()
	}
	in.tendVNICs(now)
	if !s.isOpen() {
		return fmt.Errorf("logging in to the EoIB gateway %s", s.gateway)
	}
	if err := firstProblem(in.hub.groups()...); err != nil {
		return err
	}
	if in.askForTable(now); !s.hadTable {
		return fmt.Errorf("waiting for the table of the EoIB gateway %s", s.gateway)
	}
	return nil
}

func (in *Instance) farewell() {
	for _, v := range in.vnics {
		in.logOut(v)
	}
}

func (in *Instance) describe() *view {
	v := &view{lid: in.lid, local: make(map[ether.MAC]bool, len(in.vnics))}
	for mac := range in.vnics {
		v.local[mac] = true
	}
	if in.hub == nil {
		return v
	}
	v.mtu, v.group = in.hub.data.mtu(), in.groupTarget(in.hub.data)
	v.ways = make(map[ether.MAC]way, len(in.hub.table.vnics))
	for mac, e := range in.hub.table.vnics {
		v.ways[mac] = in.wayTo(e.Entry)
	}
	// Without a gateway the table may lack a vNIC, and flooding finds it.
	v.miss = v.group
	if s := in.session; s != nil && s.isOpen() {
		v.gateway, v.miss = endpoint{s.miss.LID, s.miss.QPN}, in.wayTo(s.miss).Target
	}
	return v
}

func (in *Instance) route(v *view, destination, _ ether.MAC) (datapath.Target, dropReason) {
	if destination.IsGroup() {
		return v.group, notDropped
	}
	if way, known := v.ways[destination]; known {
		return way.Target, notDropped
	}
	return v.miss, notDropped
}

func (in *Instance) admit(v *view, frame []byte, from origin) dropReason {
	switch destination := destinationOf(frame); {
	case !destination.IsGroup() && !v.local[destination]:
		return dropNoVNIC
	case v.local[sourceOf(frame)]:
		return dropLooped
	}
	if use, ok := addressUse(frame); ok {
		in.noteUse(use)
	} else if from.endpoint == v.gateway && in.onLease != nil {
		if lease, ok := parseLease(frame); ok && v.local[lease.MAC] {
			in.onLease(lease)
		}
	}
	return notDropped
}
