package uplink

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/offload"
)

// The kernel notes every frame in a ring of small slots. Acknowledgements and
// other small frames fit whole. Larger ones wait in the socket's own queue, in the
// same order, and are copied once, into a buffer chosen by their known length.
const slotSize = 256

var errOutOfStep = errors.New("a frame noted in the ring was not in the socket's queue")

// A queue is one packet socket with its ring.
type queue struct {
	fd        int
	kind      int
	frameCost int32
	slots     []slot
	backlog   *backlog
	reads     messages
	// losing is set when the kernel has dropped frames that the sorter had counted.
	losing bool
}

type slot struct {
	unix.Tpacket2Hdr
	_ [slotSize - unix.SizeofTpacket2Hdr]byte
}

func (l layout) configureQueue(fd, kind int) error {
	block, slots := unix.Getpagesize(), l.slots(kind)
	return errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1),
		// The kernel doubles these for its overhead, and takes memory only as frames wait.
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, int(l.capacity(kind))),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, int(l.capacity(kind))),
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VERSION, unix.TPACKET_V2),
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_COPY_THRESH, 1),
		unix.SetsockoptTpacketReq(fd, unix.SOL_PACKET, unix.PACKET_RX_RING, &unix.TpacketReq{
			Block_size: uint32(block), Block_nr: uint32(slots * slotSize / block), Frame_size: slotSize, Frame_nr: uint32(slots),
		}),
	)
}

func (q *queue) open(fd, kind int, l layout, backlog *backlog) error {
	memory, err := unix.MmapPtr(fd, 0, nil, uintptr(l.slots(kind)*slotSize), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err == nil {
		*q = queue{fd: fd, kind: kind, frameCost: l.frameCost(), slots: unsafe.Slice((*slot)(memory), l.slots(kind)), backlog: backlog}
	}
	return err
}

func (q *queue) close() error {
	if q.slots == nil {
		return nil
	}
	return unix.MunmapPtr(unsafe.Pointer(&q.slots[0]), uintptr(len(q.slots)*slotSize))
}

// slot returns the nth slot from the head.
func (q *queue) slot(n int) *slot {
	return &q.slots[(int(q.backlog.heads[q.kind].Load())+n)&(len(q.slots)-1)]
}

func (q *queue) peek(lengths []int) (n int) {
	for n < len(lengths) {
		switch s := q.slot(n); {
		case !s.isFilled():
			return n
		case s.isWhole() || s.isQueued():
			lengths[n] = offload.HeaderLen + int(s.Len)
			n++
		case n > 0:
			return n
		default: // the socket's queue had no room for the rest of it
			q.backlog.refused.Add(1)
			q.advance(1)
		}
	}
	return n
}

// filled counts the waiting frames without relying on the head, which a reader that died
// may have left behind.
func (q *queue) filled() (n uint64) {
	for i := range q.slots {
		if q.slots[i].isFilled() {
			n++
		}
	}
	return n
}

func (q *queue) read(frames [][]byte) (err error) {
	if len(frames) == 0 {
		return nil
	}
	q.reads.reset()
	for i := range frames {
		if s := q.slot(i); s.isQueued() {
			q.reads.add(frames[i : i+1])
		} else {
			copy(frames[i], s.frame())
		}
	}
	q.advance(len(frames))
	q.reads.seal()
	for rest := q.reads.headers; len(rest) > 0; {
		switch n, errno := transfer(unix.SYS_RECVMMSG, q.fd, rest); errno {
		case 0:
			rest = rest[n:]
		case unix.ENETDOWN: // left over from a time when the link was down, and cleared by now
		default:
			rest, err = rest[1:], errOutOfStep
		}
	}
	return err
}

// advance gives the first n slots back to the kernel.
func (q *queue) advance(n int) {
	sender, cost := 0, int32(0)
	for i := range n {
		s := q.slot(i)
		if next := senderOf(s.frame()); next != sender {
			if cost > 0 {
				q.backlog.credit(q.kind, sender, cost)
			}
			sender, cost = next, 0
		}
		cost += int32(s.Len) - int32(s.Net-s.Mac) + q.frameCost
		q.losing = q.losing || s.Status&unix.TP_STATUS_LOSING != 0
		atomic.StoreUint32(&s.Status, unix.TP_STATUS_KERNEL)
	}
	q.backlog.credit(q.kind, sender, cost)
	q.backlog.heads[q.kind].Add(uint32(n))
}

// collectLosses moves the kernel's count of drops to ours, which reading resets.
func (q *queue) collectLosses() {
	if stats, err := unix.GetsockoptTpacketStats(q.fd, unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil && stats.Drops > 0 {
		q.backlog.refused.Add(uint64(stats.Drops))
		q.losing = true
	}
}

func (s *slot) isFilled() bool { return atomic.LoadUint32(&s.Status)&unix.TP_STATUS_USER != 0 }
func (s *slot) isWhole() bool  { return s.Snaplen == s.Len }
func (s *slot) isQueued() bool { return s.Status&unix.TP_STATUS_COPY != 0 }

// frame returns as much of the frame as the slot holds.
func (s *slot) frame() []byte {
	return (*[slotSize]byte)(unsafe.Pointer(s))[s.Mac-offload.HeaderLen : uint32(s.Mac)+s.Snaplen]
}
