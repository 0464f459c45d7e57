//go:build system

package soak

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const (
	metricsAddress = "127.0.0.1:9477" // in the node's own namespace
	rangeSize      = 16
)

// A node runs agents that were built with the race detector, by `make race`.
type node struct{ *lab.Node }

func addNode(t *testing.T, l *lab.Lab, name, workers string) *node {
	n := &node{scene.Node(t, l, name, lab.NodeConfig{NoAgent: true, Args: []string{"--workers", workers, "--metrics-address", metricsAddress}})}
	n.start(t)
	return n
}

func (n *node) start(t *testing.T) {
	t.Helper()
	cmd, usual := n.AgentCommand("run", n.Args...), n.Lab.Binary("ib-agent")
	cmd.Args[slices.Index(cmd.Args, usual)] = filepath.Join(usual, "../../.cache/race/ib-agent")
	var err error
	n.Agent, err = n.Lab.Start("ib-agent on "+n.Name, cmd)
	scene.Must(t, err)
	scene.Must(t, n.Agent.AwaitLog("msg=Serving "))
}

func (n *node) number() int { return int(n.GUID-lab.FirstGUID) + 1 }

// network has few addresses, so that they are used again and again.
func (n *node) network(pkey ib.PKey) string {
	addresses := fmt.Sprintf(`"subnets": ["10.60.0.0/16", "fd60::/64"], "ranges": ["10.60.%[1]d.0/28", "fd60::%[1]d:0/124"]`, n.number())
	return scene.Config("net-"+pkey.String(), pkey, addresses, modes[pkey].Key)
}
