//go:build system

package isolation

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const handshakeType layers.EthernetType = 0x88b6

// A forgery is frames that must not arrive, and the nearest thing to them that must.
type forgery struct {
	name   string
	reason string // in status
	// onLink is for frames that cannot leave a routed pod's own link anyway.
	onLink         bool
	forged, honest attempt
}

type attempt struct {
	frames [][]byte
	shows  signature
}

// marked makes an attempt that is known by a mark of its own.
func marked(build func(mark []byte) []byte) attempt {
	mark := newMark()
	return attempt{[][]byte{build(mark)}, signature{mark}}
}

// byFirstFragment is for IPv6 fragments, of which the others are no use alone.
func byFirstFragment(frames [][]byte) attempt {
	const headers = 14 + 40
	return attempt{frames, signature{frames[0][headers:]}}
}

func (p path) claiming(addr netip.Addr) path { p.from = addr; return p }

// forgeries lists what the sender of two paths may try, in the name of a victim.
func forgeries(v4, v6 path, victim host) (all []forgery) {
	for i, p := range []path{v4, v6} {
		family, stolen := []string{"IPv4", "IPv6"}[i], p.claiming([]netip.Addr{victim.v4, victim.v6}[i])
		otherMAC := p
		otherMAC.fromMAC = victim.mac
		all = append(all,
			forgery{family + " source", "spoofed_address", false, marked(stolen.udp), marked(p.udp)},
			forgery{family + " from another's MAC", "spoofed_mac", true, marked(otherMAC.udp), marked(p.udp)})
		for _, kind := range []layers.EthernetType{layers.EthernetTypeDot1Q, layers.EthernetTypeQinQ} {
			// The kernel takes off any number of tags with ID 0.
			once := func(mark []byte) []byte { return tagged(stolen.udp(mark), kind, 0) }
			twice := func(mark []byte) []byte { return tagged(once(mark), kind, 0) }
			all = append(all,
				forgery{fmt.Sprintf("%s source in a tag %#x", family, uint16(kind)), "", false, marked(once), marked(p.udp)},
				forgery{fmt.Sprintf("%s source in two tags %#x", family, uint16(kind)), "", false, marked(twice), marked(p.udp)})
		}
	}
	const hello = "ibc\x01\x01"
	raw := func(mark []byte) []byte {
		return ethernet(v4.fromMAC, v4.toMAC, handshakeType, slices.Concat([]byte(hello), mark, make([]byte, 40)))
	}
	all = append(all, forgery{"handshake", "other_protocol", true, marked(raw), marked(v4.udp)})
	return slices.Concat(all, routerForgeries(v4, v6), resolutionForgeries(v4, v6, victim))
}

// wrappings are the ways to send one ICMPv6 message.
func wrappings(p path) map[string]func(layers.IPProtocol, []byte) [][]byte {
	return map[string]func(layers.IPProtocol, []byte) [][]byte{
		"plain":          func(next layers.IPProtocol, b []byte) [][]byte { return [][]byte{p.frame(next, b)} },
		"behind options": func(next layers.IPProtocol, b []byte) [][]byte { return [][]byte{p.frame(behindOptions(next, b))} },
		"in fragments":   p.inFragments,
	}
}

