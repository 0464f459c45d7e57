package uplink

import (
	"cmp"

	"golang.org/x/sys/unix"
)

// A Socket is one worker's share of a link. It implements datapath.Uplink, and
// only that worker may use it.
type Socket struct {
	queues  [queuesPerWorker]queue
	backlog *backlog
	writes  messages
	// peekedExpress is how many of the frames just peeked are in the express queue.
	peekedExpress int
}

// FDs returns descriptors of which one is readable while frames wait.
func (s *Socket) FDs() []int { return []int{s.queues[express].fd, s.queues[bulk].fd} }

// Peek stores the lengths of the frames that wait, with no system call.
func (s *Socket) Peek(lengths []int) int {
	// Bulk frames are counted first. Any express frame that came before one of them
	// is then sure to be seen, and read ahead of it.
	waitingBulk := s.queues[bulk].peek(lengths)
	n := s.queues[express].peek(lengths)
	s.peekedExpress = n
	if n > 0 && waitingBulk > 0 {
		waitingBulk = s.queues[bulk].peek(lengths[n:min(n+waitingBulk, len(lengths))])
	}
	if n+waitingBulk == 0 && (s.queues[express].losing || s.queues[bulk].losing) {
		s.Overflows()
		s.queues[express].losing, s.queues[bulk].losing = false, false
		s.backlog.reset()
	}
	return n + waitingBulk
}

// Read consumes the first len(frames) of the frames just peeked.
func (s *Socket) Read(frames [][]byte) error {
	split := min(s.peekedExpress, len(frames))
	return cmp.Or(s.queues[express].read(frames[:split]), s.queues[bulk].read(frames[split:]))
}

// Write sends frames and returns how many the kernel refused.
func (s *Socket) Write(frames [][][]byte) (refused int) {
	s.writes.reset()
	for _, parts := range frames {
		s.writes.add(parts)
	}
	return s.writes.transfer(unix.SYS_SENDMMSG, s.queues[bulk].fd)
}

// Overflows counts the frames for which there was no room.
func (s *Socket) Overflows() uint64 {
	for kind := range s.queues {
		s.queues[kind].collectLosses()
	}
	return s.backlog.refused.Load()
}
