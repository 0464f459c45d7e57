package uplink

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// A Socket is one worker's share of a link. It implements datapath.Uplink, and
// only that worker may use it.
type Socket struct {
	queues  [queuesPerWorker]queue
	backlog *backlog
	writes  messages
	ports   *Ports
	inside  func(func() error) error // runs a function in the link's namespace
	outlet  outlet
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
		s.collectLosses()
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
	return s.send(&s.writes, func(i int) bool { return s.writeInPieces(frames[i]) })
}

// send goes on past a message that fails, and counts it unless rescue has found another way.
func (s *Socket) send(m *messages, rescue func(message int) bool) (failed int) {
	m.seal()
	s.ports.address(m)
	for rest := m.headers; len(rest) > 0; {
		direct, run := rest[0].Name != nil, 1
		for run < len(rest) && (rest[run].Name != nil) == direct {
			run++
		}
		fd, wasOpen := s.queues[bulk].fd, s.outlet.isOpen
		if direct && (wasOpen || s.outlet.open(s.inside) == nil) {
			fd = s.outlet.fd
		}
		switch n, errno := transfer(unix.SYS_SENDMMSG, fd, rest[:run]); {
		case errno == 0:
			rest = rest[n:]
		case errno == unix.EAGAIN && direct && wasOpen:
			s.outlet.retire()
		case errno == unix.ENOBUFS && rescue(len(m.headers)-len(rest)):
			rest = rest[1:]
		default:
			rest, failed = rest[1:], failed+1
		}
	}
	return failed
}

// writeInPieces is for a large frame that the kernel could not hold. It has 17 places
// for a frame's pages, which is too few once its memory is fragmented.
func (s *Socket) writeInPieces(parts [][]byte) bool {
	const ethernetLen, payloadAt, pieceLen = 14, offload.HeaderLen + 14, 56 << 10
	var h offload.Header
	frame := slices.Concat(parts...)
	if len(frame) <= payloadAt+pieceLen || h.Decode(frame, ethernetLen) != nil || h.GSO == offload.GSONone {
		return false
	}
	ip := frame[payloadAt:]
	if h.Check(ip, len(ip)) != nil {
		return false
	}
	ip = ip[offload.RemoveJumboOption(&h, ip, len(ip)):]
	h.Encode(frame, ethernetLen)
	var (
		segmenter offload.Segmenter
		pieces    messages
	)
	for segmenter.Split(h, ip, pieceLen); ; {
		header := make([]byte, offload.MaxHeaderLen)
		headerLen, payload, ok := segmenter.Next(header)
		if !ok {
			return s.send(&pieces, func(int) bool { return false }) == 0
		}
		pieces.add([][]byte{frame[:payloadAt], header[:headerLen], payload})
	}
}

// Attract sends a frame from a MAC to itself, from which the bridge learns and which goes
// no further.
func (s *Socket) Attract(mac ether.MAC) {
	var frame [offload.HeaderLen + 60]byte
	copy(frame[offload.HeaderLen:], append(mac[:], mac[:]...))
	_, _ = unix.Write(s.queues[bulk].fd, frame[:]) // without it, frames are only slower
}

// CountDrops adds the frames that never reached the worker, by reason.
func (s *Socket) CountDrops(drops map[string]uint64) {
	s.collectLosses()
	drops["uplink_overflow"] += s.backlog.refused.Load()
	drops["vlan_tagged"] += s.backlog.tagged.Load()
	drops["upgrade_failed"] += s.backlog.abandoned.Load()
}

func (s *Socket) collectLosses() {
	for kind := range s.queues {
		s.queues[kind].collectLosses()
	}
}
