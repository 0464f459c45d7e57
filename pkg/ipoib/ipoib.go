// Package ipoib runs IP over InfiniBand (RFC 4391) in user space, between a
// partition's bridge and its queue pairs.
//
// An [Instance] is one partition on a port's [datapath.Engine], and has a lane on
// each of its workers. A lane shares nothing with the others: it has its
// own queue pairs, neighbours and connections, and the uplink keeps each flow on
// one lane. Outwards (send.go):
//
//	frame → ARP and ND translated → neighbour → peer → connection: whole frames
//	                              ↘ group        ↘ datagram: segments, checksums
//
// Inwards (receive.go), datagrams are coalesced and connections' frames put
// together again, and both get the MAC of the pod that holds their destination.
//
// Whatever may block (a path, a join, a new queue pair) is done off the workers,
// while packets wait for it in bounded queues.
package ipoib

import (
	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	// MaxFrame is the largest GSO packet that an uplink may bring.
	MaxFrame = datapath.MaxFrame
	// MaxMTU is the largest MTU between agents, the same as RFC 4755's in Linux.
	MaxMTU = 65520
)

// A Mode says how packets travel to other agents. Standard hosts always get
// datagrams.
type Mode string

// The modes.
const (
	ModeAuto     Mode = "auto"
	ModeDatagram Mode = "datagram"
)

// An Uplink is one worker's share of the link to the bridge.
type Uplink = datapath.Uplink

// FrameLimits says which GSO packets a kernel takes from an uplink.
type FrameLimits = datapath.FrameLimits

// Config describes an instance.
type Config struct {
	PKey ib.PKey
	Mode Mode
	// Uplinks are best one for each of the engine's workers. They stay the caller's.
	Uplinks []Uplink
	Limits  FrameLimits
	// OnChange, if set, is told when Health, Limited or MTU change. It must not block.
	OnChange func()
	// Inheritance, if set, starts the instance paused, to take over from another.
	Inheritance *Inheritance
}
