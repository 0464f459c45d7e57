package ipoib

import (
	"bytes"
	"errors"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

func (n *node) sendARP(to MAC, operation uint16, sender, target netip.Addr) {
	n.uplinks[0].Put(n.frame(to, offload.Header{}, typeARP, serialize(n.t, &layers.ARP{
		AddrType: layers.LinkTypeEthernet, Protocol: layers.EthernetTypeIPv4, Operation: operation,
		SourceHwAddress: n.mac[:], SourceProtAddress: sender.AsSlice(), DstHwAddress: make([]byte, 6), DstProtAddress: target.AsSlice(),
	})))
}

// expectARP returns the frame's destination and the sender's hardware address.
func (n *node) expectARP(operation uint16, sender, target netip.Addr) (to, senderMAC MAC) {
	n.t.Helper()
	var arp *layers.ARP
	frame := n.expect("ARP", func(frame []byte) bool {
		arp, _ = decode(frame).Layer(layers.LayerTypeARP).(*layers.ARP)
		return arp != nil && arp.Operation == operation && bytes.Equal(arp.SourceProtAddress, sender.AsSlice()) && bytes.Equal(arp.DstProtAddress, target.AsSlice())
	})
	return MAC(frame[destinationAt:]), MAC(arp.SourceHwAddress)
}

func startStrangers(t *testing.T) (a, b *node) {
	fabric := fabrictest.Start(t, testPartitions)
	return startNode(t, fabric, 1, nodeOptions{}), startNode(t, fabric, 2, nodeOptions{})
}

func TestARPIsTranslatedBothWays(t *testing.T) {
	a, b := startStrangers(t)
	a.sendARP(broadcastMAC, layers.ARPRequest, a.ipv4, b.ipv4)
	to, asker := b.expectARP(layers.ARPRequest, a.ipv4, b.ipv4)
	if to != b.mac || asker.String() != "02:1b:0a:00:00:01" {
		t.Errorf("the request went to %s from %s", to, asker)
	}
	b.sendARP(asker, layers.ARPReply, b.ipv4, a.ipv4)
	if to, holder := a.expectARP(layers.ARPReply, b.ipv4, a.ipv4); to != a.mac || holder.String() != "02:1b:0a:00:00:02" {
		t.Errorf("the reply went to %s from %s", to, holder)
	}
	a.reaches(b, b.ipv4)
	a.awaitDrops(dropOwnMulticast, 1)
}

func TestNDIsTranslatedBothWays(t *testing.T) {
	a, b := startStrangers(t)
	sendND := func(n *node, to netip.Addr, kind uint8, message layers.ICMPv6NeighborAdvertisement) {
		ip, icmp := ipHeader(n.ipv6, to, layers.IPProtocolICMPv6), &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(kind, 0)}
		must(t, icmp.SetNetworkLayerForChecksum(ip))
		n.send(serialize(t, ip, icmp, &message)) // a solicitation has the same layout
	}
	sendND(a, solicitedNode(b.ipv6), layers.ICMPv6TypeNeighborSolicitation, layers.ICMPv6NeighborAdvertisement{
		TargetAddress: b.ipv6.AsSlice(), Options: layers.ICMPv6Options{{Type: layers.ICMPv6OptSourceAddress, Data: a.mac[:]}},
	})
	frame := b.expect("solicitation", hasLayer(layers.LayerTypeICMPv6NeighborSolicitation))
	solicitation := decode(frame).Layer(layers.LayerTypeICMPv6NeighborSolicitation).(*layers.ICMPv6NeighborSolicitation)
	if len(solicitation.Options) != 1 || MAC(solicitation.Options[0].Data) != neighbourMAC(a.ipv6) || MAC(frame[destinationAt:]) != b.mac {
		t.Errorf("got %v", decode(frame))
	}
	sendND(b, a.ipv6, layers.ICMPv6TypeNeighborAdvertisement, layers.ICMPv6NeighborAdvertisement{
		Flags: flagSolicited, TargetAddress: b.ipv6.AsSlice(), Options: layers.ICMPv6Options{{Type: layers.ICMPv6OptTargetAddress, Data: b.mac[:]}},
	})
	a.expect("advertisement", func(frame []byte) bool {
		answer, _ := decode(frame).Layer(layers.LayerTypeICMPv6NeighborAdvertisement).(*layers.ICMPv6NeighborAdvertisement)
		return answer != nil && answer.Solicited() && MAC(answer.Options[0].Data) == neighbourMAC(b.ipv6)
	})
	a.reaches(b, b.ipv6)
}

