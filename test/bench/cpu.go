package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// usage is the CPU time of the whole machine over a stretch of wall time, so that
// what the kernel does for a path counts as much as what an agent does.
type usage struct{ cpu, wall time.Duration }

func (u usage) cores() float64 { return u.cpu.Seconds() / u.wall.Seconds() }

func meter(work func() error) (usage, error) {
	before, _, err := unusedCPU()
	if err != nil {
		return usage{}, err
	}
	start := time.Now()
	workErr := work()
	wall := time.Since(start)
	after, cpus, err := unusedCPU()
	return usage{cpu: max(0, wall*time.Duration(cpus)-(after-before)), wall: wall}, errors.Join(workErr, err)
}

// unusedCPU returns the time that all CPUs have spent idle or stolen. The kernel
// measures that, while it only samples busy time at each tick and so misses brief work.
func unusedCPU() (unused time.Duration, cpus int, err error) {
	const tick = 10 * time.Millisecond // USER_HZ
	stat, err := os.ReadFile("/proc/stat")
	if err != nil {
		return 0, 0, err
	}
	var busy, idle, ioWait, stolen time.Duration
	_, err = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d %d", &busy, &busy, &busy, &idle, &ioWait, &busy, &busy, &stolen)
	return (idle + ioWait + stolen) * tick, strings.Count(string(stat), "\ncpu"), err
}

// processCPU returns the time that all threads of a process have run.
func processCPU(pid int) (time.Duration, error) {
	const schedClock = 2 // the clock's number is what clock_getcpuclockid(3) would give
	var spent unix.Timespec
	err := unix.ClockGettime(int32(^pid<<3|schedClock), &spent)
	return time.Duration(spent.Nano()), err
}
