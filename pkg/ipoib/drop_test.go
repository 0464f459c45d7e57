package ipoib

import (
	"net/netip"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func TestWhatIsLetGoIsCounted(t *testing.T) {
	_, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	own, other, stranger := a.link.Load().address, b.link.Load().address, netip.MustParseAddr("10.0.0.99")
	ask := func(from LinkAddr, sender, target netip.Addr, toGroup bool) func(*lane) {
		return func(l *lane) {
			l.translateARPIn(ipoibARP.marshal(arpMessage{arpRequest, from.appendTo(nil), sender, target}), origin{toGroup: toGroup})
		}
	}
	signal := func(s step) func(*lane) {
		return func(l *lane) { l.handleHandshake(handshake{step: s, from: other, id: 1}, remotePort{}) }
	}
	paused := func(act func(*lane)) func(*lane) {
		return func(l *lane) {
			l.paused = true
			act(l)
			l.paused = false
		}
	}
	multicast := func(l *lane) {
		datagram := datagramOf(typeIPv4, udpPacket(t, b.ipv4, allHosts, 7, nil))
		copy(datagram[ib.GRHLen-len(ib.GID{}):], l.link.broadcast.MGID[:])
		l.Receive(&hermon.Completion{Length: uint32(len(datagram)), HasGRH: true}, &datapath.Buffer{Bytes: datagram})
	}
	for _, test := range []struct {
		name   string
		act    func(*lane)
		reason dropReason
		count  uint64
	}{
		{"a question to all about a stranger", ask(other, b.ipv4, stranger, true), dropNotOurs, 0},
		{"a question to us about a pod", ask(other, b.ipv4, a.ipv4, false), dropNotOurs, 0},
		{"a question to us about a stranger", ask(other, b.ipv4, stranger, false), dropNotOurs, 1},
		{"a question from our own link address", ask(own, b.ipv4, a.ipv4, false), dropMalformedFromFabric, 1},
		{"a probe while paused", paused(ask(other, netip.IPv4Unspecified(), a.ipv4, false)), dropPaused, 1},
		{"multicast while paused", paused(multicast), dropPaused, 1},
		{"an answer to no request", signal(stepReady), dropStrayHandshake, 1},
		{"a goodbye to no connection", signal(stepGoodbye), dropStrayHandshake, 1},
		{"a fence for another connection", func(l *lane) {
			l.handleHandshake(handshake{step: stepRequest, from: other, id: 2}, remotePort{})
			signal(stepFence)(l)
		}, dropStrayHandshake, 1},
		{"a failed message on a closed connection", func(l *lane) {
			(&inbound{lane: l, phase: phaseClosed}).Receive(&hermon.Completion{Status: hermon.StatusSuccess + 1}, nil)
		}, dropReceiveFailed, 1},
	} {
		a.callLanes(func(l *lane) {
			want := l.drops
			want[test.reason] += test.count
			if test.act(l); l.drops != want {
				t.Errorf("%s: the drops are %v, want %d more %s: %v", test.name, l.drops, test.count, dropNames[test.reason], want)
			}
		})
	}
}
