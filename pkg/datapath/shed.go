package datapath

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

const (
	// behindAfter is how many messages in large batches, one after the other, show
	// that they come faster than the worker delivers them.
	behindAfter = 8 * BatchSize
	// floodShare is how many of behindAfter datagrams make their sender a flooder.
	floodShare = behindAfter / 8
)

// A Shedder chooses which datagrams to lose when a worker cannot keep up. Left to
// itself the card would lose everybody's alike, once the receive queue is empty.
// Dropping costs a fraction of delivering, so shedding a flood lets the worker
// catch up. The zero value is ready.
type Shedder struct {
	seen     int
	bySender [1024]uint16
}

// Sheds counts a packet that has a whole IP header, and reports whether to drop it.
// TCP is never shed: it slows down by itself.
func (s *Shedder) Sheds(w *Worker, ip []byte) bool {
	// A sender is known by the low bits of its address.
	protocolAt, senderAt := 6, 22
	if ip[0]>>4 == 4 {
		protocolAt, senderAt = 9, 14
	}
	if ip[protocolAt] == unix.IPPROTO_TCP {
		return false
	}
	if s.seen++; s.seen == behindAfter {
		s.seen = 0
		for i := range s.bySender {
			s.bySender[i] /= 2
		}
	}
	count := &s.bySender[int(binary.BigEndian.Uint16(ip[senderAt:]))%len(s.bySender)]
	*count++
	return w.streak >= behindAfter && *count > floodShare
}
