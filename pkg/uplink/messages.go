package uplink

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// mmsghdr is the kernel's struct of that name, which x/sys lacks.
type mmsghdr struct {
	unix.Msghdr
	length uint32
}

// messages is the reused argument of sendmmsg or recvmmsg.
type messages struct {
	headers []mmsghdr
	vectors []unix.Iovec
}

func (m *messages) reset() { m.headers, m.vectors = m.headers[:0], m.vectors[:0] }

func (m *messages) add(parts [][]byte) {
	for _, part := range parts {
		vector := unix.Iovec{Base: unsafe.SliceData(part)}
		vector.SetLen(len(part))
		m.vectors = append(m.vectors, vector)
	}
	var header mmsghdr
	header.SetIovlen(len(parts))
	m.headers = append(m.headers, header)
}

// transfer moves every message. It goes on past one that fails, and counts it unless
// rescue, which may be nil, has found another way.
func (m *messages) transfer(call uintptr, fd int, rescue func(message int) bool) (failed int) {
	// Only now do the vectors stay where they are.
	for i, next := 0, 0; i < len(m.headers); i++ {
		m.headers[i].Iov = &m.vectors[next]
		next += int(m.headers[i].Iovlen)
	}
	for rest := m.headers; len(rest) > 0; {
		// The call never blocks, so the scheduler need not hear of it. It would take
		// the processor away in the middle of a large copy.
		n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&rest[0])), uintptr(len(rest)), unix.MSG_DONTWAIT, 0, 0)
		switch {
		case errno == 0:
			rest = rest[n:]
		case errno == unix.ENETDOWN && call == unix.SYS_RECVMMSG:
			// Left over from a time when the link was down, and cleared by now.
		case errno == unix.ENOBUFS && rescue != nil && rescue(len(m.headers)-len(rest)):
			rest = rest[1:]
		default:
			rest, failed = rest[1:], failed+1
		}
	}
	return failed
}
