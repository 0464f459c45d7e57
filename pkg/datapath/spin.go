package datapath

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// A worker polls for a while after its last packet, since waking it costs the sender
// an interrupt and the packet its time. It polls longer while pauses are so short that
// sleeping saves nothing, so a stream never waits for a wake-up and a trickle of
// packets keeps no core busy.
const (
	shortestSpin = 50 * time.Microsecond
	longestSpin  = 300 * time.Microsecond
)

// On a core that others keep busy, polling does harm: each yield loses a whole time
// slice, whereas a sleeper is woken ahead of them.
const (
	// A worker stops polling when it has waited this long for its core, twice within
	// suspicion. Once may be a passing task, or the hypervisor.
	sharedWait = 2 * time.Millisecond
	suspicion  = 10 * time.Millisecond
	// When it has waited this long, and three times as long as it ran, it also takes the
	// highest ordinary priority, or it would have one share of the core with which to
	// serve a hundred senders. Kept for good, that priority would break batches up.
	crowdedWait = 8 * time.Millisecond
	urgentNice  = -20
	// Both last for a multiple of the wait, which bounds what finding out again costs.
	waitMemory    = 50
	longestMemory = 5 * time.Second
)

// reviewInterval is how often a busy worker looks at its share of its core. It is short,
// so that the waits behind a single busy task do not add up to a crowd's.
const reviewInterval = 2 * time.Millisecond

// A spinner decides how a worker waits. It belongs to the worker's thread.
type spinner struct {
	epoch           time.Time
	limit           time.Duration
	idleSince       time.Duration
	suspiciousUntil time.Duration
	sharedUntil     time.Duration
	urgentUntil     time.Duration // zero at the usual priority
	usual           unix.SchedAttr
	reviewedAt      time.Duration
	meter           shareMeter
}

// takeThread gives the worker a thread for life, with the shortest time slice. From
// Linux 6.12 such a thread runs sooner after waking, and gets no more time for it.
func (s *spinner) takeThread() {
	runtime.LockOSThread()
	s.meter.open()
	if attr, err := unix.SchedGetAttr(0, 0); err == nil {
		s.usual = *attr
	}
	s.limit, s.usual.Runtime = shortestSpin, uint64(100*time.Microsecond)
	s.setNice(s.usual.Nice)
}

func (s *spinner) setNice(nice int32) {
	attr := s.usual
	attr.Nice = nice
	_ = unix.SchedSetAttr(0, &attr, 0) // without the right to it, the worker is only slower
}

func (s *spinner) goesOn(now time.Duration) bool {
	return now-s.idleSince < s.limit && now >= s.sharedUntil
}

func (s *spinner) worked(from, until time.Duration) {
	if pause := from - s.idleSince; pause > 2*longestSpin {
		s.limit = max(s.limit/4, shortestSpin)
	} else if pause > s.limit {
		s.limit = min(2*s.limit, longestSpin)
	}
	s.idleSince = until
	if until-s.reviewedAt >= reviewInterval {
		s.review(until, s.meter.take())
	}
}

func (s *spinner) review(now time.Duration, got share) {
	s.reviewedAt = now
	if got.waited > crowdedWait && got.waited > 3*got.ran {
		s.stopPolling(now, got.waited)
		s.urgentUntil = s.sharedUntil
		s.setNice(urgentNice)
	} else if s.urgentUntil != 0 && now > s.urgentUntil {
		s.urgentUntil = 0
		s.setNice(s.usual.Nice)
	}
}

// pause lets a process that shares the core run while the worker polls. It is often
// the very one whose answer the worker is waiting for.
func (s *spinner) pause() {
	start := time.Since(s.epoch)
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	s.yielded(start, time.Since(s.epoch))
}

func (s *spinner) yielded(start, end time.Duration) {
	if end-start <= sharedWait {
		return
	}
	if start < s.suspiciousUntil {
		s.stopPolling(end, end-start)
	}
	s.suspiciousUntil = max(end, s.sharedUntil) + suspicion
}

func (s *spinner) stopPolling(now, waited time.Duration) {
	s.sharedUntil = max(s.sharedUntil, now+min(waitMemory*waited, longestMemory))
}
