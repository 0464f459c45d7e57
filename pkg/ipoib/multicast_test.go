package ipoib

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

const recordToExclude = 4

// report sends an IGMPv3 or MLDv2 report with one record, from a pod.
func (n *node) report(pod MAC, group netip.Addr, record byte) {
	message := append([]byte{igmpV3Report, 0, 0, 0, 0, 0, 0, 1, record, 0, 0, 0}, group.AsSlice()...)
	ip := ipHeader(n.ipv4, netip.MustParseAddr("224.0.0.22"), layers.IPProtocolIGMP)
	if group.Is6() {
		message[0], ip = mldV2Report, ipHeader(n.ipv6, netip.MustParseAddr("ff02::16"), layers.IPProtocolICMPv6)
	}
	frame := n.ipFrame(offload.Header{}, serialize(n.t, ip, gopacket.Payload(message)))
	copy(frame[sourceAt:], pod[:])
	n.uplinks[0].Put(frame)
}

func joinState(t *testing.T, fabric *fabrictest.Fabric, n *node, group netip.Addr) ib.JoinState {
	status, err := fabric.Status()
	must(t, err)
	for _, g := range status.Groups {
		if g.MGID == n.mgidOf(group) {
			return g.Members[n.guid]
		}
	}
	return 0
}

func TestGroupIsJoinedWhileAnyPodListens(t *testing.T) {
	fabric, a, b := startPair(t, nodeOptions{}, nodeOptions{workers: 2})
	for _, group := range []netip.Addr{netip.MustParseAddr("239.1.2.3"), netip.MustParseAddr("ff05::1:3")} {
		second := RandomMAC()
		b.report(b.mac, group, recordToExclude)
		b.report(second, group, recordToExclude)
		a.reaches(b, group)
		if state := joinState(t, fabric, a, group); state != ib.JoinSendOnlyFull {
			t.Errorf("the sender's join state is %v", state)
		}

		b.report(b.mac, group, recordToInclude)
		token := randomBytes(8)
		a.send(udpPacket(t, a.addr(group.BitLen()/48+4), group, 7, token))
		if frame := b.expect("multicast", endsWith(token)); MAC(frame[destinationAt:]) != multicastMAC(group) {
			t.Errorf("it went to %v", frame[destinationAt:sourceAt])
		}
		if b.next(50*time.Millisecond, endsWith(token)) != nil || a.next(time.Millisecond, endsWith(token)) != nil {
			t.Error("a packet was delivered twice, or came back to its own bridge")
		}

		b.Forget(second)
		eventually(t, "the group is left", func() bool { return joinState(t, fabric, b, group) == 0 })
	}
}

func TestRoutersGetGroupsThatDoNotExist(t *testing.T) {
	fabric, a, router := startPair(t, nodeOptions{}, nodeOptions{})
	group := netip.MustParseAddr("239.9.9.9")
	a.send(udpPacket(t, a.ipv4, group, 7, nil))
	a.awaitDrops(dropNoGroup, 1)
	router.report(router.mac, allRouters4, recordToExclude)
	a.reaches(router, group)
	if state := joinState(t, fabric, a, group); state != 0 {
		t.Errorf("sending created the group, with join state %v", state)
	}
}

func TestPromiscuousHearsGroupsWithoutKeepingThem(t *testing.T) {
	fabric, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	group := netip.MustParseAddr("239.1.1.1")
	must(t, b.SetPromiscuous(true))
	a.report(a.mac, group, recordToExclude)
	a.reaches(b, group)
	if state := joinState(t, fabric, b, group); state != ib.JoinNonMember {
		t.Errorf("the listener's join state is %v", state)
	}
	must(t, b.SetPromiscuous(false))
	eventually(t, "the group is left", func() bool { return joinState(t, fabric, b, group) == 0 })
}

func TestPodPastItsGroupLimitLeavesRoomForOthers(t *testing.T) {
	_, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	greedy := RandomMAC()
	for group, n := netip.MustParseAddr("239.2.0.0"), 0; n < maxGroupsPerPod+10; group, n = group.Next(), n+1 {
		b.report(greedy, group, recordToExclude)
	}
	b.awaitDrops(dropTableFull, 10)
	group := netip.MustParseAddr("239.3.0.1")
	b.report(b.mac, group, recordToExclude)
	a.reaches(b, group)
}

func TestOldVersionLeaveIsConfirmedByAQuery(t *testing.T) {
	fabric, _, b := startPair(t, nodeOptions{}, nodeOptions{})
	isQuery := func(frame []byte) bool { return slices.Equal(frame[etherTypeAt:payloadAt+1], []byte{8, 0, 0x46}) }
	b.expect("the first query", isQuery)
	group := netip.MustParseAddr("239.4.0.1")
	say := func(kind byte) {
		b.send(serialize(t, ipHeader(b.ipv4, allRouters4, layers.IPProtocolIGMP), gopacket.Payload(append([]byte{kind, 0, 0, 0}, group.AsSlice()...))))
	}
	say(igmpV2Report)
	eventually(t, "the group is joined", func() bool { return joinState(t, fabric, b, group) == ib.JoinFull })
	say(igmpLeave)
	b.expect("a query", isQuery)
	eventually(t, "the group is left", func() bool { return joinState(t, fabric, b, group) == 0 })
}
