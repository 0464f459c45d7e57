//go:build system

package soak

import (
	"context"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// injectFaults deals each kind of fault once in every round, in a random order. They
// overlap, since none waits for recovery from the one before.
func injectFaults(ctx context.Context, t *testing.T, nodes []*node, random *rand.Rand) {
	controls := fabric.NewClient(nodes[0].Lab.Fabric.Dir)
	upTo := func(limit time.Duration) time.Duration { return time.Duration(random.Int64N(int64(limit))) }
	anyNode := func() *node { return nodes[random.IntN(len(nodes))] }
	mortal := func() *node { return nodes[1+random.IntN(len(nodes)-1)] }
	var retired []func() error
	faults := []struct {
		name   string
		inject func()
	}{
		{"link flap", func() {
			n := anyNode()
			scene.Must(t, controls.SetLink(n.GUID, false))
			time.Sleep(upTo(time.Second))
			scene.Must(t, controls.SetLink(n.GUID, true))
		}},
		{"SM restart", func() {
			scene.Must(t, controls.RestartSM(fabric.Restart{Silent: random.IntN(2) == 0, NewLID: random.IntN(3) == 0, Away: upTo(time.Second)}))
		}},
		{"loss and delay", func() {
			scene.Must(t, controls.Impair(0.03*random.Float64(), upTo(3*time.Millisecond)))
			time.Sleep(upTo(time.Second))
		}},
		{"clear fabric", func() { scene.Must(t, controls.Impair(0, 0)) }},
		{"kill", func() {
			n := mortal()
			scene.Must(t, n.Agent.Kill())
			time.Sleep(upTo(500 * time.Millisecond))
			n.start(t)
		}},
		{"upgrade", func() {
			n := mortal()
			old := n.Agent
			n.start(t)
			scene.Must(t, old.Signal(unix.SIGTERM))
			retired = append(retired, old.Wait)
		}},
	}
	var history []string
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(strings.Join(history, "\n"))
		}
	})
	rounds := 0
	for ; ctx.Err() == nil; rounds++ {
		for _, i := range random.Perm(len(faults)) {
			history = append(history, time.Now().Format("15:04:05.000 ")+faults[i].name)
			faults[i].inject()
			time.Sleep(upTo(time.Second))
		}
	}
	t.Logf("%d rounds of %d faults", rounds, len(faults))
	scene.Must(t, controls.Impair(0, 0))
	for _, wait := range retired {
		scene.Must(t, wait())
	}
}
