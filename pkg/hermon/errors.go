package hermon

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// The refusals that callers may act on.
var (
	ErrNoDevice  = errors.New("no RDMA card found")
	ErrNoPKey    = errors.New("not a member of the partition")
	ErrBusy      = errors.New("still in use")
	ErrClosed    = errors.New("already closed")
	ErrInvalid   = errors.New("invalid request")
	ErrLimit     = errors.New("beyond the card's limit")
	ErrQueueFull = errors.New("work queue is full")
	ErrMemlock   = errors.New("the locked-memory limit is too low")
)

func checkSize(what string, size, limit int) error {
	if size < 1 {
		return fmt.Errorf("%w: %s of %d", ErrInvalid, what, size)
	}
	if size > limit {
		return fmt.Errorf("%s of %d is %w of %d", what, size, ErrLimit, limit)
	}
	return nil
}

// explainPinning names the usual cause when an object that pins memory cannot be
// made. Queues pin their rings, so they fail the same way as regions do.
func explainPinning(action string, err error) error {
	if err == nil {
		return nil
	}
	// The kernel says EPERM for a limit of zero, and ENOMEM for any other.
	if errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) {
		if limit, limited := MemlockLimit(); limited {
			return fmt.Errorf("%s: %w (%d KiB): give the agent CAP_IPC_LOCK, or lift the limit with `ulimit -l unlimited` or LimitMEMLOCK=infinity",
				action, ErrMemlock, limit>>10)
		}
	}
	return fmt.Errorf("%s: %w", action, err)
}

// MemlockLimit returns how many bytes the process may pin, if there is a limit.
func MemlockLimit() (bytes uint64, limited bool) {
	var capabilities [2]unix.CapUserData
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	if unix.Capget(&header, &capabilities[0]) == nil && capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 {
		return 0, false
	}
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return 0, false
	}
	return limit.Cur, limit.Cur != unix.RLIM_INFINITY
}

// explainAccess names the remedy when a character device cannot be opened.
func explainAccess(action, file string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w: check that the ib_%s module is loaded and that the agent may open /dev/infiniband/%s*", action, err, file, file)
}

func explainPost(err error) error {
	if errors.Is(err, unix.ENOMEM) {
		return ErrQueueFull
	}
	return err
}
