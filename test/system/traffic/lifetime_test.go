//go:build system

package traffic

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// holdings is what pods cost a node.
type holdings struct {
	partitions, pods, namespaces, records, memberships, descriptors int
	// pinnedMiB is the shared memory in use, where the model keeps what a card pins.
	pinnedMiB int
}

func holdingsOf(t *testing.T, node *lab.Node) (h holdings) {
	process := fmt.Sprint("/proc/", node.Agent.PID())
	count := func(pattern ...string) int {
		paths, err := filepath.Glob(filepath.Join(pattern...))
		must(t, err)
		return len(paths)
	}
	h.descriptors = count(process, "fd", "*")
	h.namespaces, h.records = count(node.RunDir, "netns", "*"), count(node.RunDir, "attachments", "*")
	text, err := os.ReadFile(process + "/status")
	must(t, err)
	_, rest, _ := strings.Cut(string(text), "RssShmem:")
	_, err = fmt.Sscan(rest, &h.pinnedMiB)
	must(t, err)
	h.pinnedMiB >>= 10
	report := scene.Report(t, node)
	h.partitions, h.pods = len(report.Partitions), len(report.Pods)
	for _, group := range scene.Fabric(t, node.Lab).Groups {
		if group.Members[node.GUID] != 0 {
			h.memberships++
		}
	}
	return h
}

// idleHoldings returns what a node holds before its first pod.
func idleHoldings(t *testing.T, node *lab.Node) holdings {
	// The agent may not yet have closed the connection of the last status.
	idle := holdingsOf(t, node)
	idle.descriptors = max(idle.descriptors, holdingsOf(t, node).descriptors)
	if idle != (holdings{descriptors: idle.descriptors, pinnedMiB: idle.pinnedMiB}) {
		t.Fatalf("with no pod, the node holds %+v", idle)
	}
	return idle
}

func awaitIdle(t *testing.T, node *lab.Node, idle holdings) {
	t.Helper()
	must(t, lab.Eventually(func() error {
		now := holdingsOf(t, node)
		now.descriptors = max(now.descriptors, idle.descriptors)
		if now != idle {
			open, _ := lab.Output(exec.Command("ls", "-l", fmt.Sprintf("/proc/%d/fd", node.Agent.PID())))
			return fmt.Errorf("%s holds %+v, and held %+v when idle; descriptors:\n%s", node.Name, now, idle, open)
		}
		return nil
	}))
}

func TestFirstPodStartsAndLastPodFrees(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	idle := idleHoldings(t, left)
	idle.descriptors += 2 // the model's link to its own port, by which a card hears its multicast
	for range 2 {
		first, last := scene.Pod(t, left, "first", red), scene.Pod(t, left, "last", red)
		server := scene.Pod(t, right, "server", red)
		instance := scene.Partition(t, left, red).Instance.Address
		must(t, first.Delete())
		scene.Bulk(t, last, server, red, server.IPv6(), bulk, scene.Connected.Reach)
		must(t, scene.Multicast(scene.Patient(t), server, last, scene.Groups[0], 100))
		if now := scene.Partition(t, left, red).Instance.Address; now != instance {
			t.Errorf("the instance changed from %s to %s", instance, now)
		}
		busy := holdingsOf(t, left)
		if busy.namespaces != 1 || busy.records != 1 || busy.memberships == 0 || busy.descriptors <= idle.descriptors || busy.pinnedMiB <= idle.pinnedMiB {
			t.Errorf("the node holds %+v with a pod, and %+v without", busy, idle)
		}
		must(t, last.Delete())
		// The model keeps a link to each station that it has spoken to, until that ends.
		must(t, server.Delete())
		must(t, right.Restart())
		awaitIdle(t, left, idle)
	}
}
