// Package wire is what the model of a card and the software switch share: the
// layout of their shared memory and the messages on the switch's socket.
//
// A station is one opening of a card. Packets go from station to station over
// links and never through the switch, which only publishes the forwarding table
// and introduces stations to each other.
package wire

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// An FD is a bare descriptor. An os.File would put each eventfd in Go's poller,
// which would then wake every holder at every signal.
type FD int

// Close closes the descriptor.
func (fd FD) Close() error { return unix.Close(int(fd)) }

// Dup returns a second descriptor for the same file.
func (fd FD) Dup() (FD, error) {
	second, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	return FD(second), err
}

// CloseAll closes descriptors that nothing was written through.
func CloseAll(fds []FD) {
	for _, fd := range fds {
		_ = fd.Close()
	}
}

// NewEvent returns an eventfd that never blocks.
func NewEvent() (FD, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	return FD(fd), err
}

// Signal makes an eventfd readable.
func (fd FD) Signal() { fd.transfer(unix.SYS_WRITE) }

// Clear makes an eventfd unreadable.
func (fd FD) Clear() { fd.transfer(unix.SYS_READ) }

// transfer fails only if the eventfd is in the wanted state already.
func (fd FD) transfer(call uintptr) {
	count := uint64(1)
	_, _, _ = unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&count)), unsafe.Sizeof(count))
}

// Shared lists what lives in shared memory.
type Shared interface {
	Header | Memory | Link | Table
}

// Access says what a mapping allows.
type Access int

// The kinds of access.
const (
	ReadOnly  Access = unix.PROT_READ
	ReadWrite Access = unix.PROT_READ | unix.PROT_WRITE
)

// Create makes and maps a zeroed T, whose pages take memory once touched.
func Create[T Shared]() (shared *T, fd FD, err error) {
	raw, err := unix.MemfdCreate(fmt.Sprintf("ib-fabric %T", shared), unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, 0, fmt.Errorf("create shared memory: %w", err)
	}
	err = unix.Ftruncate(raw, int64(unsafe.Sizeof(*shared)))
	if err == nil {
		_, err = unix.FcntlInt(uintptr(raw), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err == nil {
		shared, err = Map[T](FD(raw), ReadWrite)
	}
	if err != nil {
		return nil, 0, errors.Join(fmt.Errorf("set up shared memory: %w", err), unix.Close(raw))
	}
	return shared, FD(raw), nil
}

// Map maps a T that another process made. It refuses a file that could shrink,
// since touching the lost pages would kill this process.
func Map[T Shared](fd FD, access Access) (shared *T, err error) {
	var stat unix.Stat_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 || unix.Fstat(int(fd), &stat) != nil || stat.Size != int64(unsafe.Sizeof(*shared)) {
		return nil, fmt.Errorf("the file for a %T is not sealed memory of its size", shared)
	}
	start, err := unix.MmapPtr(int(fd), 0, nil, unsafe.Sizeof(*shared), int(access), unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map a %T: %w", shared, err)
	}
	return (*T)(start), nil
}

// Unmap undoes Map or Create, and does nothing to nil.
func Unmap[T Shared](shared *T) {
	if shared != nil {
		_ = unix.MunmapPtr(unsafe.Pointer(shared), unsafe.Sizeof(*shared)) // fails only for a range that was never mapped
	}
}

// line is the distance that keeps two writers off each other's cache lines,
// which processors fetch in pairs.
const line = 128
