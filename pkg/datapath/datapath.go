// Package datapath runs the packet workers of a port, which all its partitions
// share through an [Engine]. A worker is one goroutine with its own queues and buffers:
//
//	uplink ─ read into the pool ─ Transmitter ─ SendQueue ─ card
//	uplink ─ write ─ Receiver ─ completion ─ shared receive queue ─ card
//
// What belongs to a worker is touched only on its goroutine, so the way of a
// packet takes no lock. Others reach it through [Worker.Do]. The package knows
// nothing of the link protocol.
package datapath

import (
	"time"

	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/hermon"
)

// AttractionLife is under the five minutes for which a bridge remembers a MAC.
const AttractionLife = 4 * time.Minute

// An Uplink is one worker's share of the link to a partition's bridge. A frame
// is an offload header followed by an Ethernet frame. No method blocks.
type Uplink interface {
	// Peek stores the lengths of the frames that wait and returns their number.
	// Finding none must be cheap: it is the worker's idle loop.
	Peek(lengths []int) int
	// Read consumes the first len(frames) of the frames just peeked. Each slice has
	// its frame's length, or is empty to discard it.
	Read(frames [][]byte) error
	// Write sends frames, each gathered from its parts, and returns how many were
	// refused. It keeps no reference.
	Write(frames [][][]byte) (refused int)
	// Attract spares the bridge, for AttractionLife, from trying every port for a remote MAC.
	Attract(ether.MAC)
	// FDs returns descriptors of which one is readable while frames wait.
	FDs() []int
	// CountDrops adds the frames that never reached the worker, by reason.
	CountDrops(map[string]uint64)
}

// FrameLimits says which GSO packets a kernel takes from an uplink.
type FrameLimits struct {
	IPv4 int  `json:"ipv4"`
	IPv6 int  `json:"ipv6"`
	UDP  bool `json:"udp"`
	// JumboOption is set if an IPv6 packet above 64 KiB needs that option. Kernels
	// that do without it cannot segment a packet that has it.
	JumboOption bool `json:"jumboOption"`
}

// A Transmitter takes the frames of an uplink.
type Transmitter interface {
	// Transmit borrows the buffer that holds the frame.
	Transmit(frame []byte, buffer *Buffer)
	// Lost tells of frames that could not be read, for want of a buffer mostly.
	Lost(frames int)
}

// A Receiver takes the messages of a queue pair. It may be called while a
// Transmitter waits for room, so it sends only by way of [Worker.Do].
type Receiver interface {
	// Receive borrows the buffer until Flush has returned.
	Receive(completion *hermon.Completion, buffer *Buffer)
	// Flush ends a batch. It may be called more than once.
	Flush()
}
