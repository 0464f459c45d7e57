package eoib

import (
	"errors"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
)

const (
	maxLoginWait  = 8 * time.Second
	loginAttempts = 4
	// foreignPause keeps a host from logging in to another partition's gateway all day.
	foreignPause = time.Minute
	// lingerPeriods is how long, in heartbeats, others have to log in to a new gateway.
	lingerPeriods = 15
)

// A session is a host's time with one gateway. Everything here needs the station's lock.
type session struct {
	gateway  *gateway
	deadline time.Time // for a sign that the gateway knows us

	// From the first acknowledgement.
	control endpoint
	miss    fip.Entry

	follower follower
	hadTable bool
	askAt    time.Time
}

func (s *session) isOpen() bool { return s.control != endpoint{} }

func (s *session) loginWait() time.Duration { return min(s.gateway.AdvertisePeriod, maxLoginWait) }

// A hub is a vHub as a host has it.
type hub struct {
	hubName
	data, updates, tables *group
	table                 table
}

func (h *hub) groups() []*group { return []*group{h.data, h.updates, h.tables} }

func (in *Instance) beginSession(now time.Time) {
	g := in.chooseGateway(now)
	if g == nil {
		return
	}
	in.session = &session{gateway: g}
	in.session.deadline = now.Add(loginAttempts * in.session.loginWait())
	for _, v := range in.vnics {
		v.admitted, v.loginAt, v.refusal = false, now, nil
	}
}

func (in *Instance) endSession(reason error, now time.Time) {
	s, g := in.session, in.session.gateway
	if s.hadTable {
		in.log.WithError(reason).WithField("gateway", g.String()).Warn("Lost the EoIB gateway; frames between pods keep flowing")
	}
	// It must advertise again before it is tried again.
	g.available, g.failure, g.failedAt, g.retryAt = false, reason, now, now.Add(s.loginWait())
	in.session = nil
	in.viewDue.Store(true)
}

var refusals = map[fip.Syndrome]error{
	fip.Rejected:    errors.New("the login was rejected, as it is when another port has the MAC"),
	fip.NoResources: errors.New("the vHub is full"),
	fip.NoAddresses: errors.New("the gateway is out of MACs"),
	fip.UnknownHost: errors.New("the gateway does not admit this port: make it a member of the partition in the subnet manager's partitions.conf"),
	fip.Unsupported: errors.New("the gateway does not support the login's parameters"),
}

func (in *Instance) takeAck(ack fip.Message, now time.Time) {
	s, v := in.session, in.vnics[ack.VNIC.MAC]
	if v == nil || v.id != ack.VNIC.ID {
		in.drop(dropControlStray)
		return
	}
	if ack.VNIC.Syndrome != fip.Admitted {
		if v.admitted, v.refusal = false, refusals[ack.VNIC.Syndrome]; v.refusal == nil {
			v.refusal = fmt.Errorf("the login failed with syndrome %d", ack.VNIC.Syndrome)
		}
		if v.mac == in.nodeMAC {
			in.endSession(v.refusal, now)
		}
		return
	}
	if !ack.PKey.SamePartition(in.config.PKey) {
		in.endSession(fmt.Errorf("its vHub is in partition %s", ack.PKey), now)
		s.gateway.retryAt = now.Add(foreignPause)
		return
	}
	if !s.isOpen() {
		in.openSession(ack)
	}
	v.admitted, v.refusal, v.keepaliveAt, v.announced = true, nil, now.Add(s.gateway.KeepalivePeriod), false
}

func (in *Instance) openSession(ack fip.Message) {
	s := in.session
	s.control = endpoint{s.gateway.lid, ack.VNIC.ControlQPN}
	s.miss = fip.Entry{QPN: ack.Address.QPN, SL: ack.Address.SL, LID: s.gateway.lid}
	in.viewDue.Store(true)

	name := hubName{fip.NewHubID(ack.Address.PortID, ack.VNIC.VLAN), ack.VNIC.Prefix, ack.VNIC.MACBits}
	old := in.hub
	if old != nil && old.hubName == name {
		return
	}
	in.hub = &hub{
		hubName: name,
		data:    in.keep(name.group(fip.DataGroup, in.config.PKey, false), in.data()),
		updates: in.keep(name.group(fip.UpdateGroup, in.config.PKey, false), in.control.Datagrams),
		tables:  in.keep(name.group(fip.TableGroup, in.config.PKey, false), in.control.Datagrams),
	}
	if old != nil {
		in.hub.table = old.table
		in.leave(old.groups()...)
	}
}

func (in *Instance) askForTable(now time.Time) {
	s, node := in.session, in.vnics[in.nodeMAC]
	if s.follower.current || !node.admitted || now.Before(s.askAt) {
		return
	}
	s.askAt = now.Add(s.gateway.HeartbeatPeriod / 2)
	request := in.identity(fip.Keepalive, node)
	request.WantsTable = true
	in.tellGateway(request)
}

func (in *Instance) tellGateway(m fip.Message) {
	in.control.sendTo(in.session.control, in.session.gateway.address.SL, m)
}

// follow takes a fragment of the table, or an update.
func (in *Instance) follow(m fip.Message, now time.Time) {
	s, t := in.session, &in.hub.table
	entries, isWhole := s.follower.take(m)
	in.drops[dropControlOutOfOrder].Add(s.follower.lost)
	s.follower.lost = 0
	if isWhole {
		var lingerUntil time.Time
		if !s.hadTable {
			lingerUntil = now.Add(lingerPeriods * s.gateway.HeartbeatPeriod)
			s.hadTable, s.gateway.failure = true, nil
			in.log.WithField("gateway", s.gateway.String()).Info("Logged in to an EoIB gateway")
		}
		t.clear(lingerUntil)
	}
	for _, e := range entries {
		switch {
		case e.Type == fip.EntryVNIC && !t.apply(e):
			in.drop(dropTableFull)
		case e.Valid && (e.Type == fip.EntryUnicastMiss || e.Type == fip.EntryGateway && s.miss.Type != fip.EntryUnicastMiss):
			s.miss = e
		}
	}
	if isWhole || len(entries) > 0 {
		in.viewDue.Store(true)
	}
	if s.follower.current {
		s.deadline = now.Add(silenceLimit(s.gateway.HeartbeatPeriod))
	}
}
