package eoib

import (
	"bytes"
	"crypto/rand"
	"io"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/sirupsen/logrus"
	"go.uber.org/goleak"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/datapath/datapathtest"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// These tests run whole instances and gateways on the software fabric, with the bridge
// and the Ethernet played by the test through uplinks in memory.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	testPKey       ib.PKey = 0x8010
	testPartitions         = "Default=0x7fff : ALL=limited, SELF=full, 0x100009=full, 0x10000a=full; blue=0x10 : ALL=full;"
	testPeriod             = 100 * time.Millisecond
	patience               = 30 * time.Second
	experimental           = 0x88b5
)

// An end is the test's side of an uplink, with one station on it.
type end struct {
	t      testing.TB
	mac    ether.MAC
	guid   ib.GUID
	uplink *datapathtest.Uplink
	frames chan []byte // with their offload header
	engine *datapath.Engine
	stop   func()
}

func newEnd(t testing.TB, f *fabrictest.Fabric, number byte) (*end, Config) {
	t.Helper()
	return newEndWithRing(t, f, number, datapath.Class{Size: 2048 + 64, Count: 256})
}

func newEndWithRing(t testing.TB, f *fabrictest.Fabric, number byte, datagrams datapath.Class) (*end, Config) {
	t.Helper()
	e := &end{t: t, mac: ether.MAC{0x0a, 5: number}, guid: 0x100000 + ib.GUID(number), frames: make(chan []byte, 4096)}
	e.uplink = datapathtest.NewUplink(t, func(parts [][]byte) {
		select {
		case e.frames <- slices.Concat(parts...):
		default:
		}
	})
	log := logrus.New()
	if _, isFuzzing := t.(*testing.F); isFuzzing {
		log.SetOutput(io.Discard) // an F may not log while its target runs
	} else {
		log.SetOutput(t.Output())
	}
	// Several engines must fit in the 8 MiB that a user may lock.
	sizes := datapath.Sizes{
		Pool:  []datapath.Class{{Size: datapath.SmallBuffer, Count: 32}, {Size: 64 << 10, Count: 2}},
		Rings: []datapath.Class{{Size: 64, Count: 1}, datagrams},
	}
	var err error
	e.engine, err = datapath.NewEngine(f.Port(t, e.guid), datapath.Config{Workers: 1, Log: log, Sizes: &sizes})
	must(t, err)
	return e, Config{PKey: testPKey, Uplinks: []datapath.Uplink{e.uplink}, Limits: datapath.FrameLimits{IPv4: 65535, IPv6: 65535}}
}

func (e *end) own(station io.Closer, err error) {
	e.t.Helper()
	must(e.t, err)
	e.stop = sync.OnceFunc(func() {
		must(e.t, station.Close())
		must(e.t, e.engine.Close())
	})
	e.t.Cleanup(e.stop)
}

// A host is an instance with one pod.
type host struct {
	*Instance
	*end
	leases chan Lease
}

func startHost(t testing.TB, f *fabrictest.Fabric, number byte) *host {
	t.Helper()
	e, config := newEnd(t, f, number)
	h := &host{end: e, leases: make(chan Lease, 1024)}
	var err error
	h.Instance, err = Start(e.engine, config, func(l Lease) {
		select {
		case h.leases <- l:
		default:
		}
	})
	e.own(h.Instance, err)
	must(t, h.Login(e.mac))
	return h
}

// A lan is a gateway with one machine on its Ethernet.
type lan struct {
	*Gateway
	*end
}

func startGateway(t testing.TB, f *fabrictest.Fabric, number byte) *lan {
	t.Helper()
	e, config := newEnd(t, f, number)
	g, err := StartGateway(e.engine, GatewayConfig{Config: config, Name: "gateway", Period: testPeriod})
	e.own(g, err)
	return &lan{g, e}
}

func startHub(t testing.TB) (f *fabrictest.Fabric, g *lan, a, b *host) {
	t.Helper()
	f = fabrictest.Start(t, testPartitions)
	g, a, b = startGateway(t, f, 9), startHost(t, f, 1), startHost(t, f, 2)
	a.awaitPeer(b.mac, true)
	b.awaitPeer(a.mac, true)
	return f, g, a, b
}

func (h *host) awaitPeer(mac ether.MAC, listed bool) {
	h.t.Helper()
	eventually(h.t, "the table is right about "+mac.String(), func() bool {
		return h.Health() == nil && listed == slices.ContainsFunc(h.Status().Peers, func(v VNICStatus) bool { return v.MAC == mac && v.State == StateLoggedIn })
	})
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func (e *end) put(frame []byte) { e.uplink.Put(append(make([]byte, offload.HeaderLen), frame...)) }

// next returns the next frame that ends in tail, within limit.
func (e *end) next(limit time.Duration, tail []byte) []byte {
	for timeout := time.After(limit); ; {
		select {
		case frame := <-e.frames:
			if bytes.HasSuffix(frame, tail) {
				return frame
			}
		case <-timeout:
			return nil
		}
	}
}

// delivers repeats a frame until it arrives unchanged.
func (e *end) delivers(other *end, frame []byte) {
	e.t.Helper()
	eventually(e.t, "a frame from "+e.mac.String()+" reaches "+other.mac.String(), func() bool {
		e.put(frame)
		return other.next(20*time.Millisecond, frame) != nil
	})
}

func (e *end) frameTo(to ether.MAC) []byte {
	return ethernetFrame(to, e.mac, experimental, []byte(rand.Text()))
}

// talk checks unicast and broadcast, both ways.
func talk(a, b *end) {
	a.t.Helper()
	a.delivers(b, a.frameTo(b.mac))
	a.delivers(b, a.frameTo(ether.Broadcast))
	b.delivers(a, b.frameTo(a.mac))
	b.delivers(a, b.frameTo(ether.Broadcast))
}

// awaitDrop repeats an action until a station counts a drop for that reason.
func awaitDrop(t testing.TB, s *station, reason dropReason, action func()) {
	t.Helper()
	before := s.counters().Drops[dropNames[reason]]
	eventually(t, "a drop is counted as "+dropNames[reason], func() bool {
		action()
		return s.counters().Drops[dropNames[reason]] > before
	})
}

func serialize(t testing.TB, stack ...gopacket.SerializableLayer) []byte {
	buffer := gopacket.NewSerializeBuffer()
	must(t, gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...))
	return buffer.Bytes()
}

var leased = netip.MustParseAddr("10.0.0.7")

func dhcpFrame(t testing.TB, from, to ether.MAC, kind layers.DHCPMsgType) []byte {
	ip := &layers.IPv4{Version: 4, TTL: 64, Protocol: layers.IPProtocolUDP, SrcIP: []byte{10, 0, 0, 1}, DstIP: leased.AsSlice()}
	udp := &layers.UDP{SrcPort: 67, DstPort: 68}
	must(t, udp.SetNetworkLayerForChecksum(ip))
	return ethernetFrame(to, from, uint16(layers.EthernetTypeIPv4), serialize(t, ip, udp, &layers.DHCPv4{
		Operation: layers.DHCPOpReply, HardwareType: layers.LinkTypeEthernet, YourClientIP: leased.AsSlice(), ClientHWAddr: to[:],
		Options: layers.DHCPOptions{
			layers.NewDHCPOption(layers.DHCPOptPad, nil),
			layers.NewDHCPOption(layers.DHCPOptMessageType, []byte{byte(kind)}),
			layers.NewDHCPOption(layers.DHCPOptLeaseTime, []byte{0, 0, 0, 120}),
		},
	}))
}
