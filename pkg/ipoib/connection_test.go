package ipoib

import (
	"testing"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// Each attempt loses what is sent until the stall is noticed, so they must grow rare.
func TestConnectionsThatCarryNothingAreTriedLessOften(t *testing.T) {
	_, a, b := startPair(t, nodeOptions{card: &instantCard{losesReliable: true}}, nodeOptions{})
	failuresAfterAStall := func() (failures int) {
		a.connectTo(b)
		eventually(t, "the connection is given up", func() (gone bool) {
			a.send(udpPacket(t, a.ipv4, b.ipv4, 7, nil))
			a.callLanes(func(l *lane) {
				p := l.neighbours[neighbourMAC(b.ipv4)].peer
				gone, failures = p.connection == nil || p.connection.phase != phaseOpen, p.failures
			})
			return gone
		})
		return failures
	}
	if first, second := failuresAfterAStall(), failuresAfterAStall(); second <= first {
		t.Errorf("the count of failures went from %d to %d", first, second)
	}
}

// A card takes far longer to make a queue pair than a peer takes to ask for one.
func TestRepeatedRequestsMakeBoundedQueuePairs(t *testing.T) {
	card := &instantCard{}
	_, a, b := startPair(t, nodeOptions{card: card}, nodeOptions{})
	request := handshake{step: stepRequest, from: b.link.Load().address}
	a.callLanes(func(l *lane) {
		for request.id = range uint64(2 * maxConnections) {
			l.handleHandshake(request, remotePort{lid: ib.LID(request.id)})
		}
		l.hangUpAll()
	})
	eventually(t, "every place is free again", func() (free bool) {
		a.callLanes(func(l *lane) { free = l.worker.Usage.Inbound == 0 })
		return free
	})
	a.stop()
	if made := card.madeReliable.Load(); made > maxConnections {
		t.Errorf("%d queue pairs were made at once, want at most %d", made, maxConnections)
	}
}

func TestOnePortLeavesPlacesForOthers(t *testing.T) {
	_, a, b := startPair(t, nodeOptions{card: &instantCard{}}, nodeOptions{})
	a.callLanes(func(l *lane) {
		request := handshake{step: stepRequest, from: b.link.Load().address}
		for i := range maxConnections {
			request.from.QPN, request.from.GID[15] = ib.QPN(100+i), byte(i)
			l.handleHandshake(request, remotePort{lid: 100})
		}
		if held := l.worker.Usage.Inbound; held != maxConnectionsPerPort {
			t.Errorf("one port holds %d places, want %d", held, maxConnectionsPerPort)
		}
		request.from.QPN++
		if l.handleHandshake(request, remotePort{lid: 101}); l.inbound[inboundKey{from: request.from}] == nil {
			t.Error("another port is refused")
		}
		l.hangUpAll()
	})
	eventually(t, "no port holds a place", func() (free bool) {
		a.callLanes(func(l *lane) { free = len(l.places) == 0 })
		return free
	})
}
