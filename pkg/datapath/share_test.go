package datapath

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func TestMeterSeesTwoThreadsShareACore(t *testing.T) {
	done := make(chan struct{})
	defer close(done)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		new(home).enter(0)
		for {
			select {
			case <-done:
				return
			default:
			}
		}
	}()
	runtime.LockOSThread()
	new(home).enter(0)
	var meter shareMeter
	meter.open()
	defer meter.close()
	meter.take()

	var sum share
	var usage unix.Rusage
	for sum.ran < reviewInterval || sum.waited < reviewInterval {
		got := meter.take()
		sum.ran, sum.waited = sum.ran+got.ran, sum.waited+got.waited
		if err := unix.Getrusage(unix.RUSAGE_THREAD, &usage); err != nil || usage.Utime.Sec+usage.Stime.Sec > 10 {
			t.Fatalf("after seconds on a shared core, the meter shows %+v (%v)", sum, err)
		}
	}
	if allocations := testing.AllocsPerRun(10, func() { meter.take() }); allocations > 0 {
		t.Errorf("a reading allocates %v times", allocations)
	}
}
