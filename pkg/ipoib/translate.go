package ipoib

import (
	"net/netip"

	"github.com/ib-cni/ib-cni/pkg/offload"
)

// A resolution is what ARP and ND have in common.
type resolution struct {
	// subject is the address that the sender speaks for: unspecified in a probe.
	subject netip.Addr
	// asks is the address that the sender looks for, if it does.
	asks netip.Addr
	// to is where an answer is bound.
	to netip.Addr
	// announces is set if the sender only says where its own address is.
	announces bool
}

func (m arpMessage) resolution() resolution {
	if m.operation == arpRequest {
		return resolution{subject: m.sender, asks: m.target, announces: m.sender == m.target}
	}
	return resolution{subject: m.sender, to: m.target, announces: m.sender == m.target}
}

func (m ndMessage) resolution() resolution {
	if m.kind() == neighbourSolicitation {
		return resolution{subject: m.subject(), asks: m.target()}
	}
	return resolution{subject: m.subject(), to: m.destination, announces: m.kind() == neighbourAdvertisement && m.destination.IsMulticast()}
}

func (r resolution) isProbe() bool { return r.subject.IsUnspecified() }

// isForAll holds for announcements, and for what routers say and are asked.
func (r resolution) isForAll() bool {
	return r.asks == r.subject || r.to == r.subject || r.to.IsMulticast()
}

func (l *lane) translateARPOut(p *packet) {
	m, ok := ethernetARP.parse(p.payload())
	if !ok {
		l.drop(dropMalformedFromPod)
		return
	}
	if !l.leavesNode(p, m.resolution()) {
		return
	}
	to := p.destination()
	if to == neighbourMAC(netip.IPv4Unspecified()) { // a prober has no address to be found by
		to = broadcastMAC
	}
	m.senderHardware = l.link.address.appendTo(nil)
	l.compose(to, p.source(), typeARP, ipoibARP.marshal(m), l.route)
}

func (l *lane) translateNDOut(p *packet) {
	if p.offload.GSO == offload.GSONone {
		offload.FinishChecksum(p.offload, p.payload())
	}
	m, ok := ethernetND.parse(p.payload())
	if !ok {
		l.drop(dropMalformedFromPod)
		return
	}
	r := m.resolution()
	if m.kind() == redirect { // its option is a third party's, whom the host can ask
		m.hardware, r.subject = nil, m.source
	}
	if !l.leavesNode(p, r) {
		return
	}
	if m.hardware != nil {
		m.hardware = l.link.address.appendTo(nil)
	}
	l.compose(p.destination(), p.source(), typeIPv6, ipoibND.marshal(m), l.route)
}

// leavesNode learns from what a pod says, and reports whether other hosts need to
// hear it. They do not if it is meant for a pod on the same bridge, or for us.
func (l *lane) leavesNode(p *packet, r resolution) bool {
	if !l.spend(l.budgetOf(p.source()).resolutions) {
		return false
	}
	if l.in.addresses.learn(r.subject, p.source()) && p.destination() == agentMAC {
		l.announce(r.subject) // peers may know it by a predecessor's link address
	}
	if p.destination() == agentMAC {
		return false
	}
	return !r.asks.IsValid() || r.isForAll() || !l.in.addresses.isAssigned(r.asks)
}

func (l *lane) translateARPIn(payload []byte, from origin) {
	m, ok := ipoibARP.parse(payload)
	if !ok {
		l.drop(dropMalformedFromFabric)
		return
	}
	pod, concerned := l.hear(m.resolution(), from, m.senderHardware)
	if !concerned {
		return
	}
	mac := neighbourMAC(m.sender)
	m.senderHardware = mac[:]
	translated := ethernetARP.marshal(m)
	if m.operation == arpReply && !pod.IsGroup() {
		copy(ethernetARP.targetHardware(translated), pod[:])
	}
	l.outbox.Add(offload.Header{}, headerFor(pod, mac, typeARP), translated, nil)
}

func (l *lane) translateNDIn(ip []byte, from origin) {
	m, ok := ipoibND.parse(ip)
	if !ok {
		l.drop(dropMalformedFromFabric)
		return
	}
	r := m.resolution()
	if m.kind() == redirect && m.hardware == nil {
		r.subject = m.source
	}
	pod, concerned := l.hear(r, from, m.hardware)
	if !concerned {
		return
	}
	if pod.IsGroup() && m.destination.IsMulticast() {
		pod = multicastMAC(m.destination)
	}
	if m.hardware != nil {
		mac := neighbourMAC(m.subject())
		m.hardware = mac[:]
	}
	l.outbox.Add(offload.Header{}, headerFor(pod, neighbourMAC(m.source), typeIPv6), ethernetND.marshal(m), nil)
}

// hear acts on ARP or ND from the fabric, and returns which pods are to see it.
// A question goes only to the pod that it is about, so that the broadcasts of a
// large partition are not multiplied by the pods of a node.
func (l *lane) hear(r resolution, from origin, hardware []byte) (pod MAC, concerned bool) {
	if hardware != nil {
		if from.address = parseLinkAddr(hardware); !from.address.isUnicast() {
			l.drop(dropMalformedFromFabric)
			return MAC{}, false
		}
	}
	if from.address == l.link.address {
		l.drop(dropMalformedFromFabric)
		return MAC{}, false
	}
	if hardware != nil {
		l.in.noteAnswer(r.subject, from.address)
	}
	verdict := l.in.addresses.judge(r, from.address, l.link.address)
	if verdict.conflict {
		l.later(func() { l.in.watchConflict(r.subject) })
	} else if hardware != nil && isHostAddress(r.subject) {
		// By mail, which each lane reads before the frames that a pod sends in return.
		wanted := verdict.answer || verdict.pod != MAC{} && !r.isForAll()
		for _, other := range l.in.lanes {
			if !other.tryDo(func() { other.learn(r.subject, from.address, from.lid, wanted) }) {
				l.drop(dropWorkerBehind)
			}
		}
	}
	switch {
	case verdict.answer && l.paused:
		l.drop(dropPaused)
	case verdict.answer:
		l.later(func() { l.answer(r, from.address, verdict.conflict || r.isProbe()) })
	case verdict.pod == MAC{} && !verdict.conflict && r.asks.IsValid() && !from.toGroup: // one put to all is for somebody else
		l.drop(dropNotOurs)
	}
	return verdict.pod, verdict.pod != MAC{}
}
