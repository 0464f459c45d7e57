package eoib

import (
	"bytes"
	"crypto/rand"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

func TestFramesCross(t *testing.T) {
	_, g, a, b := startHub(t)
	talk(a.end, b.end)
	talk(a.end, g.end)
	if got := a.MTU(); got != 2048-18 {
		t.Errorf("the MTU is %d", got)
	}
	a.delivers(b.end, ethernetFrame(b.mac, a.mac, experimental, make([]byte, a.MTU())))
}

func TestDropsHaveTheirReasons(t *testing.T) {
	_, g, a, b := startHub(t)
	stranger, pod, machine := ether.MAC{2, 5: 99}, a.mac, g.end.mac
	for _, c := range []struct {
		from   *end
		frame  []byte
		at     *station
		reason dropReason
	}{
		{a.end, []byte{1, 2, 3}, &a.station, dropMalformedFromUplink},
		{a.end, ethernetFrame(b.mac, pod, experimental, make([]byte, a.MTU()+1)), &a.station, dropTooBig},
		{a.end, a.frameTo(ether.Broadcast), &a.station, dropOwnMulticast},
		{a.end, ethernetFrame(machine, stranger, experimental), &g.station, dropUnknownSource},
		{a.end, ethernetFrame(machine, b.mac, experimental), &g.station, dropUnknownSource},
		{a.end, a.frameTo(ether.MAC{0x01, 0x80, 0xc2}), &g.station, dropLinkLocal},
		{a.end, ethernetFrame(b.mac, b.mac, experimental), &b.station, dropLooped},
		{g.end, ethernetFrame(pod, machine, unix.ETH_P_8021Q, []byte{0, 5, 8, 0}), &g.station, dropTagged},
		{g.end, g.frameTo(stranger), &g.station, dropNoVNIC},
		{g.end, a.frameTo(ether.Broadcast), &g.station, dropLooped},
	} {
		awaitDrop(t, c.at, c.reason, func() { c.from.put(c.frame) })
	}
}

// gsoFrame returns TCP as a pod's kernel hands it over.
func gsoFrame(t testing.TB, from, to ether.MAC, payload []byte) []byte {
	source, destination := netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")
	ip := &layers.IPv4{Version: 4, TTL: 64, Flags: layers.IPv4DontFragment, Protocol: layers.IPProtocolTCP, SrcIP: source.AsSlice(), DstIP: destination.AsSlice()}
	tcp := &layers.TCP{SrcPort: 9, DstPort: 9, ACK: true}
	must(t, tcp.SetNetworkLayerForChecksum(ip))
	packet := serialize(t, ip, tcp, gopacket.Payload(payload))
	be.PutUint16(packet[36:], offload.PseudoHeaderSum(source, destination, unix.IPPROTO_TCP, len(packet)-20))
	header := make([]byte, offload.HeaderLen)
	offload.Header{NeedsChecksum: true, GSO: offload.GSOTCPv4, SegmentSize: 1900, ChecksumStart: 20, ChecksumOffset: 16}.Encode(header, datapath.EthernetLen)
	return append(header, ethernetFrame(to, from, unix.ETH_P_IP, packet)...)
}

func TestLargeFramesAreCutAndPutTogether(t *testing.T) {
	_, _, a, b := startHub(t)
	sent := make([]byte, 60000)
	rand.Read(sent)
	a.uplink.Put(gsoFrame(t, a.mac, b.mac, sent))
	var got []byte
	for len(got) < len(sent) {
		frame := b.next(patience, nil)
		if frame == nil {
			t.Fatalf("%d of %d bytes arrived", len(got), len(sent))
		}
		if frame = frame[offload.HeaderLen:]; isIP(frame) && destinationOf(frame) == b.mac && sourceOf(frame) == a.mac {
			got = append(got, frame[datapath.EthernetLen+40:]...)
		}
	}
	if count := b.Status().Received.Packets; !bytes.Equal(got, sent) || count < 32 {
		t.Errorf("the data changed, or came in only %d datagrams", count)
	}
}

func TestFramesAllocateNothing(t *testing.T) {
	_, g, a, b := startHub(t)
	g.stop() // its messages would be counted
	frame, l := gsoFrame(t, a.mac, b.mac, make([]byte, 4000)), a.lanes[0]
	arriving := append(be.AppendUint32(nil, plainData), dhcpFrame(t, b.mac, a.mac, layers.DHCPMsgTypeOffer)...)
	for _, h := range []*host{a, b} { // the test's own uplinks keep copies
		l := h.lanes[0]
		l.worker.Call(func() { l.uplink = deafUplink{h.uplink} })
		defer l.worker.Call(func() { l.uplink = h.uplink })
	}
	var allocations float64
	l.worker.Call(func() {
		allocations = testing.AllocsPerRun(1000, func() {
			buffer := l.worker.Allocate(len(frame))
			l.Transmit(buffer.Bytes[:copy(buffer.Bytes, frame)], buffer)
			buffer.Release()
			l.receive(arriving, l.view.Load().gateway)
			l.Flush()
		})
	})
	if s := a.Status(); allocations > 0 || s.Sent.Packets < 3000 || s.Received.Packets < 1000 {
		t.Errorf("%v allocations for each frame; %+v", allocations, s.Counters)
	}
}

type deafUplink struct{ datapath.Uplink }

func (deafUplink) Write([][][]byte) int { return 0 }

func TestOnlyTheGatewaysLeasesCount(t *testing.T) {
	_, g, a, b := startHub(t)
	b.delivers(a.end, dhcpFrame(t, b.mac, a.mac, layers.DHCPMsgTypeAck))
	g.delivers(a.end, dhcpFrame(t, g.end.mac, a.mac, layers.DHCPMsgTypeOffer))
	if len(a.leases) > 0 {
		t.Fatalf("took %v from a pod or an offer", <-a.leases)
	}
	for kind, want := range map[layers.DHCPMsgType]Lease{layers.DHCPMsgTypeAck: {a.mac, leased, 2 * time.Minute}, layers.DHCPMsgTypeNak: {MAC: a.mac}} {
		eventually(t, "the lease is seen", func() bool {
			g.delivers(a.end, dhcpFrame(t, g.end.mac, a.mac, kind))
			return len(a.leases) > 0 && <-a.leases == want
		})
	}
}

func TestAddressesAreProbedDefendedAndAnnounced(t *testing.T) {
	_, g, a, b := startHub(t)
	for _, addr := range []netip.Addr{leased, netip.MustParseAddr("fd00::7")} {
		eventually(t, "a free address is granted", func() bool { return a.Claim(t.Context(), addr, 10*time.Millisecond) == nil })
		eventually(t, "a held address is refused", func() bool {
			defer b.Release(addr)
			conflict, ok := errors.AsType[*ConflictError](b.Claim(t.Context(), addr, time.Second))
			return ok && conflict.Holder == a.nodeMAC
		})
		announcement := use{addr: addr, by: a.mac}.frame()
		if packet := gopacket.NewPacket(announcement, layers.LayerTypeEthernet, gopacket.Default); packet.ErrorLayer() != nil {
			t.Errorf("the announcement is malformed: %v", packet)
		}
		a.Assign(addr, a.mac)
		if b.next(patience, announcement) == nil || a.next(patience, announcement) == nil {
			t.Errorf("%s was not announced", addr)
		}
		eventually(t, "a rival on the Ethernet is seen", func() bool {
			g.put(use{addr: addr, by: g.end.mac}.frame())
			return a.Conflict(addr) != nil
		})
	}
}

func FuzzFrame(f *testing.F) {
	_, g, a, b := startHub(f)
	for _, frame := range [][]byte{
		dhcpFrame(f, b.mac, a.mac, layers.DHCPMsgTypeAck), use{leased, b.mac, true}.frame(), use{netip.MustParseAddr("fd00::7"), b.mac, false}.frame(),
	} {
		f.Add(uint32(plainData), frame)
		f.Add(uint32(plainData|hasFCS), frame[:datapath.EthernetLen])
	}
	f.Fuzz(func(t *testing.T, header uint32, frame []byte) {
		if len(frame) < datapath.EthernetLen {
			return
		}
		if lease, ok := parseLease(frame); ok && lease.Addr.IsValid() && !lease.Addr.IsGlobalUnicast() {
			t.Errorf("a lease of %s", lease.Addr)
		}
		for _, l := range []*lane{a.lanes[0], g.lanes[0]} {
			l.worker.Call(func() {
				reason := l.receive(append(be.AppendUint32(nil, header), frame...), l.view.Load().gateway)
				if l.Flush(); reason == notDropped && (header>>28 != 0xc || isTagged(frame)) {
					t.Errorf("header %#x and frame %x were taken", header, frame)
				}
			})
		}
	})
}

// FuzzControl gives a running host and gateway any message, as if from each other.
func FuzzControl(f *testing.F) {
	_, g, a, _ := startHub(f)
	entry := fip.Entry{Valid: true, MAC: a.mac, LID: 0xffff}
	for kind := fip.Solicit; kind <= fip.Keepalive; kind++ {
		f.Add(fip.Message{
			Kind: kind, Available: true, Hub: g.hub.id, PKey: testPKey, Entries: []fip.Entry{entry}, Total: 1, First: true, Last: true,
			WantsTable: true, VNIC: fip.VNIC{ID: fip.HostChosen | 2, MAC: a.mac}, Address: fip.Address{QPN: 7},
		}.Marshal())
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		for to, from := range map[*station]*station{&a.station: &g.station, &g.station: &a.station} {
			for by, sender := range map[*channel]*channel{to.admin: from.admin, to.control: from.control} {
				if m, err := fip.Parse(b); err == nil {
					to.turn([]letter{{m, endpoint{from.engine.Port.Info().LID, sender.QP.Number()}, by}}, time.Now())
				}
			}
		}
		if s := a.Status(); len(s.Gateways) > maxGateways || len(s.Peers) > maxEntries || len(s.VNICs) != 2 ||
			slices.ContainsFunc(g.Status().VNICs, func(v VNICStatus) bool { return !v.MAC.IsStation() }) {
			t.Errorf("%x led to %+v", b, s)
		}
	})
}
