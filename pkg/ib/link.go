package ib

// An MTU is the code for the largest payload of one packet.
type MTU uint8

// The MTUs that exist.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// IsValid reports whether m is one of the five codes.
func (m MTU) IsValid() bool { return m >= MTU256 && m <= MTU4096 }

// Bytes returns the size that m stands for.
func (m MTU) Bytes() int { return 128 << m }

// A Rate is the code for a link's speed, the same in SA records and in verbs.
// The codes are not in order of speed. Zero means the port's own.
type Rate uint8

// An SL is a service level, from 0 to 15.
type SL uint8

// GRHLen is the room at the start of every datagram receive buffer, filled only
// if the packet had a global route header.
const GRHLen = 40

// SourceGID returns the sender named by a global route header.
func SourceGID(grh []byte) GID { return GID(grh[8:24]) }

// DestinationGID returns the port or group named by a global route header.
func DestinationGID(grh []byte) GID { return GID(grh[24:40]) }
