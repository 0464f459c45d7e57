package datapath

import (
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// Where cores are short, the scheduler may leave two polling workers on one of them and
// another half idle. So a worker that keeps waiting for its core goes to one of its own
// for a while, as a card's interrupts do. With cores to spare, it never has to.
const (
	// A yield that takes longer than this has let somebody else run.
	bareYield = 3 * time.Microsecond
	// A worker goes home when such yields fill a quarter of this time.
	homeReview = 8 * time.Millisecond
	// homeStay bounds the harm if the home is a bad one.
	homeStay = time.Second
)

// A home is the core of one worker. It belongs to the worker's thread.
type home struct {
	number        uint64 // among the cores that the process may use, round and round
	since, waited time.Duration
	until         time.Duration // zero while away
}

func (h *home) yielded(start, end time.Duration) {
	if end-start > bareYield {
		h.waited += end - start
	}
	if elapsed := end - h.since; elapsed >= homeReview {
		if h.until == 0 && 4*h.waited > elapsed {
			h.enter(end)
		}
		h.since, h.waited = end, 0
	}
}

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
