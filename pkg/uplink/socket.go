// Package uplink reads and writes whole frames, offload header first, on a link
// through packet sockets. Unlike a TAP device they carry frames above 64 KiB,
// spread flows over workers, and can be handed to another process.
package uplink

import (
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/undo"
)

// queueBytes is what may wait in a socket: a TCP flow's default window. The
// kernel doubles it for its own overhead, and takes memory only while frames wait.
const queueBytes = 6 << 20

// A Socket is one worker's share of a link. It implements datapath.Uplink.
type Socket struct {
	fd        int
	ring      ring
	reads     messages
	writes    messages
	overflows atomic.Uint64
}

// Open returns one socket for each worker, on a link in the calling thread's
// network namespace. Each flow arrives on one of them.
func Open(ifindex, workers int) (sockets []*Socket, err error) {
	var opened undo.Stack
	defer opened.UnwindOnError(&err)
	group := unix.PACKET_FANOUT_FLAG_UNIQUEID << 16
	for range workers {
		s, err := open(ifindex)
		if err != nil {
			return nil, fmt.Errorf("open a packet socket: %w", err)
		}
		opened.Push(s.Close)
		sockets = append(sockets, s)
		if workers > 1 {
			if group, err = s.joinFanout(group); err != nil {
				return nil, fmt.Errorf("spread flows over packet sockets: %w", err)
			}
		}
	}
	return sockets, nil
}

func open(ifindex int) (*Socket, error) {
	// Protocol 0 hears nothing until the ring is there and the socket is bound.
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	s := &Socket{fd: fd}
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, queueBytes),
		s.ring.open(fd),
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: bits.ReverseBytes16(unix.ETH_P_ALL), Ifindex: ifindex}),
	)
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// joinFanout joins a group that hashes by flow, and returns what the next socket
// must ask for.
func (s *Socket) joinFanout(group int) (int, error) {
	if err := unix.SetsockoptInt(s.fd, unix.SOL_PACKET, unix.PACKET_FANOUT, group|unix.PACKET_FANOUT_HASH<<16); err != nil {
		return 0, err
	}
	joined, err := unix.GetsockoptInt(s.fd, unix.SOL_PACKET, unix.PACKET_FANOUT)
	return joined & 0xffff, err
}

// FD is readable while frames wait.
func (s *Socket) FD() int { return s.fd }

// Overflows counts the frames that the kernel could not queue.
func (s *Socket) Overflows() uint64 {
	// Reading the statistics resets them.
	if stats, err := unix.GetsockoptTpacketStats(s.fd, unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil {
		s.overflows.Add(uint64(stats.Drops))
	}
	return s.overflows.Load()
}

// Close closes the socket. No worker may be using it.
func (s *Socket) Close() error { return errors.Join(s.ring.close(), unix.Close(s.fd)) }

// Peek stores the lengths of the frames that wait, with no system call.
func (s *Socket) Peek(lengths []int) int {
	for n := 0; n < len(lengths); {
		slot, filled := s.ring.slot(n)
		switch {
		case !filled:
			return n
		case slot.isWhole() || slot.isQueued():
			lengths[n] = slot.frameLen()
			n++
		case n > 0:
			return n
		default: // the socket's queue had no room for the rest of it
			s.overflows.Add(1)
			s.ring.advance(1)
		}
	}
	return len(lengths)
}

// Read consumes the first len(frames) of the frames just peeked.
func (s *Socket) Read(frames [][]byte) error {
	s.reads.reset()
	for i := range frames {
		if slot, _ := s.ring.slot(i); slot.isQueued() {
			s.reads.addBuffer(frames[i])
		} else {
			copy(frames[i], slot.frame())
		}
	}
	s.ring.advance(len(frames))
	if failed := s.reads.transfer(unix.SYS_RECVMMSG, s.fd); failed > 0 {
		return errOutOfStep
	}
	return nil
}

// Write sends frames and returns how many the kernel refused.
func (s *Socket) Write(frames [][][]byte) (refused int) {
	s.writes.reset()
	for _, parts := range frames {
		s.writes.add(parts)
	}
	return s.writes.transfer(unix.SYS_SENDMMSG, s.fd)
}
