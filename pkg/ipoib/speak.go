package ipoib

import (
	"net/netip"
	"time"
)

// This file has the ARP and ND that the instance says itself.

// announceDelays repeat an announcement, since a standard host that misses it
// would send to a dead queue pair until its own cache expires.
var announceDelays = [...]time.Duration{100 * time.Millisecond, 400 * time.Millisecond, 1500 * time.Millisecond}

// moveDelays are for addresses that peers know by another link address. They go on for
// longer, for a peer whose link or membership was away at first.
var moveDelays = append(announceDelays[:], 3*time.Second, 10*time.Second)

// ask looks for addr on the fabric. With an unspecified asker, that is a probe.
func (l *lane) ask(addr, asker netip.Addr) {
	hardware := l.link.address.appendTo(nil)
	if addr.Is4() {
		l.sayARP(broadcastMAC, arpMessage{arpRequest, hardware, asker, addr})
		return
	}
	if asker.IsUnspecified() {
		hardware = nil
	}
	l.sayND(newNeighbourMessage(neighbourSolicitation, 0, asker, solicitedNode(addr), addr, hardware))
}

// answer speaks for an address that no pod on the bridge answers for, or defends
// one against a rival.
func (l *lane) answer(question resolution, asker LinkAddr, isRival bool) {
	addr, hardware := question.asks, l.link.address.appendTo(nil)
	switch {
	case addr.Is4():
		if p := l.peerAt(asker); p != nil {
			reply := ipoibARP.marshal(arpMessage{arpReply, hardware, addr, question.subject})
			l.compose(MAC{}, agentMAC, typeARP, reply, func(packet *packet) { l.sendToPeer(p, packet) })
		}
	case isRival:
		l.announce(addr)
	default:
		l.sayND(newNeighbourMessage(neighbourAdvertisement, flagSolicited|flagOverride, addr, question.subject, addr, hardware))
	}
}

// announce tells the fabric that addr is here.
func (l *lane) announce(addr netip.Addr) {
	hardware := l.link.address.appendTo(nil)
	if addr.Is4() {
		l.sayARP(broadcastMAC, arpMessage{arpRequest, hardware, addr, addr})
	} else {
		l.sayND(newNeighbourMessage(neighbourAdvertisement, l.in.addresses.advertisementFlags(addr), addr, allNodes, addr, hardware))
	}
}

func (l *lane) announceRepeatedly(addrs []netip.Addr, delays []time.Duration) {
	for _, addr := range addrs {
		if l.in.addresses.isInUse(addr) {
			l.announce(addr)
		}
	}
	if len(delays) > 0 {
		l.after(delays[0], func() { l.announceRepeatedly(addrs, delays[1:]) })
	}
}

func (in *Instance) announceAll() {
	l := in.lanes[0]
	l.do(func() { l.announceRepeatedly(in.addresses.inUse(), moveDelays) })
}

// Each pod's kernel takes its announcement on the worker's time, so a full node gets them
// in rounds.
const (
	podsPerRound = 16
	roundPause   = 5 * time.Millisecond
)

// announceOnBridge corrects pods that knew addr as remote, or as another pod's. It spares
// the holder, whose kernel would log that its address is taken.
func (l *lane) announceOnBridge(addr netip.Addr, holder MAC, pods []MAC) {
	if current, _ := l.in.addresses.podFor(addr); current != holder {
		return
	}
	var kind etherType
	var message []byte
	if addr.Is4() {
		kind, message = typeARP, ethernetARP.marshal(arpMessage{arpRequest, holder[:], addr, addr})
	} else {
		kind, message = typeIPv6, ethernetND.marshal(newNeighbourMessage(neighbourAdvertisement, l.in.addresses.advertisementFlags(addr), addr, allNodes, addr, holder[:]))
	}
	round := pods[:min(len(pods), podsPerRound)]
	for _, pod := range round {
		if pod != holder {
			l.tellPods(pod, kind, message)
		}
	}
	if rest := pods[len(round):]; len(rest) > 0 {
		l.after(roundPause, func() { l.announceOnBridge(addr, holder, rest) })
	}
}

// seekPod drops a packet for an unknown address. If some pod may use that address,
// it asks which does: a restarted instance has not heard.
func (l *lane) seekPod(addr netip.Addr) {
	l.drop(dropNotOurs)
	if !l.in.addresses.isAllowed(addr) || !l.budgetOf(agentMAC).resolutions.Allow() {
		return
	}
	l.later(func() {
		if addr.Is4() {
			l.tellPods(broadcastMAC, typeARP, ethernetARP.marshal(arpMessage{arpRequest, agentMAC[:], netip.IPv4Unspecified(), addr}))
			return
		}
		group := solicitedNode(addr)
		l.tellPods(multicastMAC(group), typeIPv6, ethernetND.marshal(newNeighbourMessage(neighbourSolicitation, 0, agentIPv6, group, addr, agentMAC[:])))
	})
}

func (l *lane) sayARP(to MAC, m arpMessage) {
	l.say(to, typeARP, ipoibARP.marshal(m))
}

func (l *lane) sayND(m ndMessage) {
	to := neighbourMAC(m.destination)
	if m.destination.IsMulticast() {
		to = multicastMAC(m.destination)
	}
	l.say(to, typeIPv6, ipoibND.marshal(m))
}

func (l *lane) say(to MAC, kind etherType, message []byte) {
	if !l.paused { // or it would draw peers away from the instance that is not
		l.compose(to, agentMAC, kind, message, l.route)
	}
}
