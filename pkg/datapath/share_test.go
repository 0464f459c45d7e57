package datapath

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

// takeFirstCore ties the goroutine to a thread, which ends with it, and that to one core.
func takeFirstCore(t *testing.T, allowed unix.CPUSet) {
	runtime.LockOSThread()
	var first unix.CPUSet
	for core := 0; first.Count() == 0; core++ {
		if allowed.IsSet(core) {
			first.Set(core)
		}
	}
	if err := unix.SchedSetaffinity(0, &first); err != nil {
		t.Error(err)
	}
}

func TestMeterSeesTwoThreadsShareACore(t *testing.T) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2)) // so that both threads run
	go func() {
		takeFirstCore(t, allowed)
		for t.Context().Err() == nil {
			unix.Getpid()
		}
	}()
	takeFirstCore(t, allowed)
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
