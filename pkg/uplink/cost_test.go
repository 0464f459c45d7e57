//go:build system

package uplink

import (
	"fmt"
	"math/bits"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/offload"
)

// BenchmarkKernelCost measures what the kernel adds to the agent's own cost: reading a
// frame, and writing one as far as the other end of the veth, where it is dropped.
func BenchmarkKernelCost(b *testing.B) {
	for _, size := range []int{66, 256_000} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			w := newWire(b, 1)
			// Bound to a protocol that never comes, the far socket only sends.
			must(b, unix.Bind(w.far, &unix.SockaddrLinklayer{Protocol: bits.ReverseBytes16(unix.ETH_P_802_EX1), Ifindex: w.farIndex}))
			must(b, unix.SetsockoptInt(w.far, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1))
			batch, frame := 1, tcpFrame(size)
			if size < 65535 {
				batch, frame = 64, append(make([]byte, offload.HeaderLen), datagram{sender: 1, size: size}.frame()...)
			}
			ipv4 := &unix.SockaddrLinklayer{Protocol: bits.ReverseBytes16(unix.ETH_P_IP), Ifindex: w.farIndex}
			s, lengths, buffers, frames := w.Sockets[0], make([]int, batch), make([][]byte, batch), make([][][]byte, batch)
			for i := range batch {
				buffers[i] = make([]byte, len(frame))
				frames[i] = buffers[i : i+1]
			}
			var reading, writing time.Duration
			for b.Loop() {
				for range batch {
					must(b, unix.Sendto(w.far, frame, 0, ipv4))
				}
				start := time.Now()
				waiting, err := s.Peek(lengths), s.Read(buffers)
				read := time.Now()
				if refused := s.Write(frames); waiting != batch || err != nil || refused > 0 || lengths[0] != len(frame) {
					b.Fatalf("%d frames of %d bytes waited, reading gave %v, and %d were refused", waiting, lengths[0], err, refused)
				}
				reading, writing = reading+read.Sub(start), writing+time.Since(read)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(reading)/float64(b.N*batch), "ns/read")
			b.ReportMetric(float64(writing)/float64(b.N*batch), "ns/write")
		})
	}
}
