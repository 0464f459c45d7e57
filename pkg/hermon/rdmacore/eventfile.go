package rdmacore

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// An eventFile waits in Go's poller on a descriptor that a library owns. Close
// interrupts read and returns only after it, so the library's object may then
// be freed.
type eventFile struct{ *os.File }

func watch(fd int, name string) (eventFile, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return eventFile{}, failure("make "+name+" non-blocking", err)
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return eventFile{}, failure("duplicate "+name, err)
	}
	return eventFile{os.NewFile(uintptr(duplicate), name)}, nil
}

// read calls take until it answers anything but EAGAIN.
func (f eventFile) read(take func() error) error {
	conn, err := f.SyscallConn()
	if err != nil {
		return err
	}
	var outcome error
	err = conn.Read(func(uintptr) bool {
		outcome = take()
		return !errors.Is(outcome, unix.EAGAIN)
	})
	if err != nil {
		return err
	}
	return outcome
}
