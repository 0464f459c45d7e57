//go:build system

// Package reliability upgrades, kills and stops agents under traffic.
package reliability

import (
	"errors"
	"fmt"
	"log"
	"os"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const (
	red, blue = scene.Red, scene.Blue
	bridged   = `"attach": "bridged"`
	routed    = `"attach": "routed", "routes": [
		{"dst": "10.60.1.0/24", "gw": "10.60.1.1"}, {"dst": "fd60::1:0/112", "gw": "fd60::1:1"},
		{"dst": "10.60.2.0/24", "gw": "10.60.2.1"}, {"dst": "fd60::2:0/112", "gw": "fd60::2:1"}]`
)

func TestMain(m *testing.M) {
	lab.Isolate()
	// These tests time milliseconds, so they and their agents go before other work.
	if err := errors.Join(unix.Setpgid(0, 0), unix.Setpriority(unix.PRIO_PGRP, 0, -15)); err != nil {
		log.Fatal(err)
	}
	os.Exit(m.Run())
}

// within checks a promise of time. A busy machine may spoil an attempt, but not all.
func within(t *testing.T, limit time.Duration, attempt func() time.Duration) {
	t.Helper()
	const attempts = 5
	for range attempts {
		took := attempt()
		if t.Logf("%v, where %v is promised", took.Round(100*time.Microsecond), limit); took <= limit {
			return
		}
	}
	t.Errorf("none of %d attempts kept the promise", attempts)
}

func startLoad(t *testing.T, a, b *lab.Pod) scene.Load {
	t.Helper()
	return scene.StartLoad(t, a, b, time.Millisecond)
}

// launch starts another agent on a node, and does not wait for it. Generation 0 is
// the default one.
func launch(t *testing.T, node *lab.Node, generation int, args ...string) *lab.Process {
	t.Helper()
	cmd := node.AgentCommand("run", args...)
	if generation > 0 {
		cmd.Env = append(os.Environ(), fmt.Sprint("IB_CNI_GENERATION=", generation))
	}
	agent, err := node.Lab.Start("another ib-agent on "+node.Name, cmd)
	scene.Must(t, err)
	return agent
}

// upgrade has a new agent take over, and returns the old one.
func upgrade(t *testing.T, node *lab.Node, args ...string) (old *lab.Process) {
	t.Helper()
	old, node.Agent = node.Agent, launch(t, node, 0, args...)
	scene.Must(t, node.Agent.AwaitLog("Serving"))
	return old
}

// crowd adds pods to a node until it has that many.
func crowd(t *testing.T, node *lab.Node, pods int) {
	t.Helper()
	var adds errgroup.Group
	adds.SetLimit(8)
	for i := len(scene.Report(t, node).Pods); i < pods; i++ {
		adds.Go(func() error {
			_, err := node.AddPod(fmt.Sprint("crowd", i), scene.Network(node, red))
			return err
		})
	}
	scene.Must(t, adds.Wait())
}
