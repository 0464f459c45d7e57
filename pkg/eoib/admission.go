package eoib

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// tablesPerPeriod bounds what one small request after another can cost.
const tablesPerPeriod = 4

// A member is a vNIC that a gateway has admitted. Everything here needs the station's lock.
type member struct {
	fip.Entry
	guid    ib.GUID
	control ib.QPN
	name    string

	silent int // periods since its last keepalive
	tables int // sent in this period
}

// A pendingLogin waits for the subnet administrator. Anyone may have sent it, so it must
// not stand in the way of another port's.
type pendingLogin struct {
	lid ib.LID
	mac ether.MAC
}

func (g *Gateway) pendingFrom(lid ib.LID) (count int) {
	for _, login := range g.pending {
		if login.lid == lid {
			count++
		}
	}
	return count
}

func (g *Gateway) takeLogin(l letter) {
	v := &l.VNIC
	if !v.OwnMAC {
		v.MAC = derivedMAC(l.Address.GUID, g.config.PKey, fmt.Sprint(v.ID))
	}
	login := pendingLogin{l.from.lid, v.MAC}
	switch {
	case v.VLAN != 0 || !v.MAC.IsStation() || !(endpoint{l.from.lid, l.Address.QPN}).isUsable():
		g.answer(l, fip.Unsupported)
	case slices.Contains(g.pending, login): // a repetition
	case len(g.pending) >= maxPendingLogins || g.pendingFrom(login.lid) >= maxPendingLogins/2:
		g.drop(dropControlBehind)
	default:
		g.pending = append(g.pending, login)
		g.tasks.Go(func() {
			path, err := g.findPath(l.Address.GUID, l.from.lid)
			g.change(func() {
				g.pending = slices.DeleteFunc(g.pending, func(p pendingLogin) bool { return p == login })
				g.finishLogin(l, path, err)
			})
		})
	}
}

func (g *Gateway) finishLogin(l letter, path subnet.Path, err error) {
	old := g.members[l.VNIC.MAC]
	switch {
	case !g.active:
		g.drop(dropStandby)
	case errors.Is(err, subnet.ErrNoPath):
		g.answer(l, fip.UnknownHost)
	case err != nil: // the host asks again
		g.drop(dropNoPath)
	case old != nil && old.guid != l.Address.GUID || l.VNIC.MAC == g.mac:
		g.answer(l, fip.Rejected)
	case old == nil && len(g.members) >= maxHubVNICs:
		g.answer(l, fip.NoResources)
	default:
		m := &member{
			Valid: true, MAC: l.VNIC.MAC, QPN: l.Address.QPN, SL: path.Address.SL, LID: l.from.lid,
			guid: l.Address.GUID, control: l.VNIC.ControlQPN, name: l.VNIC.Name,
		}
		g.members[m.MAC] = m
		g.acks = append(g.acks, l)
		if old == nil || old.Entry != m.Entry {
			g.changes = append(g.changes, m.Entry)
			g.tellUplink(presenceFrame(m.MAC))
		}
	}
}

func (g *Gateway) remove(m *member) {
	delete(g.members, m.MAC)
	m.Valid = false
	g.changes = append(g.changes, m.Entry)
}

// publishChanges tells the lanes, and then the hosts, what has happened to the table.
func (g *Gateway) publishChanges() {
	if len(g.changes) > 0 {
		g.view.Store(g.describe())
	}
	for _, l := range g.acks {
		g.answer(l, fip.Admitted)
	}
	for _, e := range g.changes {
		g.tusn++
		g.sendUpdate(e)
	}
	g.acks, g.changes = nil, nil
}

func (g *Gateway) answer(login letter, syndrome fip.Syndrome) {
	if syndrome != fip.Admitted {
		g.refused++
	}
	ack := fip.Message{Kind: fip.LoginAck, Address: g.address(g.data(), g.frames), VNIC: login.VNIC, PKey: g.config.PKey}
	v := &ack.VNIC
	v.MTU, v.Prefix, v.MACBits, v.Syndrome, v.ControlQPN = uint16(g.frames.mtu()), g.hub.prefix, g.hub.macBits, syndrome, g.control.QP.Number()
	// Other hosts log in from one queue pair, and await the answer on the one that solicited.
	to := login.from
	if solicitor, known := g.solicitors[to.lid]; known && !strings.HasPrefix(v.Name, vnicPrefix) {
		to.qpn = solicitor
	}
	g.admin.sendTo(to, g.advertise.known.Address.SL, ack)
}

// sendUpdate with the zero entry is a heartbeat.
func (g *Gateway) sendUpdate(e fip.Entry) {
	g.control.publish(g.updates, fip.Message{Kind: fip.Update, Hub: g.hub.id, TUSN: g.tusn, EthernetUp: true, Entries: []fip.Entry{e}})
}

// hearMember takes a keepalive or a logout, from the queue pair that the login named.
func (g *Gateway) hearMember(l letter) {
	m := g.members[l.VNIC.MAC]
	if m == nil || l.Hub != g.hub.id || l.from != (endpoint{m.LID, m.control}) {
		g.drop(dropControlStray)
		return
	}
	m.silent = 0
	switch {
	case l.Kind == fip.Logout:
		g.remove(m)
	case l.WantsTable && m.tables >= tablesPerPeriod:
		g.drop(dropControlBehind)
	case l.WantsTable:
		m.tables++
		g.sendTable(l.from, m.SL)
	}
}

func (g *Gateway) sendTable(to endpoint, sl ib.SL) {
	g.publishChanges()
	own := g.address(g.data(), g.frames)
	entries := []fip.Entry{{Valid: true, Type: fip.EntryGateway, MAC: g.mac, QPN: own.QPN, SL: own.SL, LID: own.LID}}
	for _, m := range g.members {
		entries = append(entries, m.Entry)
	}
	for _, fragment := range fip.Fragments(g.hub.id, g.tusn, entries) {
		g.control.sendTo(to, sl, fragment)
	}
}

func (g *Gateway) ageMembers() {
	for _, m := range g.members {
		m.tables = 0
		if m.silent++; m.silent > expiryPeriods {
			g.remove(m)
		}
	}
}
