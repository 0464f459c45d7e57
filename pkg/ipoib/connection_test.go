package ipoib

import "testing"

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
			l.handleHandshake(request, 0)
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
