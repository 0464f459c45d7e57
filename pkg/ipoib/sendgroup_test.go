package ipoib

import (
	"net/netip"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// ageGroup makes it seem that nothing was sent to a group for too long.
func (l *lane) ageGroup(group netip.Addr) *sendGroup {
	g := l.groups[l.in.mgidOf(group)]
	g.lastUsed -= sendGroupIdle + time.Second
	return g
}

func TestSenderExpiresAndIsPromoted(t *testing.T) {
	f, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	group := netip.MustParseAddr("239.5.0.1")
	b.report(b.mac, group, recordToExclude)
	expireTo := func(want ib.JoinState) {
		// A datagram that was repeated may still be on its way, and would renew the group.
		eventually(t, "the idle sender has left", func() bool {
			a.callLanes(func(l *lane) {
				if l.groups[a.mgidOf(group)] != nil {
					l.ageGroup(group)
				}
			})
			return joinState(t, f, a, group) == want
		})
	}
	a.reaches(b, group)
	expireTo(0)

	a.reaches(b, group)
	a.report(a.mac, group, recordToExclude)
	eventually(t, "the sender receives too", func() bool { return joinState(t, f, a, group) == ib.JoinFull|ib.JoinSendOnlyFull })
	expireTo(ib.JoinFull)
	b.reaches(a, group)
}

func TestSenderLeavesOnlyAfterItsPendingSends(t *testing.T) {
	const delay = 300 * time.Millisecond
	f, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	group, token := netip.MustParseAddr("239.5.0.2"), randomBytes(8)
	last := udpPacket(t, a.ipv4, group, 7, token)
	b.report(b.mac, group, recordToExclude)
	a.reaches(b, group)
	must(t, f.Impair(0, delay))
	eventually(t, "the card delays sends", func() bool {
		probe, sent := randomBytes(8), time.Now()
		a.send(udpPacket(t, a.ipv4, group, 7, probe))
		b.expect("a probe", endsWith(probe))
		return time.Since(sent) >= delay
	})

	var g *sendGroup
	sent := time.Now()
	a.callLanes(func(l *lane) {
		l.compose(multicastMAC(group), a.mac, typeIPv4, last, l.route)
		g = l.ageGroup(group)
		l.sweepGroups()
	})
	eventually(t, "the sender has left", func() bool {
		_, held := g.membership.Group()
		return !held
	})
	if waited := time.Since(sent); waited < delay {
		t.Errorf("it left after %v, with a send that takes %v", waited, delay)
	}
	b.expect("the last packet", endsWith(token))
	must(t, f.Impair(0, 0))
}
