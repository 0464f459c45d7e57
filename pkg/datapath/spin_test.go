package datapath

import (
	"testing"
	"time"
)

// newSpinner takes a thread, which ends with the test. Its only shares are the test's.
func newSpinner() *spinner {
	s := new(spinner)
	s.takeThread()
	s.meter.close()
	return s
}

// pollsFor returns how long a spinner polls after work that comes at an interval.
func pollsFor(s *spinner, interval time.Duration) (polled time.Duration) {
	for range 10 {
		at := s.idleSince + interval
		s.worked(at, at)
	}
	for s.goesOn(s.idleSince + polled) {
		polled += time.Microsecond
	}
	return polled
}

func TestPollingFollowsTheTraffic(t *testing.T) {
	s := newSpinner()
	if polled := pollsFor(s, 250*time.Microsecond); polled != longestSpin {
		t.Errorf("in a stream it polls for %s", polled)
	}
	if polled := pollsFor(s, time.Millisecond); polled != shortestSpin {
		t.Errorf("in a trickle it polls for %s", polled)
	}
	s.worked(s.idleSince, s.idleSince+2*crowdedWait)
	if polled := pollsFor(s, time.Millisecond); polled != shortestSpin {
		t.Errorf("after a long wait for the card it polls for %s", polled)
	}
	s.review(s.idleSince, share{ran: time.Millisecond, waited: 2 * crowdedWait})
	if polled := pollsFor(s, time.Millisecond); polled != 0 || s.urgentUntil == 0 {
		t.Errorf("on a crowded core it polls for %s, and is urgent until %s", polled, s.urgentUntil)
	}
	if polled := pollsFor(s, time.Second); polled != shortestSpin || s.urgentUntil != 0 {
		t.Errorf("long after, it polls for %s, and is urgent until %s", polled, s.urgentUntil)
	}
}

func TestOneLongYieldDoesNotStopPolling(t *testing.T) {
	s := newSpinner()
	const wait = 3 * sharedWait / 2
	pollsAfterYieldAt := func(at time.Duration) bool {
		s.yielded(at, at+wait)
		s.worked(at+wait, at+wait)
		return s.goesOn(at + wait)
	}
	if !pollsAfterYieldAt(time.Second) || !pollsAfterYieldAt(2*time.Second) {
		t.Error("a passing task stops it")
	}
	if pollsAfterYieldAt(2*time.Second+2*wait) || pollsAfterYieldAt(s.sharedUntil) {
		t.Error("it polls on a core that stays busy")
	}
}
