package ipoib

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/offload"
)

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b)
	return b
}

// receiveStream returns the TCP payload that arrives, and the largest frame.
func (n *node) receiveStream(length int) (stream []byte, largest int) {
	n.t.Helper()
	for len(stream) < length {
		n.expect("TCP data", func(frame []byte) bool {
			payloads := transportPayloads(n.t, frame, unix.IPPROTO_TCP)
			if len(payloads) > 0 {
				stream, largest = append(stream, bytes.Join(payloads, nil)...), max(largest, len(frame)-payloadAt)
			}
			return len(payloads) > 0
		})
	}
	return stream, largest
}

func TestLargeFramesArriveIntact(t *testing.T) {
	const size = 250_000
	oldKernel := FrameLimits{IPv4: 65535, IPv6: 65535}
	for _, version := range []int{4, 6} {
		for name, test := range map[string]struct {
			receiver                nodeOptions
			leastLargest, atLargest int
		}{
			"connected":            {nodeOptions{mode: ModeAuto}, size, MaxFrame},
			"to Linux 6":           {nodeOptions{mode: ModeAuto, limits: FrameLimits{IPv4: MaxFrame, IPv6: MaxFrame, JumboOption: true}}, size, MaxFrame},
			"to an older kernel":   {nodeOptions{mode: ModeAuto, limits: oldKernel}, 60_000, 65535},
			"datagram, coalescing": {nodeOptions{mode: ModeDatagram, limits: oldKernel}, 4000, 65535},
		} {
			t.Run(fmt.Sprintf("IPv%d %s", version, name), func(t *testing.T) {
				_, a, b := startPair(t, nodeOptions{mode: ModeAuto}, test.receiver)
				if test.receiver.mode == ModeAuto {
					a.connectTo(b)
				}
				data := randomBytes(size)
				a.uplinks[0].Put(a.tcpFrame(b.addr(version), 1, data, 1900))
				stream, largest := b.receiveStream(size)
				if !bytes.Equal(stream, data) {
					t.Error("the data has changed")
				}
				if largest < test.leastLargest || largest > test.atLargest {
					t.Errorf("the largest frame had %d bytes, want %d to %d", largest, test.leastLargest, test.atLargest)
				}
				if frames := b.Status().Traffic.FramesReceived.Packets; (frames > 0) != (test.receiver.mode == ModeAuto) {
					t.Errorf("%d frames came over a connection", frames)
				}
			})
		}
	}
}

// The burst is many times the send buffers and the receiver's ring.
func TestBurstLosesNothingWhenBuffersRunOut(t *testing.T) {
	_, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	a.connectTo(b)
	const frames, size = 24, 200_000
	data := randomBytes(frames * size)
	for at := 0; at < len(data); at += size {
		a.uplinks[0].Put(a.tcpFrame(b.ipv4, uint32(at), data[at:at+size], 1900))
	}
	if stream, _ := b.receiveStream(len(data)); !bytes.Equal(stream, data) {
		t.Error("the data has changed")
	}
}

func TestFlowsStayInOrderWhileTheyChangeOver(t *testing.T) {
	const workers = 2
	fabric, a, b := startPair(t, nodeOptions{workers: workers}, nodeOptions{workers: workers})
	must(t, fabric.Impair(0, time.Millisecond)) // keeps datagrams under way during the handshake
	var sent, received [workers]uint32
	for after := 0; after < 10; {
		for lane, u := range a.uplinks {
			for range 50 {
				payload := binary.BigEndian.AppendUint32([]byte{byte(lane)}, sent[lane])
				u.Put(a.ipFrame(offload.Header{}, udpPacket(t, a.ipv4, b.ipv4, layers.UDPPort(9000+lane), payload)))
				sent[lane]++
			}
		}
		for sent[0]-received[0] > 100 || sent[1]-received[1] > 100 {
			for _, payload := range transportPayloads(t, b.expect("datagram", func([]byte) bool { return true }), unix.IPPROTO_UDP) {
				lane, number := payload[0], binary.BigEndian.Uint32(payload[1:])
				if number != received[lane] {
					t.Fatalf("flow %d: got packet %d, want %d", lane, number, received[lane])
				}
				received[lane]++
			}
		}
		if s := b.Status(); s.Connections == workers && s.Traffic.FramesReceived.Packets > 0 {
			after++
		}
	}
	if datagrams := b.Status().Traffic.DatagramsReceived.Packets; datagrams < 50 {
		t.Errorf("only %d datagrams came before the change", datagrams)
	}
}

