//go:build system

package isolation

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ib-cni/ib-cni/pkg/fabric/sm"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const excess = 100_000

// nth returns the address n steps above a base. The steps of an excess span a /8.
func nth(base string, n int) netip.Addr {
	b := netip.MustParseAddr(base).AsSlice()
	low := b[len(b)-4:]
	binary.BigEndian.PutUint32(low, binary.BigEndian.Uint32(low)+uint32(n)*151)
	addr, _ := netip.AddrFromSlice(b)
	return addr
}

func toGroup(self host, group netip.Addr) path {
	b := group.As16()
	if group.Is4() {
		return path{self.mac, net.HardwareAddr{1, 0, 0x5e, b[13] & 0x7f, b[14], b[15]}, self.v4, group}
	}
	return path{self.mac, append(net.HardwareAddr{0x33, 0x33}, b[12:]...), self.v6, group}
}

// reportGroups returns the IGMPv3 or MLDv2 report of a batch of groups.
func reportGroups(self host, base string, batch, size int) []byte {
	const excludeNothing, igmpReport = 2, 0x22
	records := []byte{0, 0, 0, byte(size)}
	for i := range size {
		records = slices.Concat(records, []byte{excludeNothing, 0, 0, 0}, nth(base, batch*size+i).AsSlice())
	}
	if nth(base, 0).Is6() {
		p := toGroup(self, netip.MustParseAddr("ff02::16"))
		_, message := p.icmp(layers.ICMPv6TypeMLDv2MulticastListenerReportMessageV2, records)
		routerAlert := []byte{byte(layers.IPProtocolICMPv6), 0, 5, 2, 0, 0, 1, 0}
		return p.frame(layers.IPProtocolIPv6HopByHop, append(routerAlert, message...))
	}
	// IGMP's header is summed as ICMP's is, which has four more bytes.
	p := toGroup(self, netip.MustParseAddr("224.0.0.22"))
	header := &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(igmpReport, 0), Seq: uint16(size)}
	return p.frame(layers.IPProtocolIGMP, serialize(header, gopacket.Payload(records[4:])))
}

// The frames are hand-made because the kernel's neighbour table is the whole machine's.
func TestExcessHurtsNobodyElse(t *testing.T) {
	const perReport = 50
	for name, c := range map[string]struct {
		frames int
		frame  func(self host, n int) []byte
		reason string
	}{
		"IPv4 sweep": {excess, func(self host, n int) []byte {
			return path{self.mac, broadcastMAC, self.v4, nth("10.0.0.0", n)}.arp(layers.ARPRequest)
		}, "pod_rate_limit"},
		"IPv6 sweep": {excess, func(self host, n int) []byte {
			p := toGroup(self, nth("ff02::1:ff00:0", n))
			return p.frame(p.solicitation(nth("fd60::100:0", n)))
		}, "pod_rate_limit"},
		"sending to groups": {excess, func(self host, n int) []byte { return toGroup(self, nth("238.0.0.0", n)).udp(nil) }, "pod_rate_limit"},
		"IGMP reports":      {excess / perReport, func(self host, n int) []byte { return reportGroups(self, "238.0.0.0", n, perReport) }, "table_full"},
		"MLD reports":       {excess / perReport, func(self host, n int) []byte { return reportGroups(self, "ff05::", n, perReport) }, "table_full"},
	} {
		t.Run(name, func(t *testing.T) {
			left, right := scene.TwoNodes(t, scene.Partitions)
			rogue, near, far := scene.Pod(t, left, "rogue", red), scene.Pod(t, left, "near", red), scene.Pod(t, right, "far", red)
			out, self := newInjector(t, rogue), hostOf(t, rogue)
			before, start := scene.Fabric(t, left.Lab), time.Now()
			for n := range c.frames {
				out.send(c.frame(self, n))
			}

			// All of this needs new neighbours, paths and groups.
			scene.Talk(t, near, far)
			scene.Talk(t, far, scene.Pod(t, left, "newcomer", red))
			for _, group := range scene.Groups {
				must(t, scene.Multicast(scene.Patient(t), far, near, group, 100))
			}

			after, took, dropped := scene.Fabric(t, left.Lab), time.Since(start), drops(t, left)
			requests := after.SARequests - before.SARequests
			t.Logf("%d SA requests in %v, %d groups, drops %v", requests, took, len(after.Groups), dropped)
			checkRequests(t, requests, took)
			if len(after.Groups) > sm.MaxGroups/3 {
				t.Errorf("%d of the subnet's %d multicast LIDs are taken", len(after.Groups), sm.MaxGroups)
			}
			if dropped[c.reason] == 0 {
				t.Errorf("status counts no drop as %s", c.reason)
			}
		})
	}
}

// checkRequests allows one pod's 2048 questions at once and 50 a second, each of two
// requests at most, and a few for the others.
func checkRequests(t *testing.T, requests uint64, took time.Duration) {
	if limit := 2*(2048+50*took.Seconds()) + 200; float64(requests) > limit {
		t.Errorf("%d requests reached the subnet manager in %v, want %.0f at most", requests, took, limit)
	}
}

func TestNewMACEarnsNoNewAllowance(t *testing.T) {
	const rounds, groups = 5, 2500
	left, _ := scene.TwoNodes(t, scene.Partitions)
	rogue, near := scene.Pod(t, left, "rogue", red), scene.Pod(t, left, "near", red)
	out, seen, target := newInjector(t, rogue), newTap(t, near), hostOf(t, near)
	before, start := scene.Fabric(t, left.Lab).SARequests, time.Now()
	for round := range rounds {
		scene.IP(t, rogue.Namespace, "link set eth0 address 0e:00:00:00:00:0%d", round)
		self, mark := hostOf(t, rogue), newMark()
		must(t, seen.await(signature{mark}, func() { out.send(path{self.mac, target.mac, self.v4, target.v4}.udp(mark)) }))
		for n := range groups {
			out.send(toGroup(self, nth("238.0.0.0", round*groups+n)).udp(nil))
		}
		// Each packet is dropped for some reason once it has been dealt with.
		must(t, lab.Eventually(func() error {
			var sum uint64
			for _, count := range drops(t, left) {
				sum += count
			}
			if sum < uint64((round+1)*groups) {
				return fmt.Errorf("status counts only %d drops", sum)
			}
			return nil
		}))
	}
	checkRequests(t, scene.Fabric(t, left.Lab).SARequests-before, time.Since(start))
	if full := drops(t, left)["table_full"]; full > 0 {
		t.Errorf("the pod filled a table that all share: %d drops", full)
	}
}
