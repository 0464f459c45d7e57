package ipoib

import (
	"encoding/binary"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// datagramPayloadAt is where the payload starts in a receive buffer.
const datagramPayloadAt = ib.GRHLen + encapsulationLen

// arrivals holds the IP datagrams of a batch while they are coalesced.
type arrivals struct {
	coalescer *offload.Coalescer
	datagrams []arrival
	shedder   datapath.Shedder
}

type arrival struct {
	buffer  []byte
	toGroup bool
}

func (a *arrivals) init(limits FrameLimits) {
	a.coalescer = offload.NewCoalescer(datapath.BatchSize)
	a.coalescer.UDP, a.coalescer.MaxLen4, a.coalescer.MaxLen6 = limits.UDP, limits.IPv4, limits.IPv6
}

// An origin is what the card knows of a datagram's sender.
type origin struct {
	lid     ib.LID
	address LinkAddr // without a GID if there was no global route header
	toGroup bool
}

// A remotePort is a sender as the card names it, since a message may claim any GID.
type remotePort struct {
	lid ib.LID
	gid ib.GID // tells apart those that share a LID, or have none
}

func (o origin) port() remotePort { return remotePort{o.lid, o.address.GID} }

// Receive takes one datagram.
func (l *lane) Receive(completion *hermon.Completion, buffer *datapath.Buffer) {
	if completion.Status != hermon.StatusSuccess {
		l.drop(dropReceiveFailed)
		l.in.Review()
		return
	}
	datagram := buffer.Bytes[:completion.Length]
	if len(datagram) < datagramPayloadAt {
		l.drop(dropMalformedFromFabric)
		return
	}
	from := origin{lid: completion.SourceLID, address: LinkAddr{QPN: completion.SourceQPN}}
	if completion.HasGRH {
		from.address.GID, from.toGroup = ib.SourceGID(datagram), ib.DestinationGID(datagram).IsMulticast()
	}
	if from.toGroup && (l.isOwn(from.address) || l.in.isPredecessor(from.address)) {
		l.drop(dropOwnMulticast)
		return
	}
	if from.toGroup && l.paused {
		l.drop(dropPaused)
		return
	}
	kind, payload := etherType(binary.BigEndian.Uint16(datagram[ib.GRHLen:])), datagram[datagramPayloadAt:]
	l.traffic.DatagramsReceived.Add(len(payload))
	if t := l.in.tap.Load(); t != nil {
		to := l.link.address.GID
		if from.toGroup {
			to = ib.DestinationGID(datagram)
		}
		capture(t, from.address, to, kind, payload)
	}
	switch {
	case isIP(kind, payload) && !isND(payload):
		l.admit(datagram, from.toGroup)
	case isIP(kind, payload):
		l.translateNDIn(payload, from)
	case kind == typeARP:
		l.translateARPIn(payload, from)
	case kind == typeHandshake:
		l.receiveHandshake(payload, from)
	case kind == typeIPv4 || kind == typeIPv6:
		l.drop(dropMalformedFromFabric)
	default:
		l.drop(dropUnknownType)
	}
}

// admit adds an IP datagram to the batch.
func (l *lane) admit(datagram []byte, toGroup bool) {
	ip := datagram[datagramPayloadAt:]
	if l.arrivals.shedder.Sheds(l.worker, ip) {
		l.drop(dropFloodShed)
		return
	}
	l.arrivals.coalescer.Add(ip)
	l.arrivals.datagrams = append(l.arrivals.datagrams, arrival{datagram, toGroup})
}

// isOwn knows the card's copy of our own multicast, which the bridge has given to
// the local pods already. The host's IPoIB has the same GID but another QPN.
func (l *lane) isOwn(sender LinkAddr) bool {
	return sender.GID == l.link.address.GID &&
		slices.ContainsFunc(l.in.lanes, func(other *lane) bool { return other.datagrams.QP.Number() == sender.QPN })
}

// Flush delivers the batch.
func (l *lane) Flush() {
	if a := &l.arrivals; len(a.datagrams) > 0 {
		for _, merged := range a.coalescer.Finish() {
			first, length := a.datagrams[merged.First], 0
			for _, part := range merged.Parts {
				length += len(part)
			}
			head := first.buffer[datagramPayloadAt-offload.JumboOptionLen : datagramPayloadAt+len(merged.Parts[0])]
			l.deliver(merged.Header, head, merged.Parts[1:], length, first.toGroup)
		}
		a.datagrams = a.datagrams[:0]
	}
	l.drops[dropUplinkRefused] += uint64(l.outbox.Flush(l.uplink))
}

// deliver addresses an IP packet to its pod. The packet starts in head, after
// offload.JumboOptionLen spare bytes, and goes on in rest.
func (l *lane) deliver(h offload.Header, head []byte, rest [][]byte, length int, toGroup bool) {
	start := offload.JumboOptionLen
	if h.GSO == offload.GSOTCPv6 && l.in.config.Limits.JumboOption {
		start = offload.AddJumboOption(&h, head, length)
	} else if h.Jumbo {
		start += offload.RemoveJumboOption(&h, head[start:], length)
	}
	ip := head[start:]
	source, destination := ipAddresses(ip)
	var pod MAC
	switch {
	case destination.IsMulticast():
		pod = multicastMAC(destination)
	case toGroup:
		pod = broadcastMAC
	default:
		var found bool
		if pod, found = l.in.addresses.podFor(destination); !found {
			l.seekPod(destination)
			return
		}
	}
	l.outbox.Add(h, headerFor(pod, neighbourMAC(source), ipType(ip)), ip, rest)
}

// headerFor hides the source of a frame for many pods. Those cross the bridge, which would
// learn as many sources as a host cares to make up.
func headerFor(pod, source MAC, kind etherType) [datapath.EthernetLen]byte {
	if pod.IsGroup() {
		source = agentMAC
	}
	return ethernetHeader(pod, source, kind)
}

// tellPods writes one frame of the instance's own to the bridge.
func (l *lane) tellPods(destination MAC, kind etherType, payload []byte) {
	l.outbox.Add(offload.Header{}, ethernetHeader(destination, agentMAC, kind), payload, nil)
	l.Flush()
}
