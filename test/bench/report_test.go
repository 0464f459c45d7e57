package main

import "testing"

func TestGoalsAreJudgedOnMedians(t *testing.T) {
	paths := []pathReport{
		summarise(connected.name, []figures{{gbps: 100}, {gbps: 1}, {gbps: 15}}),
		summarise(vxlan.name, []figures{{gbps: 12}, {gbps: 8}}),
	}
	for _, c := range []struct {
		goal  goal
		value float64
		met   bool
	}{
		{atLeast(gbps, 1.5, vxlan), 1.5, true},
		{atLeast(gbps, 2, vxlan), 1.5, false},
		{atMost(gbps, 1, vxlan), 1.5, false},
		{atMost(gbps, 20, nil), 15, true},
	} {
		if v, ok := c.goal.judge(paths); !ok || v.Value != c.value || v.Met != c.met {
			t.Errorf("got %q, want %g and met=%t", v, c.value, c.met)
		}
	}
}
