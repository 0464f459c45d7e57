package datapath

import (
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// A home is a worker's own core. Where cores are short, the scheduler may leave two
// polling workers on one of them and another half idle, so a worker that keeps waiting
// goes home for a while. With cores to spare, it never has to.
type home struct {
	number uint64        // among the cores that the process may use, round and round
	until  time.Duration // zero while away
}

// homeStay bounds the harm if the home is a bad one.
const homeStay = time.Second

func (h *home) enter(now time.Duration) {
	allowed, cores := allowedCores(), []int(nil)
	for core := 0; len(cores) < allowed.Count(); core++ {
		if allowed.IsSet(core) {
			cores = append(cores, core)
		}
	}
	if len(cores) > 1 {
		allowed.Zero()
		allowed.Set(cores[h.number%uint64(len(cores))])
		_ = unix.SchedSetaffinity(0, &allowed) // if that fails, the worker is only slower
		h.until = now + homeStay
	}
}

func (h *home) leave() {
	if h.until != 0 {
		_ = unix.SchedSetaffinity(0, new(allowedCores())) // these were allowed a moment ago
		h.until = 0
	}
}

// The main thread is kept from workers, for allowedCores.
func init() { runtime.LockOSThread() }

// allowedCores asks the main thread, which follows the operator and the container's cpuset.
func allowedCores() (cores unix.CPUSet) {
	_ = unix.SchedGetaffinity(os.Getpid(), &cores) // none, on a machine with over 1,024
	return cores
}
