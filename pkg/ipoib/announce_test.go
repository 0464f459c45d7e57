package ipoib

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
)

func TestPodsHearOnlyOfAddressesThatLeftTheirNode(t *testing.T) {
	a, b := startStrangers(t)
	moved := netip.MustParseAddr("10.0.0.9")
	b.Assign(moved, b.mac)
	b.Release(moved)
	a.Assign(moved.Next(), a.mac)
	a.Assign(moved, a.mac)
	frame := b.expect("an announcement", hasLayer(layers.LayerTypeARP))
	arp := decode(frame).Layer(layers.LayerTypeARP).(*layers.ARP)
	if subject, _ := netip.AddrFromSlice(arp.SourceProtAddress); subject != moved {
		t.Errorf("the pods were told of %s", subject)
	}
}

func TestEveryOtherPodHearsOfANewAddress(t *testing.T) {
	a := startNode(t, fabrictest.Start(t, testPartitions), 1, nodeOptions{})
	for _, addr := range []netip.Addr{netip.MustParseAddr("10.0.0.9"), netip.MustParseAddr("fd00::9")} {
		untold := make(map[MAC]bool)
		for i := range byte(3 * podsPerRound) {
			a.Assign(netip.AddrFrom4([4]byte{10, 0, 1, 1 + i}), MAC{0x0a, 5: i})
			untold[MAC{0x0a, 5: i}] = true
		}
		a.Defend(addr)
		a.Assign(addr, a.mac)
		for len(untold) > 0 {
			frame := a.expect("an announcement", func(frame []byte) bool {
				return bytes.Contains(frame, addr.AsSlice()) && bytes.Contains(frame[payloadAt:], a.mac[:])
			})
			if to := MAC(frame[destinationAt:]); untold[to] {
				delete(untold, to)
			} else {
				t.Fatalf("%s is announced to %s", addr, to)
			}
		}
	}
}

func TestAConflictOutlivesAHandover(t *testing.T) {
	fabric, old, rival := startPair(t, nodeOptions{}, nodeOptions{})
	rival.Assign(old.ipv4, rival.mac)
	eventually(t, "the conflict is seen", func() bool { return old.Conflict(old.ipv4) != nil })
	successor := startNode(t, fabric, 1, nodeOptions{predecessor: old})
	successor.Prepare(t.Context())
	if successor.Conflict(old.ipv4) == nil {
		t.Error("the successor does not know of it")
	}
}
