package ipoib

import (
	"encoding/binary"
	"net/netip"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

type etherType uint16

const (
	typeIPv4 etherType = 0x0800
	typeARP  etherType = 0x0806
	typeIPv6 etherType = 0x86dd
	// typeHandshake is IEEE 802's second local experimental type. Other hosts
	// ignore it, and no pod's frame of that type gets past Transmit.
	typeHandshake etherType = 0x88b6
)

// A frame is an offload header, an Ethernet header and a payload.
const (
	destinationAt = offload.HeaderLen
	sourceAt      = destinationAt + 6
	etherTypeAt   = sourceAt + 6
	payloadAt     = etherTypeAt + 2

	// encapsulationLen is IPoIB's header: the EtherType and two zero bytes.
	encapsulationLen = 4

	ipv4HeaderLen = 20
	ipv6HeaderLen = 40
)

// A packet is a frame on its way out, in a borrowed send buffer.
type packet struct {
	frame   []byte
	buffer  *datapath.Buffer
	offload offload.Header
	// control marks ARP, ND and handshakes, already in their IPoIB form. They go
	// as datagrams and so never wait for a connection.
	control bool
}

func (p *packet) destination() MAC { return MAC(p.frame[destinationAt:]) }
func (p *packet) source() MAC      { return MAC(p.frame[sourceAt:]) }
func (p *packet) etherType() etherType {
	return etherType(binary.BigEndian.Uint16(p.frame[etherTypeAt:]))
}
func (p *packet) payload() []byte { return p.frame[payloadAt:] }

func ethernetHeader(destination, source MAC, kind etherType) (header [datapath.EthernetLen]byte) {
	copy(header[:], destination[:])
	copy(header[len(destination):], source[:])
	binary.BigEndian.PutUint16(header[2*len(destination):], uint16(kind))
	return header
}

func putFrameHeader(frame []byte, h offload.Header, destination, source MAC, kind etherType) {
	h.Encode(frame, datapath.EthernetLen)
	*(*[datapath.EthernetLen]byte)(frame[destinationAt:]) = ethernetHeader(destination, source, kind)
}

func putEncapsulation(b []byte, kind etherType) { binary.BigEndian.PutUint32(b, uint32(kind)<<16) }

// isIP reports whether payload starts with a whole header of the version that
// kind names.
func isIP(kind etherType, payload []byte) bool {
	return kind == typeIPv4 && len(payload) >= ipv4HeaderLen && payload[0]>>4 == 4 ||
		kind == typeIPv6 && len(payload) >= ipv6HeaderLen && payload[0]>>4 == 6
}

// ipAddresses reads a packet that has passed isIP.
func ipAddresses(ip []byte) (source, destination netip.Addr) {
	if ip[0]>>4 == 4 {
		return netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:]))
	}
	return netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:]))
}

func ipType(ip []byte) etherType {
	if ip[0]>>4 == 4 {
		return typeIPv4
	}
	return typeIPv6
}

func unspecifiedLike(addr netip.Addr) netip.Addr {
	if addr.Is4() {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}
