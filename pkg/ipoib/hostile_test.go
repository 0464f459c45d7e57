package ipoib

import (
	"encoding/binary"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// A victim is a running instance that is fed bytes past its card and its uplink.
// Whatever it then gives the bridge must be fit for the pods' kernels.
type victim struct {
	*node
	peer      *node
	unfit     atomic.Pointer[[]byte]
	unchecked atomic.Int64 // frames that ask the kernel to skip their checksum
}

func startVictim(t testing.TB) *victim {
	v := &victim{}
	judge := func(parts [][]byte) {
		p := packet{frame: slices.Concat(parts...)}
		if p.offload.Decode(p.frame, datapath.EthernetLen) != nil || p.offload.Check(p.payload(), len(p.payload())) != nil ||
			p.etherType() != typeARP && !isIP(p.etherType(), p.payload()) || !IsRemote(p.source()) {
			v.unfit.Store(&p.frame)
		}
		if p.offload.NeedsChecksum {
			v.unchecked.Add(1)
		}
	}
	_, v.node, v.peer = startPair(t, nodeOptions{written: judge}, nodeOptions{written: func([][]byte) {}})
	return v
}

// feed lends take a buffer with data in it, on the worker, and judges the outcome.
func (v *victim) feed(t *testing.T, data []byte, take func(*lane, *datapath.Buffer)) {
	v.callLanes(func(l *lane) {
		if buffer := l.worker.Allocate(len(data)); buffer != nil {
			copy(buffer.Bytes, data)
			take(l, buffer)
			l.Flush()
			buffer.Release()
		}
	})
	if frame := v.unfit.Swap(nil); frame != nil {
		t.Errorf("the bridge was given %x", *frame)
	}
}

func (v *victim) feedDatagram(t *testing.T, data []byte) {
	v.feed(t, data, func(l *lane, buffer *datapath.Buffer) {
		l.Receive(&hermon.Completion{Length: uint32(len(data)), SourceQPN: 77, SourceLID: 2, HasGRH: true}, buffer)
	})
}

func datagramOf(kind etherType, payload []byte) []byte {
	return append(binary.BigEndian.AppendUint32(make([]byte, ib.GRHLen), uint32(kind)<<16), payload...)
}

func recordOf(frame []byte) []byte {
	binary.BigEndian.PutUint32(frame[recordLengthAt:], uint32(len(frame)))
	return frame
}

func FuzzDatagramFromFabric(f *testing.F) {
	v := startVictim(f)
	f.Add(datagramOf(typeARP, ipoibARP.marshal(arpMessage{arpRequest, sampleLink.appendTo(nil), v.peer.ipv4, v.ipv4})))
	f.Add(datagramOf(typeIPv6, ipoibND.marshal(sampleND)))
	f.Add(datagramOf(typeIPv4, udpPacket(f, v.peer.ipv4, v.ipv4, 7, []byte("data"))))
	f.Add(datagramOf(typeHandshake, handshake{step: stepRequest, from: v.peer.link.Load().address}.marshal()))
	f.Fuzz(func(t *testing.T, data []byte) {
		if v.feedDatagram(t, data); v.unchecked.Swap(0) > 0 {
			t.Error("a lone datagram was excused its checksum")
		}
	})
}

func FuzzMessageFromConnection(f *testing.F) {
	v := startVictim(f)
	small := recordOf(v.peer.ipFrame(offload.Header{}, udpPacket(f, v.peer.ipv4, v.ipv4, 7, []byte("data"))))
	f.Add(slices.Concat(small, recordOf(v.peer.tcpFrame(v.ipv6, 1, make([]byte, 300), 100))), uint32(0))
	f.Add(recordOf(v.peer.tcpFrame(v.ipv6, 1, make([]byte, 70_000), 1900))[:100], uint32(70_084))
	// Padding makes records that span messages out of short inputs.
	f.Fuzz(func(t *testing.T, start []byte, paddedTo uint32) {
		stream := append(slices.Clone(start), make([]byte, max(int(paddedTo%(2*MaxFrame))-len(start), 0))...)
		c := &inbound{lane: v.lanes[0], phase: phaseOpen, peer: &peer{locating: true}}
		for message := range slices.Chunk(stream, datapath.MessageSize) {
			v.feed(t, nil, func(_ *lane, buffer *datapath.Buffer) {
				whole := buffer.Bytes
				buffer.Bytes = message // so that the pool need not hold a whole record
				c.Receive(&hermon.Completion{Length: uint32(len(message))}, buffer)
				if buffer.Bytes = whole; c.phase != phaseOpen {
					c.phase = phaseClosed // nobody is there to be refused
				}
			})
		}
		v.callLanes(func(*lane) { c.letGo() })
	})
}

func FuzzFrameFromPod(f *testing.F) {
	v := startVictim(f)
	f.Add(v.frame(broadcastMAC, offload.Header{}, typeARP, ethernetARP.marshal(arpMessage{arpRequest, v.mac[:], v.ipv4, v.peer.ipv4})))
	f.Add(v.ipFrame(offload.Header{}, udpPacket(f, v.ipv4, allHosts, 7, make([]byte, 2100))))
	f.Add(v.ipFrame(offload.Header{}, udpPacket(f, v.ipv6, allNodes, 7, make([]byte, 2100))))
	f.Add(v.tcpFrame(v.peer.ipv4, 1, make([]byte, 300), 100))
	f.Fuzz(func(t *testing.T, frame []byte) {
		v.feed(t, frame, func(l *lane, buffer *datapath.Buffer) { l.Transmit(buffer.Bytes[:len(frame)], buffer) })
	})
}

func TestBadChecksumIsNotLaunderedByCoalescing(t *testing.T) {
	v := startVictim(t)
	good := datagramOf(typeIPv6, udpPacket(t, v.peer.ipv6, v.ipv6, 7, []byte("data")))
	bad := append(slices.Clone(good[:len(good)-1]), 'x')
	for _, test := range []struct {
		second    []byte
		unchecked int64
	}{{good, 1}, {bad, 0}} {
		v.feed(t, slices.Concat(good, test.second), func(l *lane, buffer *datapath.Buffer) {
			for datagram := range slices.Chunk(buffer.Bytes[:2*len(good)], len(good)) {
				l.Receive(&hermon.Completion{Length: uint32(len(datagram))}, &datapath.Buffer{Bytes: datagram})
			}
		})
		if got := v.unchecked.Swap(0); got != test.unchecked {
			t.Errorf("%d frames were marked as checked, want %d", got, test.unchecked)
		}
	}
}

func TestRecordCutShortIsCounted(t *testing.T) {
	_, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	a.connectTo(b)
	b.callLanes(func(l *lane) {
		for _, c := range l.inbound {
			c.missing = datapath.MessageSize
			c.refuse()
		}
	})
	b.awaitDrops(dropReceiveFailed, 1)
}
