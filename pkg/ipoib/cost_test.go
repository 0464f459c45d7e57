package ipoib

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// An endlessUplink has the same frame waiting, a number of times. It copies only
// the headers, since the kernel's part is measured in package uplink.
type endlessUplink struct {
	Uplink
	frame []byte
	left  int
	done  chan struct{}
}

func (u *endlessUplink) Peek(lengths []int) int {
	n := min(len(lengths), u.left)
	for i := range n {
		lengths[i] = len(u.frame)
	}
	return n
}

func (u *endlessUplink) Read(frames [][]byte) error {
	for _, frame := range frames {
		copy(frame, u.frame[:min(len(frame), 128)])
	}
	if u.left -= len(frames); u.left == 0 {
		close(u.done)
	}
	return nil
}

func (*endlessUplink) FDs() []int { return nil }

// startInstant returns a node on an instantCard that is not on yet, and its peer.
func startInstant(t testing.TB, mode Mode, sizes *datapath.Sizes, written func([][]byte)) (n, peer *node, card *instantCard) {
	card = &instantCard{}
	_, n, peer = startPair(t, nodeOptions{mode: mode, card: card, sizes: sizes, written: written}, nodeOptions{mode: mode})
	if mode == ModeAuto {
		n.connectTo(peer)
		peer.connectTo(n)
	}
	n.reaches(peer, peer.ipv4)
	n.callLanes(func(l *lane) { l.worker.Settle() })
	return n, peer, card
}

func (n *node) replay(card *instantCard, messages [][]byte, count int) {
	done := make(chan struct{})
	n.callLanes(func(l *lane) {
		ring, qpn := datapath.DatagramRing, l.datagrams.QP.Number()
		for _, c := range l.inbound {
			ring, qpn = datapath.ConnectionRing, c.qp.Number()
		}
		card.replay(ring, qpn, messages, count, func() { close(done) })
	})
	<-done
	n.callLanes(func(*lane) {})
}

// wireForm returns the messages in which a frame crosses the fabric.
func wireForm(t testing.TB, mode Mode, frame []byte) (messages [][]byte) {
	if mode == ModeAuto {
		return slices.Collect(slices.Chunk(recordOf(frame), datapath.MessageSize))
	}
	var h offload.Header
	must(t, h.Decode(frame, datapath.EthernetLen))
	var segmenter offload.Segmenter
	segmenter.Segment(h, frame[payloadAt:])
	for header := make([]byte, offload.MaxHeaderLen); ; {
		headerLen, payload, ok := segmenter.Next(header)
		if !ok {
			return messages
		}
		messages = append(messages, datagramOf(typeIPv4, slices.Concat(header[:headerLen], payload)))
	}
}

// BenchmarkOwnCost measures the agent alone, for each frame: no kernel and no card.
func BenchmarkOwnCost(b *testing.B) {
	frames := map[string]func(from, to *node) []byte{
		"ack":  func(from, to *node) []byte { return from.tcpFrame(to.ipv4, 1, nil, 2004) },
		"256K": func(from, to *node) []byte { return from.tcpFrame(to.ipv4, 1, make([]byte, 128*2004), 2004) },
	}
	for _, mode := range []Mode{ModeAuto, ModeDatagram} {
		for _, size := range []string{"ack", "256K"} {
			for _, direction := range []string{"send", "receive"} {
				b.Run(string(mode)+"/"+size+"/"+direction, func(b *testing.B) {
					n, peer, card := startInstant(b, mode, &datapath.DefaultSizes, func([][]byte) {})
					out, in := frames[size](n, peer), frames[size](peer, n)
					if size == "ack" {
						clear(out[:offload.HeaderLen])
						clear(in[:offload.HeaderLen])
					}
					messages := wireForm(b, mode, in)
					b.SetBytes(int64(len(out) - payloadAt))
					b.ReportAllocs()
					b.ResetTimer()
					if direction == "receive" {
						n.replay(card, messages, b.N*len(messages))
					} else {
						source := &endlessUplink{frame: out, left: b.N, done: make(chan struct{})}
						n.callLanes(func(l *lane) {
							card.on = true
							_ = l.worker.AddUplink(source, l) // with no descriptor, nothing can fail
						})
						<-source.done
					}
					b.StopTimer()
					b.ReportMetric(float64(card.calls.Load())/float64(b.N), "crossings/op")
					for reason, count := range n.Status().Drops {
						if count > 0 && reason != dropNames[dropOwnMulticast] && reason != dropNames[dropNoGroup] {
							b.Errorf("%d packets were dropped as %s", count, reason)
						}
					}
				})
			}
		}
	}
}

func TestReceiverThatIsBehindShedsOnlyTheFlood(t *testing.T) {
	delivered := make(map[netip.Addr]int)
	n, peer, card := startInstant(t, ModeDatagram, nil, func(parts [][]byte) {
		if ip := parts[1]; isIP(typeIPv4, ip) {
			source, _ := ipAddresses(ip)
			delivered[source]++
		}
	})
	flooder, quiet, stream := netip.MustParseAddr("10.0.0.66"), netip.MustParseAddr("10.0.0.7"), peer.ipv4
	messages := slices.Repeat([][]byte{datagramOf(typeIPv4, udpPacket(t, flooder, n.ipv4, 7, nil))}, 69)
	messages = append(messages, datagramOf(typeIPv4, udpPacket(t, quiet, n.ipv4, 7, nil)))
	messages = append(messages, slices.Repeat([][]byte{datagramOf(typeIPv4, peer.tcpFrame(n.ipv4, 1, nil, 1)[payloadAt:])}, 30)...)
	const rounds = 200
	n.replay(card, messages, rounds*len(messages))
	n.callLanes(func(*lane) {
		if delivered[quiet] != rounds || delivered[stream] != 30*rounds || delivered[flooder] == 0 || delivered[flooder] > 10*rounds {
			t.Errorf("delivered %v", delivered)
		}
	})
}
