package eoib

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// A Lease is a DHCP server's grant of an IPv4 address to a vNIC, or with no address, its
// word that the vNIC has none.
type Lease struct {
	MAC      ether.MAC
	Addr     netip.Addr
	Duration time.Duration
}

// From RFC 2131 and 2132.
const (
	dhcpPorts  = 67<<16 | 68 // server to client
	dhcpReply  = 2
	dhcpCookie = 0x63825363

	yourAddressAt = 16
	clientMACAt   = 28
	cookieAt      = 236

	optionPad, optionLeaseTime, optionMessageType, optionEnd = 0, 51, 53, 255
	dhcpAck, dhcpNak                                         = 5, 6
)

// parseLease runs for each frame from the gateway, and so allocates nothing.
func parseLease(frame []byte) (lease Lease, ok bool) {
	const udpLen = 8
	ip := frame[datapath.EthernetLen:]
	if typeOf(frame) != unix.ETH_P_IP || !isIP(frame) {
		return lease, false
	}
	protocol, at, ok := offload.Transport(ip)
	if !ok || protocol != unix.IPPROTO_UDP || len(ip) < at+udpLen+cookieAt+4 || be.Uint32(ip[at:]) != dhcpPorts {
		return lease, false
	}
	message := ip[at+udpLen:]
	if message[0] != dhcpReply || be.Uint32(message[cookieAt:]) != dhcpCookie {
		return lease, false
	}
	lease.MAC = ether.MAC(message[clientMACAt:])
	options := message[cookieAt+4:]
	kind, seconds, addr := dhcpOption(options, optionMessageType), dhcpOption(options, optionLeaseTime), netip.AddrFrom4([4]byte(message[yourAddressAt:]))
	if len(kind) != 1 {
		return lease, false
	}
	if kind[0] == dhcpAck && len(seconds) == 4 && addr.IsGlobalUnicast() {
		lease.Addr, lease.Duration = addr, time.Duration(be.Uint32(seconds))*time.Second
		return lease, true
	}
	return lease, kind[0] == dhcpNak
}

func dhcpOption(options []byte, wanted byte) []byte {
	for len(options) >= 2 && options[0] != optionEnd {
		length := 2 + int(options[1])
		switch {
		case options[0] == optionPad:
			length = 1
		case length > len(options):
			return nil
		case options[0] == wanted:
			return options[2:length]
		}
		options = options[length:]
	}
	return nil
}
