package ipoib

import (
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket/layers"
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
