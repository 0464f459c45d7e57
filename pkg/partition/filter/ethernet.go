package filter

import (
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// The rules for ports that have Ethernet set.

// UDP ports.
const (
	dhcpServer, dhcpClient = 67, 68
	dhcp6Client            = 546
)

var (
	sourcePort      = transport(0, 2)
	destinationPort = transport(2, 2)
)

func portIn(set string) phrase {
	return phrase{inPort(first), &expr.Lookup{SourceRegister: first, SetName: set}}
}

// addDHCP adds chains for UDP that return unless they have decided.
func (f *Filter) addDHCP() {
	const clientMACAt, moreFragments = 8 + 28, 0x20
	rule := f.subchain("dhcp4")
	rule(portIn(dhcpServerSet), back)
	rule(network(6, 2).hasAnyOf(0x1f, 0xff), back)       // only the first fragment has ports
	rule(sourcePort.is(0, dhcpServer), drop(DHCPServer)) // a relay too
	rule(destinationPort.is(0, dhcpClient), drop(DHCPServer))
	rule(destinationPort.isNot(0, dhcpServer), back)
	// The client's MAC could be in a later fragment, and out of sight.
	rule(network(6, 1).hasAnyOf(moreFragments), drop(Malformed))
	// In another's name, a pod could release its lease or use up the pool.
	rule(transport(clientMACAt, 6).notIn(macSet, inPort), drop(SpoofedMAC))
	rule(destinationPort.is(0, dhcpServer), ipv4.noSource(), accept)

	rule = f.subchain("dhcp6")
	rule(portIn(dhcpServerSet), back)
	rule(destinationPort.is(dhcp6Client>>8, dhcp6Client&0xff), drop(DHCPServer))
}

func checkDHCP(chain string) []phrase {
	return []phrase{protocol.is(unix.IPPROTO_UDP), portIn(ethernetSet), call(chain)}
}

func (f *Filter) addOtherFrames() {
	rule := f.subchain("unknown_mac")
	rule(portIn(ethernetSet), reportClaim())
	rule(drop(SpoofedMAC))

	// Behind a tag, a packet's source would go unchecked. So it would behind a length and
	// a SNAP header with an EtherType (RFC 1042 and 802.1H), which some hosts take.
	rule = f.subchain("other_protocol")
	rule(ethernet(12, 1).masked([]byte{0xf8}, expr.CmpOpEq, []byte{0}), network(0, 5).is(0xaa, 0xaa, 0x03, 0, 0), drop(OtherProtocol))
	rule(portIn(ethernetSet), etherType.isNot(0x81, 0x00), etherType.isNot(0x88, 0xa8), accept)
	rule(drop(OtherProtocol))
}
