package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A runLock is held, for reading, by the agent that serves a run directory, and in a
// handover by its successor too. So it is never free in between.
//
// It is a POSIX lock since that ends early in a process's death. A flock lasts until
// packet sockets and cards are closed, which takes many RCU grace periods.
type runLock struct{ *os.File }

func openRunLock(runDir string) (runLock, error) {
	file, err := os.OpenFile(filepath.Join(runDir, "lock"), os.O_RDWR|os.O_CREATE, 0o600)
	return runLock{file}, err
}

// takeIfFree reports whether nobody else had the lock.
func (l *runLock) takeIfFree() (bool, error) {
	// Unlike F_SETLK, this also sees an agent in the same process.
	holder := unix.Flock_t{Type: unix.F_WRLCK}
	if err := l.control(unix.F_OFD_GETLK, &holder); err != nil || holder.Type != unix.F_UNLCK {
		return false, err
	}
	switch err := l.control(unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}); {
	case errors.Is(err, unix.EAGAIN):
		return false, nil
	case err != nil:
		return false, err
	}
	var file unix.Stat_t
	if err := unix.Fstat(int(l.Fd()), &file); err != nil {
		return false, err
	}
	if file.Nlink > 0 {
		return true, l.share()
	}
	// Erase removed the file while we waited, and no later agent would see this lock.
	anew, err := openRunLock(filepath.Dir(l.Name()))
	if err != nil {
		return false, err
	}
	l.Close()
	*l = anew
	return l.takeIfFree()
}

func (l runLock) share() error { return l.control(unix.F_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}) }

func (l runLock) control(command int, lock *unix.Flock_t) error {
	if err := unix.FcntlFlock(l.Fd(), command, lock); err != nil {
		return fmt.Errorf("lock %s: %w", l.Name(), err)
	}
	return nil
}
