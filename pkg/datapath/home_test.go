package datapath

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func threadCores(t *testing.T) (cores unix.CPUSet) {
	t.Helper()
	if err := unix.SchedGetaffinity(0, &cores); err != nil {
		t.Fatal(err)
	}
	return cores
}

// yieldFor has a worker yield for some time of every 100 µs, through two reviews.
func yieldFor(s *spinner, each time.Duration) {
	for until := s.idleSince + 2*homeReview; s.idleSince < until; {
		s.yielded(s.idleSince, s.idleSince+each)
		s.worked(s.idleSince+each, s.idleSince+100*time.Microsecond)
	}
}

func TestAWorkerGoesHomeOnlyWhileItsCoreIsShared(t *testing.T) {
	var s spinner
	s.takeThread() // which ends with the test
	all := threadCores(t)
	if all.Count() < 2 {
		t.Fatal("this test needs two cores")
	}
	if yieldFor(&s, 10*time.Microsecond); threadCores(t) != all {
		t.Error("a tenth of waiting ties it to a core")
	}
	yieldFor(&s, 50*time.Microsecond)
	first := threadCores(t)
	if first.Count() != 1 {
		t.Errorf("on a shared core it may use %d", first.Count())
	}
	if s.worked(s.idleSince+homeStay, s.idleSince+homeStay); threadCores(t) != all {
		t.Error("it stays at home for good")
	}

	s.home.number++
	yieldFor(&s, 50*time.Microsecond)
	if second := threadCores(t); second.Count() != 1 || second == first {
		t.Error("the next worker has no other home")
	}
	if s.worked(s.idleSince, s.idleSince+2*crowdedWait); threadCores(t) != all {
		t.Error("it stays at a crowded home")
	}
}