func TestOversizePackets(t *testing.T) {
	payload := randomBytes(5000)
	t.Run("wait for the connection", func(t *testing.T) {
		_, a, b := startPair(t, nodeOptions{}, nodeOptions{})
		eventually(t, "the packet arrives whole", func() bool {
			a.send(udpPacket(t, a.ipv6, b.ipv6, 7, payload))
			return b.next(time.Second, endsWith(payload)) != nil
		})
	})
	_, a, b := startPair(t, nodeOptions{}, nodeOptions{mode: ModeDatagram})
	t.Run("are fragmented", func(t *testing.T) {
		a.send(udpPacket(t, a.ipv4, b.ipv4, 7, payload))
		var whole []byte
		for len(whole) < 8+len(payload) {
			frame := b.expect("fragment", func(frame []byte) bool {
				ip, _ := decode(frame).NetworkLayer().(*layers.IPv4)
				return ip != nil && ip.Protocol == layers.IPProtocolUDP
			})
			if len(frame)-payloadAt > a.MTU() {
				t.Errorf("a fragment has %d bytes", len(frame)-payloadAt)
			}
			whole = append(whole, frame[payloadAt+ipv4HeaderLen:]...)
		}
		if !bytes.Equal(whole[8:], payload) {
			t.Error("the data has changed")
		}
	})
	t.Run("earn an ICMP error with DF", func(t *testing.T) {
		a.uplinks[0].Put(a.tcpFrame(b.ipv4, 1, payload, 4000))
		icmp := decode(a.expect("ICMP", hasLayer(layers.LayerTypeICMPv4))).Layer(layers.LayerTypeICMPv4).(*layers.ICMPv4)
		if icmp.TypeCode != layers.CreateICMPv4TypeCode(3, 4) || icmp.Seq != 2044 {
			t.Errorf("got %v with MTU %d", icmp.TypeCode, icmp.Seq)
		}
	})
	t.Run("earn one over IPv6", func(t *testing.T) {
		a.send(udpPacket(t, a.ipv6, b.ipv6, 7, payload))
		frame := a.expect("Packet Too Big", func(frame []byte) bool {
			icmp, _ := decode(frame).Layer(layers.LayerTypeICMPv6).(*layers.ICMPv6)
			return icmp != nil && icmp.TypeCode.Type() == layers.ICMPv6TypePacketTooBig
		})
		if mtu := binary.BigEndian.Uint32(frame[payloadAt+ipv6HeaderLen+4:]); mtu != 2044 {
			t.Errorf("got MTU %d", mtu)
		}
	})
}

func TestPodsCannotSpeakOtherProtocols(t *testing.T) {
	_, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	request := handshake{step: stepRequest, id: 1, from: a.link.Load().address}.marshal()
	a.uplinks[0].Put(a.frame(neighbourMAC(b.ipv4), offload.Header{}, typeHandshake, request))
	a.awaitDrops(dropNotIP, 1)
	a.uplinks[0].Put(a.frame(neighbourMAC(b.ipv4), offload.Header{}, typeIPv4, request), []byte{1, 2, 3})
	a.awaitDrops(dropMalformedFromPod, 2)
	if connections := b.Status().Connections; connections != 0 {
		t.Errorf("the peer has %d connections", connections)
	}
}

func TestNoAllocationPerPacket(t *testing.T) {
	for _, mode := range []Mode{ModeAuto, ModeDatagram} {
		t.Run(string(mode), func(t *testing.T) {
			var arrived atomic.Int64
			count := func(parts [][]byte) {
				if ip := parts[1]; ip[0] == 0x45 && ip[9] != unix.IPPROTO_IGMP && ip[9] != unix.IPPROTO_TCP {
					arrived.Add(1)
				}
			}
			_, a, b := startPair(t, nodeOptions{mode: mode}, nodeOptions{mode: mode, written: count, limits: FrameLimits{IPv4: MaxFrame, IPv6: MaxFrame}})
			if mode == ModeAuto {
				a.connectTo(b)
			}
			bulk, marker := a.tcpFrame(b.ipv4, 1, make([]byte, 100_000), 1900), a.ipFrame(offload.Header{}, udpPacket(t, a.ipv4, b.ipv4, 7, nil))
			const rounds = 500
			exchange := func() (allocations uint64) {
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				for range rounds {
					was, start := arrived.Load(), time.Now()
					a.uplinks[0].Put(bulk, marker)
					for arrived.Load() == was {
						if time.Sleep(10 * time.Microsecond); time.Since(start) > patience {
							t.Fatal("a packet was lost")
						}
					}
				}
				runtime.ReadMemStats(&after)
				return after.Mallocs - before.Mallocs
			}
			// Announcements and the subnet's canary allocate now and then, so the best of a few counts.
			if allocations := min(exchange(), exchange(), exchange()); allocations >= rounds/2 {
				t.Errorf("%d allocations for %d frames", allocations, 2*rounds)
			}
		})
	}
}

// What was under way when the connection broke is lost, and none of it comes late.
func TestFlowStaysInOrderWhileItFallsBack(t *testing.T) {
	fabric, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	a.connectTo(b)
	must(t, fabric.Impair(0, time.Millisecond))
	var sent, last uint32
	before := b.Status().Traffic.DatagramsReceived.Packets
	for round := 0; round < 10 || b.Status().Traffic.DatagramsReceived.Packets < before+100; round++ {
		for range 20 {
			sent++
			a.send(udpPacket(t, a.ipv4, b.ipv4, 9000, binary.BigEndian.AppendUint32(nil, sent)))
		}
		if round%10 == 5 {
			a.callLanes((*lane).hangUpAll)
		}
		b.next(2*time.Millisecond, func(frame []byte) bool {
			for _, payload := range transportPayloads(t, frame, unix.IPPROTO_UDP) {
				if len(payload) == 0 {
					continue // from connectTo
				}
				number := binary.BigEndian.Uint32(payload)
				if number <= last {
					t.Fatalf("got packet %d after %d", number, last)
				}
				last = number
			}
			return false
		})
		if round > 5000 {
			t.Fatal("the flow did not go on as datagrams")
		}
	}
}
