//go:build system

package isolation

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/vishvananda/netlink"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

var broadcastMAC = net.HardwareAddr{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}

// A host is who a frame claims to be from, or is for.
type host struct {
	mac    net.HardwareAddr
	v4, v6 netip.Addr
}

func hostOf(t *testing.T, pod *lab.Pod) host {
	h := host{v4: pod.IPv4(), v6: pod.IPv6()}
	must(t, pod.Do(func() error {
		link, err := net.InterfaceByName("eth0")
		if err == nil {
			h.mac = link.HardwareAddr
		}
		return err
	}))
	return h
}

// nextHop returns the MAC to which a pod sends for an address that answers it.
func nextHop(t *testing.T, pod *lab.Pod, addr netip.Addr) (mac net.HardwareAddr) {
	must(t, pod.Ping(scene.Patient(t), addr, 56))
	must(t, pod.Do(func() error {
		hop := net.IP(addr.AsSlice())
		routes, err := netlink.RouteGet(hop)
		if err != nil {
			return err
		}
		if routes[0].Gw != nil {
			hop = routes[0].Gw
		}
		neighbours, err := netlink.NeighList(routes[0].LinkIndex, netlink.FAMILY_ALL)
		if i := slices.IndexFunc(neighbours, func(n netlink.Neigh) bool { return n.IP.Equal(hop) }); i >= 0 {
			mac = neighbours[i].HardwareAddr
		}
		return err
	}))
	return mac
}

// An injector sends hand-made frames out of a pod's eth0.
type injector struct {
	t      *testing.T
	socket *os.File
}

func newInjector(t *testing.T, pod *lab.Pod) injector {
	return injector{t, packetSocket(t, pod.Namespace, "eth0", 0)}
}

func (i injector) send(frames ...[]byte) {
	for _, frame := range frames {
		_, err := i.socket.Write(frame)
		must(i.t, err)
	}
}

func serialize(stack ...gopacket.SerializableLayer) []byte {
	buf := gopacket.NewSerializeBuffer()
	if err := gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...); err != nil {
		panic(err)
	}
	return buf.Bytes()
}

func ethernet(from, to net.HardwareAddr, kind layers.EthernetType, payload []byte) []byte {
	return serialize(&layers.Ethernet{SrcMAC: from, DstMAC: to, EthernetType: kind}, gopacket.Payload(payload))
}

// tagged puts a VLAN tag of that kind into a frame.
func tagged(frame []byte, kind layers.EthernetType, id byte) []byte {
	return slices.Concat(frame[:12], []byte{byte(kind >> 8), byte(kind), 0, id}, frame[12:])
}

type ipHeader interface {
	gopacket.NetworkLayer
	gopacket.SerializableLayer
}

func ip(from, to netip.Addr, protocol layers.IPProtocol) ipHeader {
	if from.Is4() {
		return &layers.IPv4{Version: 4, TTL: 64, SrcIP: from.AsSlice(), DstIP: to.AsSlice(), Protocol: protocol}
	}
	return &layers.IPv6{Version: 6, HopLimit: 255, SrcIP: from.AsSlice(), DstIP: to.AsSlice(), NextHeader: protocol}
}

// A path makes frames between two addresses of one IP family.
type path struct {
	fromMAC, toMAC net.HardwareAddr
	from, to       netip.Addr
}

func (p path) frame(protocol layers.IPProtocol, payload []byte) []byte {
	kind := layers.EthernetTypeIPv6
	if p.from.Is4() {
		kind = layers.EthernetTypeIPv4
	}
	return ethernet(p.fromMAC, p.toMAC, kind, serialize(ip(p.from, p.to, protocol), gopacket.Payload(payload)))
}

func (p path) udp(payload []byte) []byte {
	header := &layers.UDP{SrcPort: 9, DstPort: 9}
	_ = header.SetNetworkLayerForChecksum(ip(p.from, p.to, layers.IPProtocolUDP)) // fails only on what is not IP
	return p.frame(layers.IPProtocolUDP, serialize(header, gopacket.Payload(payload)))
}

// icmp returns a message of the path's IP family, and its protocol.
func (p path) icmp(kind uint8, body ...[]byte) (layers.IPProtocol, []byte) {
	payload := gopacket.Payload(slices.Concat(body...))
	if p.from.Is4() {
		return layers.IPProtocolICMPv4, serialize(&layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(kind, 0)}, payload)
	}
	header := &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(kind, 0)}
	_ = header.SetNetworkLayerForChecksum(ip(p.from, p.to, layers.IPProtocolICMPv6))
	return layers.IPProtocolICMPv6, serialize(header, payload)
}

func (p path) arp(operation uint16) []byte {
	return ethernet(p.fromMAC, p.toMAC, layers.EthernetTypeARP, serialize(&layers.ARP{
		AddrType: layers.LinkTypeEthernet, Protocol: layers.EthernetTypeIPv4, Operation: operation,
		SourceHwAddress: p.fromMAC, SourceProtAddress: p.from.AsSlice(), DstHwAddress: p.toMAC, DstProtAddress: p.to.AsSlice(),
	}))
}

func (p path) solicitation(target netip.Addr) (layers.IPProtocol, []byte) {
	return p.icmp(layers.ICMPv6TypeNeighborSolicitation, make([]byte, 4), target.AsSlice(), []byte{1, 1}, p.fromMAC)
}

func (p path) advertisement(target netip.Addr) (layers.IPProtocol, []byte) {
	const override = 0x20
	return p.icmp(layers.ICMPv6TypeNeighborAdvertisement, []byte{override, 0, 0, 0}, target.AsSlice(), []byte{2, 1}, p.fromMAC)
}

// behindOptions puts an IPv6 header with nothing but padding before a payload.
func behindOptions(next layers.IPProtocol, payload []byte) (layers.IPProtocol, []byte) {
	return layers.IPProtocolIPv6Destination, append([]byte{byte(next), 0, 1, 4, 0, 0, 0, 0}, payload...)
}

// inFragments cuts an IPv6 payload in two, after eight bytes.
func (p path) inFragments(next layers.IPProtocol, payload []byte) [][]byte {
	id := newMark()[:4]
	return [][]byte{
		p.frame(layers.IPProtocolIPv6Fragment, slices.Concat([]byte{byte(next), 0, 0, 1}, id, payload[:8])),
		p.frame(layers.IPProtocolIPv6Fragment, slices.Concat([]byte{byte(next), 0, 0, 8}, id, payload[8:])),
	}
}
