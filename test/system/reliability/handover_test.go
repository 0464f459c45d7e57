//go:build system

package reliability

import (
	"context"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const (
	longestPause = 20 * time.Millisecond
	longestCrash = 300 * time.Millisecond
)

// checkRollout upgrades as Kubernetes does: SIGTERM comes as soon as the new agent
// is ready.
func checkRollout(t *testing.T, node *lab.Node, traffic scene.Load, limit time.Duration) {
	t.Helper()
	within(t, limit, func() time.Duration {
		start := time.Now()
		old := upgrade(t, node)
		took := time.Since(start)
		scene.Must(t, old.Stop())
		if lasted := time.Since(start); lasted < ipoib.HandoverLinger {
			t.Errorf("the old agent ended after %v, without lingering", lasted)
		}
		time.Sleep(100 * time.Millisecond) // a peer that had not moved would fall silent now
		pause, lost := traffic.Since(t, start)
		t.Logf("the new agent served after %v, and %d pings were lost", took.Round(time.Millisecond), lost)
		return pause
	})
}

func TestUpgradeLeavesNoGap(t *testing.T) {
	for name, attach := range map[string]string{"bridged": bridged, "routed": routed} {
		t.Run(name, func(t *testing.T) {
			scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
				left, right := scene.TwoNodes(t, scene.Partitions)
				a, b := scene.Pod(t, left, "a", red, attach, mode.Key), scene.Pod(t, right, "b", red, attach, mode.Key)
				checkRollout(t, left, startLoad(t, a, b), longestPause)
				scene.AwaitReach(t, a, red, nextHop(b, attach), mode.Reach)
				scene.Talk(t, scene.Pod(t, left, "c", red, attach, mode.Key), b)
			})
		})
	}
}

func nextHop(pod *lab.Pod, attach string) netip.Addr {
	if attach == routed {
		return pod.IPv4().Prev()
	}
	return pod.IPv4()
}

// Two full nodes on one machine keep the promises only while it has nothing else to do,
// so it is the soak that holds them to the letter.
var slack = flag.Int("slack", 10, "how many times the promised time full nodes may take")

func TestFullNodes(t *testing.T) {
	const pods = 250
	left, right := scene.TwoNodes(t, scene.Partitions)
	crowd(t, left, pods-1)
	crowd(t, right, pods-1)
	traffic := startLoad(t, scene.Pod(t, left, "a", red), scene.Pod(t, right, "b", red))
	t.Run("upgrade", func(t *testing.T) { checkRollout(t, left, traffic, longestPause*time.Duration(*slack)) })
	t.Run("crash", func(t *testing.T) { checkCrash(t, left, traffic, longestCrash*time.Duration(*slack)) })
}

func TestCallsGoOnThroughUpgrades(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	b := scene.Pod(t, right, "b", red)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var callers errgroup.Group
	kept := make([]*lab.Pod, 3)
	for i := range kept {
		callers.Go(func() error {
			for ctx.Err() == nil {
				pod, err := left.AddPod("passing", scene.Network(left, red))
				if err == nil && kept[i] != nil {
					err = kept[i].Delete()
				}
				if kept[i] = pod; err != nil {
					return err
				}
			}
			return nil
		})
	}
	for _, workers := range []string{"3", "1", "2"} {
		scene.Must(t, left.Agent.AwaitLog("Detached"))
		upgrade(t, left, "--workers", workers)
	}
	stop()
	scene.Must(t, callers.Wait())
	if pods := scene.Report(t, left).Pods; len(pods) != len(kept) {
		t.Errorf("%d pods are left, and the agent has %v", len(kept), pods)
	}
	for _, pod := range kept {
		scene.Must(t, pod.Attachments[0].Check())
		scene.Talk(t, pod, b)
	}
}

func TestTheNewAgentTakesOnEveryDuty(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions, "--workers", "3")
	a, b := scene.Pod(t, left, "a", red), scene.Pod(t, right, "b", red)
	doomed := scene.Pod(t, left, "doomed", red)
	free := scene.PodWith(t, left, "free", scene.Config("free", red, `"ipam": {}`))
	take := func(addr string) {
		scene.IP(t, free.Namespace, "address add %s/16 dev eth0", addr)
		scene.Must(t, free.Ping(scene.Patient(t), b.IPv4(), 56))
		scene.Must(t, b.Ping(scene.Patient(t), netip.MustParseAddr(addr), 56))
	}
	take("10.60.9.1")

	old := upgrade(t, left, "--workers", "1")
	scene.Must(t, doomed.Remove())
	scene.Must(t, left.Agent.AwaitLog("its link is gone"))
	scene.Must(t, b.Ping(scene.Patient(t), netip.MustParseAddr("10.60.9.1"), 56))
	scene.IP(t, free.Namespace, "address flush dev eth0 scope global")
	take("10.60.9.2")

	scene.Must(t, old.AwaitLog("Standing by"))
	if strings.Contains(old.Log(), "Detached") {
		t.Error("both agents acted on the link that vanished")
	}
	if held := descriptors(t, old); len(held) > 0 {
		t.Errorf("the agent that stands by holds %v", held)
	}
	scene.Talk(t, a, b)
	scene.Must(t, scene.Multicast(scene.Patient(t), b, a, netip.MustParseAddr("239.1.2.3"), 100))
	scene.Must(t, old.Stop())
	if log := left.Agent.Log() + right.Agent.Log(); strings.Contains(log, "level=warning") {
		t.Error("an agent has warned") // of a conflict, or of a membership that was deleted
	}
}

// descriptors lists what a process has open of sockets, namespaces and cards.
func descriptors(t *testing.T, p *lab.Process) (held []string) {
	t.Helper()
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.PID()))
	scene.Must(t, err)
	for _, path := range paths {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "net:") || strings.Contains(target, "memfd") || strings.Contains(target, "bpf") {
			held = append(held, target)
		}
	}
	return held
}

func TestGenerationsDecideWhoServes(t *testing.T) {
	t.Parallel()
	l := scene.Lab(t, lab.Config{Partitions: scene.Partitions})
	left, right := scene.Node(t, l, "left", lab.NodeConfig{NoAgent: true}), scene.Node(t, l, "right", lab.NodeConfig{})
	first := launch(t, left, 1)
	scene.Must(t, first.AwaitLog("Serving"))
	a, b := scene.Pod(t, left, "a", red), scene.Pod(t, right, "b", red)
	second := launch(t, left, 2)
	scene.Must(t, second.AwaitLog("Serving"))

	scene.Must(t, first.Kill())
	restarted := launch(t, left, 1)
	scene.Must(t, restarted.AwaitLog("Standing by"))
	probe := left.AgentCommand("probe")
	probe.Env = append(os.Environ(), "IB_CNI_GENERATION=1")
	_, err := lab.Output(probe)
	for _, said := range []string{restarted.Log(), fmt.Sprint(err)} {
		if !strings.Contains(said, "its generation is 2") || !strings.Contains(said, "delete the node's older pod") {
			t.Errorf("the cause or the remedy is missing from %q", said)
		}
	}
	scene.Talk(t, a, b)
	if strings.Contains(second.Log(), "Handing over") {
		t.Error("the restarted old agent disturbed the new one")
	}

	scene.Must(t, second.Kill())
	scene.Must(t, restarted.AwaitLog("Serving"))
	scene.Talk(t, a, b)

	scene.Must(t, launch(t, left, 2).AwaitLog("Serving"))
	scene.Must(t, restarted.Stop())
	scene.Talk(t, a, b)
}
