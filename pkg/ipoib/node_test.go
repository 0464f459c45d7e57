package ipoib

import (
	"bytes"
	"encoding/binary"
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
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/datapath/datapathtest"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// These tests run whole instances on the software fabric, with the bridge and its
// pods played by the test through an uplink in memory.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	testPKey       ib.PKey = 0x8010
	testPartitions         = "blue=0x10,ipoib : ALL=full;"
	patience               = 20 * time.Second
)

var testSizes = datapathtest.Sizes

var fullLimits = FrameLimits{IPv4: MaxFrame, IPv6: MaxFrame, UDP: true}

// A node is an instance with one pod, whose addresses end in the node's number.
type node struct {
	*Instance
	t       testing.TB
	guid    ib.GUID
	mac     MAC
	ipv4    netip.Addr
	ipv6    netip.Addr
	uplinks []*datapathtest.Uplink
	frames  chan []byte
	stop    func()
}

type nodeOptions struct {
	mode    Mode
	workers int
	limits  FrameLimits
	sizes   *datapath.Sizes
	written func(parts [][]byte) // in place of node.frames
	// predecessor is the node whose pod and uplinks this one is to take over.
	predecessor *node
	card        *instantCard // in front of the model
}

func startNode(t testing.TB, fabric *fabrictest.Fabric, number byte, options nodeOptions) *node {
	t.Helper()
	n := &node{
		t: t, guid: 0x100000 + ib.GUID(number), mac: RandomMAC(), frames: make(chan []byte, 1<<16),
		ipv4: netip.AddrFrom4([4]byte{10, 0, 0, number}), ipv6: netip.AddrFrom16([16]byte{0xfd, 15: number}),
	}
	log := logrus.New()
	if _, isFuzzing := t.(*testing.F); isFuzzing {
		log.SetOutput(io.Discard) // an F may not log while its target runs
	} else {
		log.SetOutput(t.Output())
	}
	if options.sizes == nil {
		options.sizes = &testSizes
	}
	if options.limits == (FrameLimits{}) {
		options.limits = fullLimits
	}
	if options.written == nil {
		options.written = func(parts [][]byte) { n.frames <- slices.Concat(parts...) }
	}
	provider := soft.New(fabric.Dir, n.guid)
	if options.card != nil {
		options.card.Provider, provider = provider, options.card
	}
	engine, err := datapath.NewEngine(fabrictest.OpenFirst(t, provider), datapath.Config{Workers: max(options.workers, 1), Log: log, Sizes: options.sizes})
	must(t, err)
	config := Config{PKey: testPKey, Mode: options.mode, Limits: options.limits}
	if old := options.predecessor; old != nil {
		n.mac, n.frames, n.uplinks = old.mac, old.frames, old.uplinks
		config.Uplinks, config.Inheritance = old.config.Uplinks, new(old.Bequeath())
	}
	for range len(engine.Workers) - len(n.uplinks) {
		u := datapathtest.NewUplink(t, options.written)
		n.uplinks, config.Uplinks = append(n.uplinks, u), append(config.Uplinks, u)
	}
	n.Instance, err = Start(t.Context(), engine, config)
	must(t, err)
	n.stop = sync.OnceFunc(func() {
		must(t, n.Close())
		must(t, engine.Close())
	})
	t.Cleanup(n.stop)
	n.Assign(n.ipv4, n.mac)
	n.Assign(n.ipv6, n.mac)
	must(t, n.AwaitGroups(t.Context(), n.mac))
	must(t, n.awaitJoined(t.Context(), allNodes))
	return n
}

// startPair returns two nodes that know each other's addresses.
func startPair(t testing.TB, first, second nodeOptions) (*fabrictest.Fabric, *node, *node) {
	t.Helper()
	fabric := fabrictest.Start(t, testPartitions)
	a, b := startNode(t, fabric, 1, first), startNode(t, fabric, 2, second)
	a.meet(b)
	b.meet(a)
	return fabric, a, b
}

func (n *node) meet(other *node) {
	view := other.link.Load()
	n.callLanes(func(l *lane) {
		l.learn(other.ipv4, view.address, view.lid, true)
		l.learn(other.ipv6, view.address, view.lid, true)
	})
}

func (n *node) addr(version int) netip.Addr {
	if version == 4 {
		return n.ipv4
	}
	return n.ipv6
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

func (n *node) frame(to MAC, h offload.Header, kind etherType, payload []byte) []byte {
	frame := append(make([]byte, payloadAt), payload...)
	putFrameHeader(frame, h, to, n.mac, kind)
	return frame
}

// ipFrame addresses a packet as the pod's kernel would.
func (n *node) ipFrame(h offload.Header, ip []byte) []byte {
	_, destination := ipAddresses(ip)
	to := neighbourMAC(destination)
	if destination.IsMulticast() {
		to = multicastMAC(destination)
	}
	return n.frame(to, h, ipType(ip), ip)
}

func (n *node) send(ip []byte) { n.uplinks[0].Put(n.ipFrame(offload.Header{}, ip)) }

func serialize(t testing.TB, stack ...gopacket.SerializableLayer) []byte {
	buffer := gopacket.NewSerializeBuffer()
	must(t, gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...))
	return buffer.Bytes()
}

type ipLayer interface {
	gopacket.SerializableLayer
	gopacket.NetworkLayer
}

