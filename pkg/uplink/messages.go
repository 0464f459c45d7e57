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

// seal comes after the last add: only then do the vectors stay where they are.
func (m *messages) seal() {
	for i, next := 0, 0; i < len(m.headers); i++ {
		m.headers[i].Iov = &m.vectors[next]
		next += int(m.headers[i].Iovlen)
	}
}

// transfer moves at least one message, or says why it cannot move the first.
func transfer(call uintptr, fd int, headers []mmsghdr) (moved int, err unix.Errno) {
	// The call never blocks, so the scheduler need not hear of it. It would take
	// the processor away in the middle of a large copy.
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&headers[0])), uintptr(len(headers)), unix.MSG_DONTWAIT, 0, 0)
	return int(n), errno
}
