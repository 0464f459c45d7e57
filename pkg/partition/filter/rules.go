package filter

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

const isolationChain = "isolation"

// ICMP types.
const (
	icmpRedirect     = 5
	icmpRouterAdvert = 9

	mldReport       = 131
	mldDone         = 132
	ndRouterAdvert  = 134
	ndSolicitation  = 135
	ndAdvertisement = 136
	ndRedirect      = 137
	mldV2Report     = 143
)

var (
	inPort   = meta(expr.MetaKeyIIF)
	outPort  = meta(expr.MetaKeyOIF)
	protocol = meta(expr.MetaKeyL4PROTO) // past any extension headers
	fromPod  = meta(expr.MetaKeyIIFNAME).is([]byte(PodPrefix)...)
	toPod    = meta(expr.MetaKeyOIFNAME).is([]byte(PodPrefix)...)

	// With a VLAN tag, even one that the kernel has taken off, this is the tag's.
	etherType  = ethernet(12, 2)
	isIPv6     = etherType.is(0x86, 0xdd)
	nextHeader = network(6, 1)
	icmpType   = transport(0, 1)
	ndTarget   = transport(8, 16)
)

func (a family) sourceAddress() field { return network(a.source, a.kind.Bytes) }
func (a family) noSource() phrase     { return a.sourceAddress().is(make([]byte, a.kind.Bytes)...) }

// addRules writes each chain before those that lead to it, so a packet travels
// from the bottom of this function to the top.
func (f *Filter) addRules() {
	f.addUnowned()
	f.addOwnership("source4", ipv4, ipv4.sourceAddress())
	f.addOwnership("source6", ipv6, ipv6.sourceAddress())
	f.addOwnership("target6", ipv6, ndTarget)
	f.addDHCP()
	f.addIPv4()
	f.addND()
	f.addICMPv6()
	f.addIPv6()
	if f.kind == Bridged {
		f.addARP()
		f.addOtherFrames()
		f.addBridgeHooks()
	} else {
		rule := f.hook("prerouting", nftables.ChainHookPrerouting)
		rule(fromPod, meta(expr.MetaKeyNFPROTO).is(ipv4.proto), goTo("ipv4"))
		rule(fromPod, goTo("ipv6"))
	}
	if f.isolated {
		// A routed pod may still reach itself through a Service.
		f.hook(isolationChain, nftables.ChainHookForward)(fromPod, toPod, outPort.notIn(hairpinSet, inPort), drop(Isolated))
	}
}

func (f *Filter) addBridgeHooks() {
	rule := f.subchain("frame")
	rule(ethernet(6, 6).notIn(macSet, inPort), goTo("unknown_mac"))
	rule(etherType.is(0x08, 0x00), goTo("ipv4"))
	rule(isIPv6, goTo("ipv6"))
	rule(etherType.is(0x08, 0x06), goTo("arp"))
	rule(goTo("other_protocol"))
	f.hook("prerouting", nftables.ChainHookPrerouting)(fromPod, goTo("frame"))

	rule = f.hook("forward", nftables.ChainHookForward)
	rule(ethernet(0, 1).masked([]byte{1}, expr.CmpOpEq, []byte{0}), accept) // unicast
	// Every pod answers the instance's query at once. If each also got all the answers,
	// which are meant for routers, a full node would stand still.
	rule(ethernet(0, 6).is(0x33, 0x33, 0, 0, 0, 0x16), toPod, protocol.is(unix.IPPROTO_ICMPV6), icmpType.is(mldV2Report), drop(Withheld))
	rule(ethernet(0, 6).is(0x01, 0x00, 0x5e, 0, 0, 0x16), toPod, protocol.is(unix.IPPROTO_IGMP), drop(Withheld))
	// A pod that heard its own address announced would take it for a duplicate.
	rule(ethernet(0, 2).is(0x33, 0x33), isIPv6, nextHeader.is(unix.IPPROTO_ICMPV6),
		icmpType.is(ndAdvertisement), ndTarget.in(ipv6.owned, outPort), drop(Withheld))

	// The bridge is no host: its namespace's IP stack has no use for broadcasts.
	rule = f.hook("input", nftables.ChainHookInput)
	rule(ethernet(0, 1).hasAnyOf(1), drop(Withheld))
	rule(drop(ToBridge))
}

