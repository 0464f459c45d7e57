//go:build verbs

package verbs

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const labVariable = "IB_CNI_VERBS_LAB"

var pkeys = map[scene.Mode]ib.PKey{scene.Connected: scene.Red, scene.Datagram: scene.Blue}

// enterLab reports whether this process is in the lab's namespaces. If not, it has
// run the test in one that is: the other tests need the cards' own namespace.
func enterLab(t *testing.T) bool {
	if os.Getenv(labVariable) != "" {
		lab.Isolate()
		return true
	}
	again := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$", fmt.Sprint("-test.v=", testing.Verbose()))
	again.Env = append(os.Environ(), labVariable+"=1")
	output, err := again.CombinedOutput()
	t.Logf("%s", output)
	check(t, err)
	return false
}

func TestPods(t *testing.T) {
	if !enterLab(t) {
		return
	}
	l := scene.Lab(t, lab.Config{NoFabric: true})
	cards := [2]string{"rxe0", "rxe1"}
	var nodes [2]*lab.Node
	for i, card := range cards {
		nodes[i] = scene.Node(t, l, card, lab.NodeConfig{HostNetwork: true})
	}
	add := func(node int, name string, pkey ib.PKey, mode scene.Mode) *lab.Pod {
		return scene.Pod(t, nodes[node], name, pkey, mode.Key, fmt.Sprintf(`"device": %q`, cards[node]))
	}
	pairs := make(map[scene.Mode][2]*lab.Pod)
	for mode, pkey := range pkeys {
		pairs[mode] = [2]*lab.Pod{add(0, "client", pkey, mode), add(1, "server", pkey, mode)}
	}

	scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
		client, server := pairs[mode][0], pairs[mode][1]
		scene.Talk(t, client, server)
		for i, addr := range scene.Addrs(server) {
			if mode == scene.Connected {
				scene.LargeFrames(t, client, server, pkeys[mode], addr, 16<<20)
			} else {
				scene.Bulk(t, client, server, pkeys[mode], addr, 8<<20, mode.Reach)
			}
			check(t, scene.Multicast(scene.Patient(t), client, server, scene.Groups[i], 1000))
		}
		for _, node := range nodes {
			drops := scene.Partition(t, node, pkeys[mode]).Instance.Drops
			for _, reason := range []string{"malformed_from_pod", "malformed_from_fabric", "receive_failed", "uplink_refused"} {
				if drops[reason] > 0 {
					t.Errorf("%s dropped %d packets as %s", node.Name, drops[reason], reason)
				}
			}
		}
	})
	t.Run("partitions", func(t *testing.T) {
		scene.Apart(t, pairs[scene.Connected], pairs[scene.Datagram], add(1, "stranger", scene.Blue, scene.Datagram))
	})
	t.Run("doctor", func(t *testing.T) {
		peer := pairs[scene.Datagram][1].IPv4().String()
		text, err := lab.Output(nodes[0].AgentCommand("doctor", "--network-dir", t.TempDir(), "--pkey", scene.Blue.String(), "--peer", peer))
		t.Log("\n" + text)
		check(t, err)
	})
	t.Run("upgrade", func(t *testing.T) { survive(t, pairs, func() { upgrade(t, nodes[0]) }) })
	t.Run("crash", func(t *testing.T) { survive(t, pairs, func() { crash(t, nodes[0]) }) })
	// The card refuses to free what is still in use.
	for _, node := range nodes {
		check(t, node.Agent.Stop())
	}
}