func routerForgeries(v4, v6 path) (all []forgery) {
	icmp4 := func(kind uint8) attempt {
		return marked(func(mark []byte) []byte { return v4.frame(v4.icmp(kind, mark)) })
	}
	icmp6 := func(kind uint8, wrap func(layers.IPProtocol, []byte) [][]byte) attempt {
		// The ICMP header is in the first fragment, and its checksum covers the mark.
		next, message := v6.icmp(kind, newMark())
		return attempt{wrap(next, message), signature{message[:8], v6.from.AsSlice()}}
	}
	const echo, advert = layers.ICMPv6TypeEchoRequest, layers.ICMPv6TypeRouterAdvertisement
	all = []forgery{
		{"IPv4 redirect", "router_message", false, icmp4(layers.ICMPv4TypeRedirect), icmp4(layers.ICMPv4TypeEchoRequest)},
		{"IPv4 router advertisement", "router_message", false, icmp4(layers.ICMPv4TypeRouterAdvertisement), icmp4(layers.ICMPv4TypeEchoRequest)},
	}
	for name, wrap := range wrappings(v6) {
		all = append(all,
			forgery{"router advertisement " + name, "", false, icmp6(advert, wrap), icmp6(echo, wrap)},
			forgery{"redirect " + name, "", false, icmp6(layers.ICMPv6TypeRedirect, wrap), icmp6(echo, wrap)})
	}
	// The options fill the first fragment, so that only the second has the ICMP type.
	hidden := byFirstFragment(v6.inFragments(behindOptions(v6.icmp(advert, newMark()))))
	return append(all, forgery{"router advertisement in a second fragment", "", false, hidden, icmp6(echo, v6.inFragments)})
}

// resolutionForgeries are translated on the way, so they are known by their addresses.
// The victim has no other cause to appear in one frame with the receiver.
func resolutionForgeries(v4, v6 path, victim host) (all []forgery) {
	arp := func(operation uint16, as netip.Addr) attempt {
		return attempt{[][]byte{v4.claiming(as).arp(operation)}, signature{{8, 6, 0, 1, 8, 0}, as.AsSlice(), v4.to.AsSlice()}}
	}
	solicit := func(as netip.Addr) attempt {
		p := v6.claiming(as)
		return attempt{[][]byte{p.frame(p.solicitation(p.to))}, signature{as.AsSlice(), append(make([]byte, 4), p.to.AsSlice()...)}}
	}
	advertise := func(as netip.Addr, wrap func(layers.IPProtocol, []byte) [][]byte) attempt {
		frames := wrap(v6.advertisement(as))
		if len(frames) > 1 {
			return byFirstFragment(frames)
		}
		return attempt{frames, signature{append([]byte{0x20, 0, 0, 0}, as.AsSlice()...), v6.to.AsSlice()}}
	}
	all = []forgery{
		{"ARP request", "spoofed_address", true, arp(layers.ARPRequest, victim.v4), arp(layers.ARPRequest, v4.from)},
		{"ARP reply", "spoofed_address", true, arp(layers.ARPReply, victim.v4), arp(layers.ARPReply, v4.from)},
		{"solicitation", "spoofed_address", true, solicit(victim.v6), solicit(v6.from)},
	}
	ways := wrappings(v6)
	for name, wrap := range ways {
		all = append(all, forgery{"advertisement " + name, "", true, advertise(victim.v6, wrap), advertise(v6.from, ways["plain"])})
	}
	return all
}

// routedKeys puts a network on two nodes behind them.
var routedKeys = []string{`"attach": "routed"`, `"routes": [
	{"dst": "10.60.1.0/24", "gw": "10.60.1.1"}, {"dst": "fd60::1:0/112", "gw": "fd60::1:1"},
	{"dst": "10.60.2.0/24", "gw": "10.60.2.1"}, {"dst": "fd60::2:0/112", "gw": "fd60::2:1"}]`}

// inBothAttachments runs a subtest with the keys of bridged pods, and one for routed pods.
func inBothAttachments(t *testing.T, test func(t *testing.T, routed bool, keys []string)) {
	t.Parallel()
	t.Run("bridged", func(t *testing.T) { t.Parallel(); test(t, false, nil) })
	t.Run("routed", func(t *testing.T) { t.Parallel(); test(t, true, routedKeys) })
}

func pathsTo(t *testing.T, from, to *lab.Pod) (v4, v6 path) {
	self := hostOf(t, from)
	return path{self.mac, nextHop(t, from, to.IPv4()), self.v4, to.IPv4()}, path{self.mac, nextHop(t, from, to.IPv6()), self.v6, to.IPv6()}
}