// addOwnership adds a chain that returns only if the pod may use an address.
func (f *Filter) addOwnership(name string, a family, address field) {
	rule := f.subchain(name)
	rule(address.in(a.owned, inPort), back)
	rule(address.in(a.allowed, inPort), back)
	rule(goTo("unowned"))
}

func (f *Filter) addUnowned() {
	rule := f.subchain("unowned")
	if f.kind == Bridged {
		rule(reportClaim())
	}
	rule(drop(SpoofedAddress))
}

func (f *Filter) addARP() {
	sender := network(14, 4)
	f.addOwnership("arp_sender", ipv4, sender)
	f.addOwnership("arp_target", ipv4, network(24, 4))
	rule := f.subchain("arp")
	rule(network(0, 6).isNot(0, unix.ARPHRD_ETHER, 0x08, 0x00, 6, 4), drop(Malformed))
	rule(network(8, 6).notIn(macSet, inPort), drop(SpoofedMAC))
	// A probe has no sender, and says that its target is about to be used.
	rule(sender.is(0, 0, 0, 0), goTo("arp_target"))
	rule(goTo("arp_sender"))
}

func (f *Filter) addIPv4() {
	rule := f.subchain("icmp4")
	rule(network(6, 2).hasAnyOf(0x1f, 0xff), goTo("source4")) // only the first fragment has a type
	rule(icmpType.is(icmpRedirect), drop(RouterMessage))
	rule(icmpType.is(icmpRouterAdvert), drop(RouterMessage))
	rule(goTo("source4"))

	rule = f.subchain("ipv4")
	rule(protocol.is(unix.IPPROTO_TCP), goTo("source4"))
	rule(protocol.is(unix.IPPROTO_ICMP), goTo("icmp4"))
	rule(protocol.is(unix.IPPROTO_IGMP), ipv4.noSource(), accept)
	rule(checkDHCP("dhcp4")...)
	rule(protocol.exists(), goTo("source4"))
	rule(drop(Malformed))
}

func (f *Filter) addIPv6() {
	rule := f.subchain("ipv6")
	rule(nextHeader.is(unix.IPPROTO_TCP), goTo("source6"))
	rule(checkDHCP("dhcp6")...)
	rule(nextHeader.is(unix.IPPROTO_UDP), goTo("source6"))
	// Headers behind a fragment header could push the ICMP type out of the first
	// fragment, and out of sight.
	for _, header := range []byte{unix.IPPROTO_HOPOPTS, unix.IPPROTO_ROUTING, unix.IPPROTO_FRAGMENT, unix.IPPROTO_DSTOPTS} {
		rule(fragmentHeader(0, 1).is(header), drop(Malformed))
	}
	rule(protocol.is(unix.IPPROTO_ICMPV6), goTo("icmp6"))
	rule(protocol.exists(), goTo("source6"))
	rule(drop(Malformed))
}

func (f *Filter) addICMPv6() {
	rule := f.subchain("icmp6")
	rule(fragmentHeader(2, 2).hasAnyOf(0xff, 0xf8), goTo("source6")) // only the first fragment has a type
	rule(icmpType.is(ndRouterAdvert), drop(RouterMessage))
	rule(icmpType.is(ndRedirect), drop(RouterMessage))
	rule(icmpType.is(ndSolicitation), goTo("nd"))
	rule(icmpType.is(ndAdvertisement), goTo("nd"))
	for _, report := range []byte{mldReport, mldDone, mldV2Report} {
		rule(icmpType.is(report), ipv6.noSource(), accept)
	}
	rule(icmpType.exists(), goTo("source6"))
	rule(drop(Malformed))
}

func (f *Filter) addND() {
	// Rules cannot walk a list of options, so a message may have one at most.
	const bare, withOption, nonce = 24, 32, 14
	length := network(4, 2)
	rule := f.subchain("nd_options")
	rule(length.is(0, bare), back)
	rule(length.isNot(0, withOption), drop(Malformed))
	if f.kind == Bridged {
		rule(transport(bare, 1).isNot(nonce), transport(bare+2, 6).notIn(macSet, inPort), drop(SpoofedMAC))
	}

	rule = f.subchain("nd")
	rule(nextHeader.isNot(unix.IPPROTO_ICMPV6), drop(Malformed))
	rule(call("nd_options"))
	rule(icmpType.is(ndSolicitation), ipv6.noSource(), goTo("target6")) // duplicate detection
	rule(icmpType.is(ndAdvertisement), call("target6"))
	rule(goTo("source6"))
}
