package agent

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A successor that hangs may wake at any instruction, and would go on to install the
// filters and announce the addresses of the pods that it knew. No check of its own can
// rule that out. So its request brings a pidfd of itself, and the agent that tires of
// waiting kills it before carrying on.

// deathLimit bounds the wait for the system calls that a killed successor is in.
const deathLimit = time.Second

func openOwnProcess() (pidfd int, err error) {
	pidfd, err = unix.PidfdOpen(os.Getpid(), 0)
	return pidfd, os.NewSyscallError("pidfd_open", err)
}

// fence kills the sender of a request, if it has agreed to that.
func (a *Agent) fence(request remark) error {
	if len(request.fds) == 0 {
		return nil
	}
	pidfd := request.fds[0]
	if err := unix.PidfdSendSignal(pidfd, unix.SIGKILL, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("kill the successor, which hangs: %w: kill it yourself, and run both in the host's PID namespace (hostPID)", err)
	}
	a.config.Log.Warn("Killed the successor, which hung")
	death := []unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}
	left := unix.NsecToTimespec(deathLimit.Nanoseconds())
	for {
		if _, err := unix.Ppoll(death, &left, nil); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}
