//go:build system

package traffic

import (
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func checkMessage(t *testing.T, message string, wanted ...string) {
	t.Helper()
	t.Log(message)
	if strings.Contains(strings.TrimSpace(message), "\n") {
		t.Error("the message has several lines")
	}
	for _, text := range wanted {
		if strings.Count(message, text) != 1 {
			t.Errorf("the message should say %q once", text)
		}
	}
}

// checkRefusal checks that ADD fails with that code and message, and leaves the pod bare.
func checkRefusal(t *testing.T, node *lab.Node, config string, code uint, wanted ...string) {
	t.Helper()
	pod, err := node.AddPod("refused", config)
	refusal, isTyped := errors.AsType[*types.Error](err)
	if !isTyped || refusal.Code != code {
		t.Fatalf("got %#v (%v), want code %d", refusal, err, code)
	}
	checkMessage(t, refusal.Error(), wanted...)
	for _, in := range []*lab.Namespace{pod.Namespace, node.Namespace} {
		if links := scene.IP(t, in, "-brief link"); strings.Count(links, "\n") != 1 {
			t.Errorf("%s is left with links:\n%s", in.Name, links)
		}
	}
}

// startUnder starts a node's agent by way of a program that changes its surroundings.
func startUnder(t *testing.T, node *lab.Node, wrapper []string, args ...string) {
	var err error
	words := slices.Concat(wrapper, node.AgentCommand("run", args...).Args)
	node.Agent, err = node.Lab.Start("ib-agent", exec.Command(words[0], words[1:]...))
	must(t, err)
}

func TestNoCard(t *testing.T) {
	t.Parallel()
	node := scene.Node(t, scene.Lab(t, lab.Config{NoFabric: true}), "node", lab.NodeConfig{NoAgent: true})
	// An empty /dev hides any card that the machine has.
	hidden := []string{"unshare", "--mount", "sh", "-ec", `mount -t tmpfs none /dev; exec "$@"`, "sh"}
	startUnder(t, node, hidden)
	if node.Agent.Wait() == nil {
		t.Error("the agent exited with status 0")
	}
	checkMessage(t, node.Agent.Log(), "no RDMA card", "ibv_devices", "--fabric")
	if left, _ := os.ReadDir(node.RunDir); len(left) > 0 {
		t.Errorf("the run directory holds %v", left)
	}

	startUnder(t, node, hidden, "--wait-for-card")
	must(t, node.Agent.Await(func() error { _, err := os.Stat(node.Socket()); return err }))
	checkRefusal(t, node, scene.Network(node, red), api.CodeNoPort, "no RDMA card", "ibv_devices")
}

func TestMissingPKey(t *testing.T) {
	t.Parallel()
	node, _ := scene.TwoNodes(t, scene.Partitions)
	idle := idleHoldings(t, node)
	checkRefusal(t, node, scene.Network(node, 0x8030), api.CodeNoPort, "0x8030", "0x8010", "0x8020", "partitions.conf")
	awaitIdle(t, node, idle)
}

func TestDeadAgent(t *testing.T) {
	t.Parallel()
	node, _ := scene.TwoNodes(t, scene.Partitions)
	idle := idleHoldings(t, node)
	must(t, node.Agent.Kill())
	checkRefusal(t, node, scene.Network(node, red), types.ErrTryAgainLater, node.Socket(), "ib-agent run")
	must(t, node.Start())
	awaitIdle(t, node, idle)
}

func TestLowMemlockLimit(t *testing.T) {
	t.Parallel()
	// Each limit stops the set-up at another step.
	for _, limit := range []string{"0", "65536", "1048576"} {
		t.Run(limit, func(t *testing.T) {
			node := scene.Node(t, scene.Lab(t, lab.Config{Partitions: scene.Partitions}), "node", lab.NodeConfig{NoAgent: true})
			startUnder(t, node, []string{"prlimit", "--memlock=" + limit, "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"})
			must(t, node.Agent.Await(func() error { return node.Status(new(struct{})) }))
			idle := idleHoldings(t, node)
			checkRefusal(t, node, scene.Network(node, red), api.CodeResources, "locked-memory limit", "CAP_IPC_LOCK", "LimitMEMLOCK")
			awaitIdle(t, node, idle)
		})
	}
}