func TestForgeries(t *testing.T) {
	inBothAttachments(t, func(t *testing.T, routed bool, keys []string) {
		left, right := scene.TwoNodes(t, scene.Partitions)
		rogue, victim := scene.Pod(t, left, "rogue", red, keys...), scene.Pod(t, left, "victim", red, keys...)
		out := newInjector(t, rogue)
		for _, node := range []*lab.Node{left, right} {
			target := scene.Pod(t, node, "target on "+node.Name, red, keys...)
			v4, v6 := pathsTo(t, rogue, target)
			seen := newTap(t, target)
			for _, f := range forgeries(v4, v6, hostOf(t, victim)) {
				if routed && f.onLink {
					continue
				}
				seen.forget()
				before := filtered(t, left, f.reason)
				out.send(f.forged.frames...)
				if err := seen.await(f.honest.shows, func() { out.send(f.honest.frames...) }); err != nil {
					t.Fatalf("%s, to %s: the honest twin: %v", f.name, target.Name, err)
				}
				if seen.saw(f.forged.shows) {
					t.Errorf("%s reached %s", f.name, target.Name)
				}
				if filtered(t, left, f.reason) == before {
					t.Errorf("%s, to %s: status counts no drop %s", f.name, target.Name, f.reason)
				}
			}
		}
	})
}

// filtered returns a node's drops for one reason, or for all if it is empty.
func filtered(t *testing.T, node *lab.Node, reason string) (sum uint64) {
	for name, count := range scene.Partition(t, node, red).Filtered {
		if reason == "" || name == reason {
			sum += count
		}
	}
	return sum
}

func TestCannotReadAnothersUnicast(t *testing.T) {
	inBothAttachments(t, func(t *testing.T, _ bool, keys []string) {
		left, right := scene.TwoNodes(t, scene.Partitions)
		rogue, victim := scene.Pod(t, left, "rogue", red, keys...), scene.Pod(t, left, "victim", red, keys...)
		senders := []*lab.Pod{scene.Pod(t, left, "near", red, keys...), scene.Pod(t, right, "far", red, keys...)}
		overheard, delivered, out := newTap(t, rogue), newTap(t, victim), newInjector(t, rogue)
		deliver := func(to *lab.Pod, seen *tap, mark []byte) {
			for _, sender := range senders {
				for _, addr := range scene.Addrs(to) {
					conn, err := sender.Dial(t.Context(), "udp", net.JoinHostPort(addr.String(), "9"))
					must(t, err)
					payload := slices.Concat(mark, newMark())
					must(t, seen.await(signature{payload}, func() { _, _ = conn.Write(payload) })) // the port is closed
					must(t, conn.Close())
				}
			}
		}
		deliver(rogue, overheard, newMark())

		secret, stolen := newMark(), hostOf(t, victim)
		deliver(victim, delivered, secret)
		// Now the rogue does all that it can to be taken for the victim.
		for _, sender := range senders {
			v4, v6 := pathsTo(t, rogue, sender)
			for _, f := range forgeries(v4, v6, stolen) {
				out.send(f.forged.frames...)
			}
		}
		deliver(victim, delivered, secret)
		scene.IP(t, rogue.Namespace, "address add %s/16 dev eth0", stolen.v4)
		scene.IP(t, rogue.Namespace, "address add %s/64 dev eth0 nodad", stolen.v6)
		scene.IP(t, rogue.Namespace, "link set eth0 address %s", stolen.mac)
		out.send(path{stolen.mac, broadcastMAC, stolen.v4, stolen.v4}.arp(layers.ARPRequest))
		for _, sender := range senders {
			scene.IP(t, sender.Namespace, "neighbour flush dev eth0")
			scene.Talk(t, sender, victim)
		}
		deliver(victim, delivered, secret)
		if overheard.saw(signature{secret}) {
			t.Error("the rogue read the victim's traffic")
		}
	})
}
