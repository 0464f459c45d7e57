//go:build verbs

package verbs

import (
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// survive checks that each pair's pings and TCP connections outlast an event, with no
// duplicate, and that the pair is back in its mode.
func survive(t *testing.T, pairs map[scene.Mode][2]*lab.Pod, event func()) {
	const pace = 100 * time.Millisecond // the emulated processors have agents to start too
	var traffic scene.Load
	for _, pair := range pairs {
		traffic = append(traffic, scene.StartLoad(t, pair[0], pair[1], pace)...)
	}
	start := time.Now()
	event()
	pause, lost := traffic.Since(t, start)
	t.Logf("a pause of %v, %d pings lost", pause.Round(time.Millisecond), lost)
	for mode, pair := range pairs {
		client, server := pair[0], pair[1]
		scene.AwaitReach(t, client, pkeys[mode], server.IPv4(), mode.Reach)
		check(t, scene.Multicast(scene.Patient(t), server, client, scene.Groups[0], 1000))
	}
}

func upgrade(t *testing.T, node *lab.Node) {
	old := node.Agent
	check(t, node.Start())
	check(t, node.Agent.AwaitLog("Serving"))
	check(t, old.Stop())
	if !strings.Contains(old.Log(), "Handed over") {
		t.Errorf("the old agent did not hand over:\n%s", old.Log())
	}
}

// crash starts the next agent while the kernel is still freeing the last one's card.
func crash(t *testing.T, node *lab.Node) {
	check(t, node.Agent.Signal(unix.SIGKILL))
	check(t, node.Start())
}
