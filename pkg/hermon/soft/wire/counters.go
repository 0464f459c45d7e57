package wire

import "sync/atomic"

// Counters are written by their station and read by the switch.
type Counters struct {
	SentPackets, SentBytes         atomic.Uint64
	ReceivedPackets, ReceivedBytes atomic.Uint64
	Drops                          [dropReasons]atomic.Uint64
}

// A Drop is the reason why a card let a packet go.
type Drop uint8

// The reasons. The first five are a sender's.
const (
	NoDrop Drop = iota
	DropLinkDown
	DropNoRoute
	DropLoss
	DropPeerStalled
	DropNotCaptured
	DropMalformed
	DropAddress
	DropNoQP
	DropNotAttached
	DropQPState
	DropPKey
	DropQKey
	DropNoReceive
	DropBadReceive
	DropWrongPeer
	DropSequence
	DropDuplicate
	dropReasons
)

func (d Drop) String() string {
	return [dropReasons]string{
		"none", "link_down", "no_route", "loss", "peer_stalled", "not_captured", "malformed", "address", "no_qp",
		"not_attached", "qp_state", "pkey", "qkey", "no_receive", "bad_receive", "wrong_peer", "sequence", "duplicate",
	}[d]
}
