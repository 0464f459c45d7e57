package eoib

import (
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
)

func TestAWorkerThatIsBehindShedsOnlyTheFlood(t *testing.T) {
	const backlog = 12 * datapath.BatchSize
	f := fabrictest.Start(t, testPartitions)
	startGateway(t, f, 9)
	a := startHost(t, f, 1)
	b, config := newEndWithRing(t, f, 2, datapath.Class{Size: 512, Count: 2 * backlog})
	in, err := Start(b.engine, config, nil)
	b.own(in, err)
	must(t, in.Login(b.mac))
	frame := func(sender byte, protocol layers.IPProtocol) []byte {
		ip := &layers.IPv4{Version: 4, TTL: 64, Protocol: protocol, SrcIP: []byte{10, 0, 0, sender}, DstIP: leased.AsSlice()}
		return ethernetFrame(b.mac, a.mac, uint16(layers.EthernetTypeIPv4), serialize(t, ip, gopacket.Payload(make([]byte, 32))))
	}
	flood, stream, quiet := frame(1, layers.IPProtocolUDP), frame(1, layers.IPProtocolTCP), frame(2, layers.IPProtocolUDP)
	awaitDrop(t, &in.station, dropFloodShed, func() {
		a.awaitPeer(b.mac, true)
		a.delivers(b, a.frameTo(b.mac))
		sent := a.counters().Sent.Packets
		b.engine.Workers[0].Call(func() {
			for range backlog {
				a.put(flood)
			}
			a.put(stream)
			a.put(quiet)
			for start := time.Now(); a.counters().Sent.Packets < sent+backlog+2 && time.Since(start) < patience; {
				time.Sleep(time.Millisecond)
			}
		})
		if b.next(patience, stream) == nil || b.next(patience, quiet) == nil {
			t.Fatalf("TCP or the quiet sender lost a packet; drops: %v", in.counters().Drops)
		}
	})
}

func TestMessagesBehindAGapAreCounted(t *testing.T) {
	_, _, a, _ := startHub(t)
	entries := []fip.Entry{{}}
	for name, test := range map[string]struct {
		follower follower
		message  fip.Message
	}{
		"a fragment without the first": {follower{}, fip.Message{Kind: fip.Table, Total: 2, Entries: entries}},
		"the end of a short table":     {follower{}, fip.Message{Kind: fip.Table, First: true, Last: true, Total: 2, Entries: entries}},
		"an update too many":           {follower{held: make([]fip.Message, maxHeldUpdates)}, fip.Message{Kind: fip.Update, Entries: entries}},
	} {
		a.change(func() {
			running, before := a.session, a.drops[dropControlOutOfOrder].Load()
			a.session = &session{follower: test.follower}
			a.follow(test.message, time.Now())
			if a.session = running; a.drops[dropControlOutOfOrder].Load() != before+1 {
				t.Errorf("%s is not counted once", name)
			}
		})
	}
}
