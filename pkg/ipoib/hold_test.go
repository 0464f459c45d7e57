package ipoib

import (
	"net/netip"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

func TestCrowdedQueueRemembersBoundedSenders(t *testing.T) {
	n, q := &node{}, holdQueue{bytes: maxHeldConnection / 2}
	for sender := netip.MustParseAddr("fd00::1"); sender.As16()[14] < 0x20; sender = sender.Next() {
		q.isCrowdedBy(&packet{frame: n.ipFrame(offload.Header{}, udpPacket(t, sender, allNodes, 7, nil))}, maxHeldConnection)
	}
	if len(q.crowding) > maxCrowd {
		t.Errorf("%d senders are remembered", len(q.crowding))
	}
}

// A connection may say goodbye after its peer was retired, and nothing would
// ever empty that queue.
func TestRetiredDestinationHoldsNothing(t *testing.T) {
	l := &lane{worker: &datapath.Worker{}}
	p := &peer{lane: l}
	p.destination = destination{locator: p, locating: true}
	l.retire(&p.destination)
	l.sendTo(&p.destination, &packet{frame: make([]byte, payloadAt), control: true})
	if l.held != 0 || l.drops[dropNoPath] != 1 {
		t.Errorf("%d bytes are held and %d packets dropped, want 0 and 1", l.held, l.drops[dropNoPath])
	}
}

func TestNewFramesEmptyAConnectionsQueueInOrder(t *testing.T) {
	_, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	a.connectTo(b)
	const held = 10
	var frames [][]byte
	for number := range byte(2 * held) {
		frames = append(frames, a.ipFrame(offload.Header{}, udpPacket(t, a.ipv4, b.ipv4, 7, []byte{0xfe, number})))
	}
	a.callLanes(func(l *lane) { // so no completion can empty the queue
		c := l.neighbours[neighbourMAC(b.ipv4)].peer.connection
		for i, frame := range frames {
			if i < held {
				l.hold(&c.held, &packet{frame: frame}, maxHeldConnection)
			} else {
				l.recast(&packet{frame: frame}, offload.Header{}, frame[payloadAt:], nil, c.send)
			}
		}
		if !c.held.isEmpty() {
			t.Errorf("%d frames are still held", len(c.held.packets))
		}
	})
	for number := range byte(len(frames)) {
		got := b.next(patience, func(frame []byte) bool { return frame[len(frame)-2] == 0xfe })
		if got == nil || got[len(got)-1] != number {
			t.Fatalf("frame %d is %x", number, got)
		}
	}
}

func TestCatchingUpWaitsForNoBufferOfItsOwnBatch(t *testing.T) {
	_, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	a.connectTo(b)
	frame := a.tcpFrame(b.ipv4, 1, make([]byte, 50*2004), 2004)
	a.callLanes(func(l *lane) {
		c := l.neighbours[neighbourMAC(b.ipv4)].peer.connection
		l.hold(&c.held, &packet{frame: frame}, maxHeldConnection)
		for l.worker.HasBuffer(len(frame)) {
			defer l.worker.Allocate(len(frame)).Release()
		}
		if c.catchUp(); c.held.isEmpty() || l.drops[dropNoBuffer] > 0 {
			t.Error("a held frame was dropped for want of a buffer")
		}
	})
}
