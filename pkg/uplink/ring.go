package uplink

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/offload"
)

// The kernel notes every frame in a ring of small slots. Acknowledgements and
// other small frames fit whole. Larger ones wait in the socket's queue, in the
// same order, and are copied once, into a buffer chosen by their known length.
const (
	slotSize  = 256
	ringSlots = 2048
)

var errOutOfStep = errors.New("a frame noted in the ring was not in the socket's queue")

type ring struct {
	memory []byte
	head   int
}

func (r *ring) open(fd int) (err error) {
	block := unix.Getpagesize()
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VERSION, unix.TPACKET_V2),
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_COPY_THRESH, 1),
		unix.SetsockoptTpacketReq(fd, unix.SOL_PACKET, unix.PACKET_RX_RING, &unix.TpacketReq{
			Block_size: uint32(block), Block_nr: uint32(ringSlots * slotSize / block), Frame_size: slotSize, Frame_nr: ringSlots,
		}),
	)
	if err == nil {
		r.memory, err = unix.Mmap(fd, 0, ringSlots*slotSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	}
	return err
}

func (r *ring) close() error {
	if r.memory == nil {
		return nil
	}
	return unix.Munmap(r.memory)
}

type slot struct {
	unix.Tpacket2Hdr
	_ [slotSize - unix.SizeofTpacket2Hdr]byte
}

// slot returns the nth slot from the head, and whether the kernel has filled it.
func (r *ring) slot(n int) (*slot, bool) {
	s := (*slot)(unsafe.Pointer(&r.memory[(r.head+n)%ringSlots*slotSize]))
	return s, atomic.LoadUint32(&s.Status)&unix.TP_STATUS_USER != 0
}

// advance gives the first n slots back to the kernel.
func (r *ring) advance(n int) {
	for range n {
		s, _ := r.slot(0)
		atomic.StoreUint32(&s.Status, unix.TP_STATUS_KERNEL)
		r.head = (r.head + 1) % ringSlots
	}
}

func (s *slot) isWhole() bool  { return s.Snaplen == s.Len }
func (s *slot) isQueued() bool { return s.Status&unix.TP_STATUS_COPY != 0 }
func (s *slot) frameLen() int  { return offload.HeaderLen + int(s.Len) }

// frame returns as much of the frame as the slot holds.
func (s *slot) frame() []byte {
	return (*[slotSize]byte)(unsafe.Pointer(s))[s.Mac-offload.HeaderLen : uint32(s.Mac)+s.Snaplen]
}