// After a restart the pod's cache is full and the instance's is empty.
func TestFirstPacketWaitsForItsNeighbour(t *testing.T) {
	a, b := startStrangers(t)
	for _, routed := range []netip.Addr{netip.MustParseAddr("10.0.2.7"), netip.MustParseAddr("fd00:2::7")} {
		b.AssignRouted(routed, b.mac) // so that the instance answers for it
		must(t, b.AwaitGroups(t.Context(), b.mac))
		token := randomBytes(8)
		a.send(udpPacket(t, a.addr(routed.BitLen()/48+4), routed, 7, token))
		if frame := b.expect("datagram", endsWith(token)); MAC(frame[destinationAt:]) != b.mac {
			t.Errorf("it went to %s", net.HardwareAddr(frame[destinationAt:sourceAt]))
		}
	}
	a.send(udpPacket(t, a.ipv4, netip.MustParseAddr("10.0.0.99"), 7, nil))
	a.awaitDrops(dropNoNeighbour, 1)
}

func TestGatewayIsFoundFromItsMAC(t *testing.T) {
	a, b := startStrangers(t)
	gateway, beyond, token := netip.MustParseAddr("fd00:2::1"), netip.MustParseAddr("2001:db8::1"), randomBytes(8)
	b.AssignRouted(gateway, b.mac)
	b.SetRouter(b.mac)
	must(t, b.AwaitGroups(t.Context(), b.mac))
	a.ExpectNextHops(gateway)
	a.uplinks[0].Put(a.frame(neighbourMAC(gateway), offload.Header{}, typeIPv6, udpPacket(t, a.ipv6, beyond, 7, token)))
	b.expect("datagram", endsWith(token))
}

func TestClaimFindsTheHolder(t *testing.T) {
	a, b := startStrangers(t)
	for _, addr := range []netip.Addr{b.ipv4, b.ipv6} {
		var conflict *ConflictError
		if err := a.Claim(t.Context(), addr, patience); !errors.As(err, &conflict) || !strings.Contains(err.Error(), b.guid.String()) {
			t.Errorf("claiming %s gave %v", addr, err)
		}
		must(t, a.Claim(t.Context(), addr.Next(), 20*time.Millisecond))
		if err := b.Claim(t.Context(), addr.Next(), patience); !errors.As(err, &conflict) || conflict.Holder.GID.GUID() != a.guid {
			t.Errorf("claiming the spare %s gave %v", addr.Next(), err)
		}
	}
}

func TestOneOfTwoSimultaneousClaimsWins(t *testing.T) {
	a, b := startStrangers(t)
	for _, addr := range []netip.Addr{netip.MustParseAddr("10.0.0.50"), netip.MustParseAddr("fd00::50")} {
		results := make(chan error)
		for _, n := range []*node{a, b} {
			go func() { results <- n.Claim(t.Context(), addr, time.Second) }()
		}
		if first, second := <-results, <-results; (first == nil) == (second == nil) {
			t.Errorf("claims of %s gave %v and %v", addr, first, second)
		}
	}
}

func TestLaterConflictShowsOnBothSidesWhileItLasts(t *testing.T) {
	a, b := startStrangers(t)
	for _, addr := range []netip.Addr{a.ipv4, a.ipv6} {
		b.Assign(addr, b.mac)
		eventually(t, "both see the conflict", func() bool { return a.Conflict(addr) != nil && b.Conflict(addr) != nil })
	}
	if conflicts := a.Status().Conflicts; len(conflicts) != 2 {
		t.Errorf("status has %v", conflicts)
	}
	b.Release(a.ipv4)
	eventually(t, "the conflict is over", func() bool { return a.Conflict(a.ipv4) == nil })
	if a.Conflict(a.ipv6) == nil {
		t.Error("a conflict that lasts was forgotten")
	}
}

func TestAllowedAddressMoves(t *testing.T) {
	fabric, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	c := startNode(t, fabric, 3, nodeOptions{})
	virtual := netip.MustParseAddr("10.0.9.9")
	for _, holder := range []*node{b, c} {
		holder.Allow(holder.mac, []netip.Prefix{netip.MustParsePrefix("10.0.9.0/24")})
	}
	a.sendARP(broadcastMAC, layers.ARPRequest, a.ipv4, virtual)
	_, asker := b.expectARP(layers.ARPRequest, a.ipv4, virtual)
	b.sendARP(asker, layers.ARPReply, virtual, a.ipv4)
	a.reaches(b, virtual)
	c.sendARP(broadcastMAC, layers.ARPRequest, virtual, virtual)
	a.reaches(c, virtual)
	eventually(t, "the old holder lets go", func() bool { return !b.addresses.isInUse(virtual) })
}

func TestSweepIsLimited(t *testing.T) {
	a, _ := startStrangers(t)
	for addr, n := netip.MustParseAddr("10.1.0.0"), 0; n < 3*resolutionBurst; addr, n = addr.Next(), n+1 {
		a.sendARP(broadcastMAC, layers.ARPRequest, a.ipv4, addr)
	}
	a.awaitDrops(dropRateLimit, resolutionBurst)
}
