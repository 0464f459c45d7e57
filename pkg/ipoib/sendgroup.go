package ipoib

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// absentGroupIdle is how long the lane remembers that a group does not exist.
const absentGroupIdle = 2 * time.Second

var (
	allRouters4 = netip.MustParseAddr("224.0.0.2")
	allRouters6 = netip.MustParseAddr("ff02::2")
)

// A sendGroup is a multicast group that the lane sends to, as a send-only member.
type sendGroup struct {
	destination
	lane       *lane
	membership *subnet.Membership // touched only off the worker
	absent     bool
}

// sendMulticast maps the group from the IP header: a MAC holds too few of its bits.
func (l *lane) sendMulticast(p *packet) {
	mgid := l.link.broadcast.MGID
	if p.etherType() != typeARP {
		if _, group := ipAddresses(p.payload()); group.IsMulticast() {
			mgid = ib.IPMulticastMGID(mgid, group)
		}
	}
	l.sendToGroup(mgid, p)
}

func (l *lane) sendToGroup(mgid ib.GID, p *packet) {
	g := l.groups[mgid]
	if g == nil {
		if mgid != l.link.broadcast.MGID && !l.mayLookUpGroup(p.source()) {
			return
		}
		g = &sendGroup{lane: l}
		g.destination = destination{locator: g, address: LinkAddr{QPN: ib.MulticastQPN, GID: mgid}}
		l.groups[mgid] = g
		l.sweepSoon()
	} else if g.absent && l.worker.Now() >= g.retryAt && !g.locating && !l.budgetOf(p.source()).lookups.Allow() {
		g.retryAt = l.worker.Now() + locateRetry
	}
	l.sendTo(&g.destination, p)
}

func (l *lane) mayLookUpGroup(pod MAC) bool {
	if pod == agentMAC {
		return true
	}
	if len(l.groups) >= maxSendGroups {
		l.drop(dropTableFull)
		return false
	}
	return l.spend(l.budgetOf(pod).lookups)
}

func (g *sendGroup) locate(ctx context.Context) (hermon.Address, error) {
	l := g.lane
	broadcast := l.in.link.Load().broadcast
	if g.address.GID == broadcast.MGID {
		return broadcast.Address, nil
	}
	if g.membership == nil {
		var err error
		g.membership, err = l.in.engine.Subnet.Join(ctx, broadcast, g.address.GID, subnet.RoleSendOnly, func() { l.do(g.doubt) })
		if err != nil {
			return hermon.Address{}, err
		}
	}
	group, _ := g.membership.Group()
	return group.Address, nil
}

func (g *sendGroup) located(err error, _ bool) { g.absent = errors.Is(err, subnet.ErrNoGroup) }

// undeliverable gives routers the packets of a group that has no member on the
// link but may have some beyond it (RFC 4391, section 10).
func (g *sendGroup) undeliverable(p *packet) {
	if g.absent {
		if _, group := ipAddresses(p.payload()); !group.IsLinkLocalMulticast() && !group.IsInterfaceLocalMulticast() {
			routers := allRouters6
			if group.Is4() {
				routers = allRouters4
			}
			if mgid := ib.IPMulticastMGID(g.lane.link.broadcast.MGID, routers); mgid != g.address.GID {
				g.lane.sendToGroup(mgid, p)
				return
			}
		}
	}
	g.lane.drop(dropNoGroup)
}

func (g *sendGroup) release() {
	if g.membership != nil {
		g.membership.Leave()
	}
}

func (l *lane) doubtGroup(mgid ib.GID) {
	if g := l.groups[mgid]; g != nil {
		g.doubt()
	}
}

// sweepGroups returns how many groups will expire.
func (l *lane) sweepGroups() (expiring int) {
	for mgid, g := range l.groups {
		if mgid == l.link.broadcast.MGID {
			continue
		}
		if idle := l.worker.Now() - g.lastUsed; idle > sendGroupIdle || g.absent && idle > absentGroupIdle {
			l.forgetGroup(mgid)
		}
		expiring++
	}
	return expiring
}

func (l *lane) forgetGroup(mgid ib.GID) {
	if g := l.groups[mgid]; g != nil {
		l.retire(&g.destination)
		delete(l.groups, mgid)
	}
}

func (l *lane) doubtAbsentGroup(mgid ib.GID) {
	if g := l.groups[mgid]; g != nil && g.absent {
		g.doubt()
	}
}