func ipHeader(from, to netip.Addr, protocol layers.IPProtocol) ipLayer {
	if from.Is4() {
		return &layers.IPv4{Version: 4, TTL: 64, Protocol: protocol, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
	}
	return &layers.IPv6{Version: 6, HopLimit: 255, NextHeader: protocol, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
}

func udpPacket(t testing.TB, from, to netip.Addr, port layers.UDPPort, payload []byte) []byte {
	ip, udp := ipHeader(from, to, layers.IPProtocolUDP), &layers.UDP{SrcPort: port, DstPort: port}
	must(t, udp.SetNetworkLayerForChecksum(ip))
	return serialize(t, ip, udp, gopacket.Payload(payload))
}

// tcpFrame returns a GSO frame as a pod's kernel makes it, of any size.
func (n *node) tcpFrame(to netip.Addr, sequence uint32, payload []byte, mss int) []byte {
	from, h, lengthAt := n.ipv6, offload.Header{NeedsChecksum: true, GSO: offload.GSOTCPv6, SegmentSize: mss, ChecksumOffset: 16}, 4
	if to.Is4() {
		from, h.GSO, lengthAt = n.ipv4, offload.GSOTCPv4, 2
	}
	ip, tcp := ipHeader(from, to, layers.IPProtocolTCP), &layers.TCP{SrcPort: 9, DstPort: 9, Seq: sequence, ACK: true, Window: 1}
	must(n.t, tcp.SetNetworkLayerForChecksum(ip))
	headers := serialize(n.t, ip, tcp)
	h.ChecksumStart = len(headers) - 20
	length := int(binary.BigEndian.Uint16(headers[lengthAt:])) + len(payload)
	if length > 0xffff {
		length = 0
	}
	binary.BigEndian.PutUint16(headers[lengthAt:], uint16(length))
	if to.Is4() {
		headers[6], headers[10], headers[11] = 0x40, 0, 0
		binary.BigEndian.PutUint16(headers[10:], ^offload.Checksum(headers[:ipv4HeaderLen], 0))
	}
	binary.BigEndian.PutUint16(headers[h.ChecksumStart+16:], offload.PseudoHeaderSum(from, to, unix.IPPROTO_TCP, 20+len(payload)))
	return n.ipFrame(h, append(headers, payload...))
}

func decode(frame []byte) gopacket.Packet {
	return gopacket.NewPacket(frame[offload.HeaderLen:], layers.LayerTypeEthernet, gopacket.Default)
}

// next returns the next frame for the bridge that matches, within limit.
func (n *node) next(limit time.Duration, matches func(frame []byte) bool) []byte {
	for timeout := time.After(limit); ; {
		select {
		case frame := <-n.frames:
			if matches(frame) {
				return frame
			}
		case <-timeout:
			return nil
		}
	}
}

func (n *node) expect(what string, matches func(frame []byte) bool) []byte {
	n.t.Helper()
	frame := n.next(patience, matches)
	if frame == nil {
		n.t.Fatalf("no %s arrived; drops: %v", what, n.Status().Drops)
	}
	return frame
}

func hasLayer(kind gopacket.LayerType) func([]byte) bool {
	return func(frame []byte) bool { return decode(frame).Layer(kind) != nil }
}

func endsWith(payload []byte) func([]byte) bool {
	return func(frame []byte) bool { return bytes.HasSuffix(frame, payload) }
}

// transportPayloads cuts a frame as the pod's kernel would, or returns nothing if
// it is not of that protocol.
func transportPayloads(t testing.TB, frame []byte, wanted uint8) (payloads [][]byte) {
	p := packet{frame: frame}
	if !isIP(p.etherType(), p.payload()) {
		return nil
	}
	if protocol, _, ok := offload.Transport(p.payload()); !ok || protocol != wanted {
		return nil
	}
	must(t, p.offload.Decode(frame, datapath.EthernetLen))
	must(t, p.offload.Check(p.payload(), len(p.payload())))
	var segmenter offload.Segmenter
	segmenter.Segment(p.offload, p.payload())
	for header := make([]byte, offload.MaxHeaderLen); ; {
		headerLen, body, ok := segmenter.Next(header)
		if !ok {
			return payloads
		}
		segment := decode(slices.Concat(frame[:payloadAt], header[:headerLen], body))
		payloads = append(payloads, segment.TransportLayer().LayerPayload())
	}
}

// reaches repeats a datagram until it arrives, as an application would.
func (n *node) reaches(other *node, to netip.Addr) {
	n.t.Helper()
	from, token := n.ipv4, RandomMAC()
	if to.Is6() {
		from = n.ipv6
	}
	eventually(n.t, "a datagram reaches "+to.String(), func() bool {
		n.send(udpPacket(n.t, from, to, 7, token[:]))
		return other.next(20*time.Millisecond, endsWith(token[:])) != nil
	})
}

func (n *node) reachOf(addr netip.Addr) Reach {
	for _, neighbour := range n.Status().Neighbours {
		if neighbour.Addr == addr {
			return neighbour.Mode
		}
	}
	return ""
}

func (n *node) connectTo(other *node) {
	n.t.Helper()
	eventually(n.t, "the nodes are connected", func() bool {
		n.send(udpPacket(n.t, n.ipv4, other.ipv4, 7, nil))
		return n.reachOf(other.ipv4) == ReachConnected
	})
}

func (n *node) awaitDrops(reason dropReason, atLeast uint64) {
	n.t.Helper()
	eventually(n.t, "a drop is counted as "+dropNames[reason], func() bool { return n.Status().Drops[dropNames[reason]] >= atLeast })
}
