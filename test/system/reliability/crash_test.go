//go:build system

package reliability

import (
	"errors"
	"net"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// checkCrash starts the next agent while the kernel is still tearing the last one down.
func checkCrash(t *testing.T, node *lab.Node, traffic scene.Load, limit time.Duration) {
	t.Helper()
	before := scene.Report(t, node).Pods
	within(t, limit, func() (back time.Duration) {
		killed := node.Agent
		scene.Must(t, killed.Signal(unix.SIGKILL))
		start := time.Now()
		node.Agent = launch(t, node, 0)
		for _, p := range traffic {
			back = max(back, p.AnswerAfter(t, start).Sub(start))
		}
		scene.Must(t, killed.Kill())
		scene.Must(t, node.Agent.AwaitLog("Serving"))
		return back
	})
	if after := scene.Report(t, node).Pods; !reflect.DeepEqual(before, after) {
		t.Errorf("the pods were\n%v\nand are\n%v", before, after)
	}
}

func TestACrashCostsLittle(t *testing.T) {
	for name, keys := range map[string][]string{"bridged": {bridged, scene.Connected.Key}, "routed": {routed, scene.Datagram.Key}} {
		t.Run(name, func(t *testing.T) {
			left, right := scene.TwoNodes(t, scene.Partitions)
			a, b := scene.Pod(t, left, "a", red, keys...), scene.Pod(t, right, "b", red, keys...)
			local := startLoad(t, a, scene.Pod(t, left, "beside", red, keys...))
			scene.Pod(t, left, "elsewhere", blue)
			start := time.Now()
			checkCrash(t, left, startLoad(t, a, b), longestCrash)
			if _, lost := local.Since(t, start); lost > 0 {
				t.Errorf("%d pings between pods of the node were lost", lost)
			}

			scene.Must(t, left.Agent.Kill())
			scene.Must(t, left.Start())
			for _, partition := range scene.Report(t, left).Partitions {
				if partition.Instance == nil {
					t.Errorf("status succeeded while %s had no instance: %s", partition.PKey, partition.Problem)
				}
			}
			scene.Talk(t, scene.Pod(t, left, "new", red, keys...), b)
		})
	}
}

func TestCallsDoNotWaitForASilentSubnetManager(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	a, b := scene.Pod(t, left, "a", red), scene.Pod(t, right, "b", red)
	restartSM := func(args ...string) {
		_, err := lab.Output(left.Lab.Fabric.Command("restart-sm", args...))
		scene.Must(t, err)
	}
	within(t, 5*time.Second, func() time.Duration {
		doomed := scene.Pod(t, left, "doomed", red)
		scene.Must(t, left.Agent.Kill())
		restartSM("--away", "1h")
		defer restartSM()
		left.Agent = launch(t, left, 0)
		scene.Must(t, left.Agent.AwaitLog("Adopted"))
		start := time.Now()
		scene.Must(t, doomed.Delete())
		return time.Since(start)
	})
	scene.Talk(t, a, b)
}

// flood sends large datagrams to a port that nobody reads, until stopped. The pace
// fills any queue in a moment, and still leaves the processors free.
func flood(t *testing.T, from, to *lab.Pod) (stop func()) {
	t.Helper()
	deaf, err := to.ListenUDP(netip.AddrPortFrom(to.IPv4(), 0))
	scene.Must(t, err)
	conn, err := from.Dial(t.Context(), "udp", deaf.LocalAddr().String())
	scene.Must(t, err)
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		datagram := make([]byte, 60_000)
		for range time.Tick(time.Millisecond) {
			if _, err := conn.Write(datagram); errors.Is(err, net.ErrClosed) {
				return
			}
		}
	}()
	return func() { conn.Close(); <-stopped; deaf.Close() }
}

func TestOneThatStallsHoldsUpNobodyElse(t *testing.T) {
	const longestStall = 50 * time.Millisecond
	scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
		left, right := scene.TwoNodes(t, scene.Partitions)
		third := scene.Node(t, left.Lab, "third", lab.NodeConfig{})
		a, b := scene.Pod(t, left, "a", red, mode.Key), scene.Pod(t, right, "b", red, mode.Key)
		sender, c := scene.Pod(t, left, "sender", red, mode.Key), scene.Pod(t, third, "c", red, mode.Key)
		slow := scene.Pod(t, right, "slow", red, mode.Key)
		traffic := startLoad(t, a, b)
		beside := func(target *lab.Pod, fault func()) {
			t.Helper()
			within(t, longestStall, func() time.Duration {
				scene.AwaitReach(t, sender, red, target.IPv4(), mode.Reach)
				defer flood(t, sender, target)()
				start := time.Now()
				fault()
				pause, _ := traffic.Since(t, start)
				return pause
			})
		}
		const enough = 700 * time.Millisecond // to send more than all of a worker's buffers
		beside(slow, func() { time.Sleep(enough) })
		beside(c, func() {
			scene.Must(t, third.Agent.Signal(unix.SIGSTOP))
			time.Sleep(enough)
			scene.Must(t, third.Agent.Signal(unix.SIGCONT))
		})
		beside(c, func() {
			scene.Must(t, third.Agent.Kill())
			time.Sleep(enough)
			scene.Must(t, third.Start())
		})
		scene.Talk(t, sender, c)
	})
}
