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

func TestAWorkerGoesHomeOnlyWhileItsCoreIsShared(t *testing.T) {
	s := newSpinner()
	all := threadCores(t)
	if all.Count() < 2 {
		t.Fatal("this test needs two cores")
	}
	coresAfter := func(ran, waited time.Duration) unix.CPUSet {
		s.review(s.reviewedAt+ran+waited, share{ran, waited})
		return threadCores(t)
	}
	const ms = time.Millisecond
	if coresAfter(9*ms, ms) != all {
		t.Error("a tenth of waiting ties it to a core")
	}
	first := coresAfter(5*ms, 5*ms)
	if first.Count() != 1 || coresAfter(10*ms, 0) != first {
		t.Errorf("after sharing a core it may use %d, or does not stay", first.Count())
	}
	if coresAfter(homeStay, 0) != all {
		t.Error("it stays at home for good")
	}
	s.home.number++
	if second := coresAfter(5*ms, 5*ms); second.Count() != 1 || second == first {
		t.Error("the next worker has no other home")
	}
	if coresAfter(ms, 2*crowdedWait) != all {
		t.Error("it stays at a crowded home")
	}
}
