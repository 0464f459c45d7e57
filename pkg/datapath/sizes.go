package datapath

import "github.com/ib-cni/ib-cni/pkg/ib"

const (
	// MaxFrame is the largest GSO packet that an uplink may bring. The kernel holds one
	// in 17 pieces of at most 32 KiB, and the odd end may take three of them.
	MaxFrame = 480 << 10
	// MessageSize is the largest message of a reliable connection.
	MessageSize = 32 << 10
	// SmallBuffer holds any datagram, or the headers of a burst of segments.
	SmallBuffer = 8 << 10

	// cacheSkew keeps buffers from all starting in the same cache set, and is room
	// for the headers in front of a packet.
	cacheSkew = 64
)

// The shared receive queues of a worker. Only the first worker has the second:
// a link address names one queue pair, and verbs has no RSS for datagrams.
const (
	ConnectionRing = iota
	DatagramRing
)

// Sizes says how much registered memory a worker has.
type Sizes struct {
	// Pool lists the classes of send buffers, the smallest first.
	Pool []Class
	// Rings lists the shared receive queues.
	Rings []Class
}

// A Class is a number of buffers of one size.
type Class struct {
	Size  int
	Count int
}

// DefaultSizes come to 22 MiB for each worker, and 8 MiB more for the first.
var DefaultSizes = Sizes{
	Pool: []Class{
		{Size: SmallBuffer + cacheSkew, Count: 512},
		{Size: 64<<10 + cacheSkew, Count: 32},
		{Size: MaxFrame + cacheSkew, Count: 16},
	},
	Rings: []Class{
		ConnectionRing: {Size: MessageSize + cacheSkew, Count: 256},
		DatagramRing:   {Size: ib.MTU4096.Bytes() + cacheSkew, Count: 2048},
	},
}

// Bytes returns how much the buffers of a port's first worker pin.
func (s Sizes) Bytes() int { return totalBytes(s.Pool) + totalBytes(s.Rings) }

func totalBytes(classes []Class) (total int) {
	for _, class := range classes {
		total += class.Size * class.Count
	}
	return total
}
