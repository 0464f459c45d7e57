package lab

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// FirstGUID is the port GUID of a lab's first node; the others count up from it.
const FirstGUID ib.GUID = 0x100001

// NodeConfig describes a node. The zero value will do.
type NodeConfig struct {
	// GUID replaces the one that the node gets by its order.
	GUID ib.GUID
	// Args are added to `ib-agent run`.
	Args []string
	// NoAgent leaves the agent unstarted.
	NoAgent bool
	// HostNetwork puts the node in the namespace that the program was started in, where
	// the links of RoCE devices are. It is meant for guests.
	HostNetwork bool
}

// A Node is a host: a namespace, a run directory and an agent.
type Node struct {
	*Namespace
	GUID   ib.GUID
	RunDir string
	// Args are added to `ib-agent run` at the next Start.
	Args []string
	// Agent is the one started last, to stop, kill, signal or read the log of.
	Agent *Process

	Lab *Lab
}

// AddNode makes a node and waits until its agent can serve ADD.
func (l *Lab) AddNode(name string, config NodeConfig) (_ *Node, err error) {
	number := l.next(&l.nodes)
	n := &Node{
		Namespace: hostNetwork(name),
		GUID:      config.GUID,
		RunDir:    filepath.Join(l.Dir, fmt.Sprint("node", number)),
		Args:      config.Args,
		Lab:       l,
	}
	if n.GUID == 0 {
		n.GUID = FirstGUID + ib.GUID(number-1)
	}
	if !config.HostNetwork {
		if n.Namespace, err = l.NewNamespace(name); err != nil {
			return nil, err
		}
	}
	if config.NoAgent {
		return n, nil
	}
	return n, n.Start()
}

// Socket returns the path of the agent's socket.
func (n *Node) Socket() string { return filepath.Join(n.RunDir, "agent.sock") }

// AgentCommand prepares a subcommand of ib-agent for this node.
func (n *Node) AgentCommand(subcommand string, args ...string) *exec.Cmd {
	args = append([]string{subcommand, "--run-dir", n.RunDir}, args...)
	if subcommand == "run" && n.Lab.Fabric != nil {
		args = append(args, "--fabric", n.Lab.Fabric.Dir, "--guid", n.guidArg())
	}
	return n.Command(n.Lab.Binary("ib-agent"), args...)
}

// Start starts an agent and waits until it can serve ADD.
func (n *Node) Start() error {
	agent, err := n.Lab.Start("ib-agent on "+n.Name, n.AgentCommand("run", n.Args...))
	if err != nil {
		return err
	}
	n.Agent = agent
	return agent.Await(func() error {
		_, err := Output(n.AgentCommand("status"))
		return err
	})
}

// Restart stops the agent cleanly and starts another.
func (n *Node) Restart() error {
	if err := n.Agent.Stop(); err != nil {
		return err
	}
	return n.Start()
}

// Status decodes `ib-agent status --json` into status.
func (n *Node) Status(status any) error {
	text, err := Output(n.AgentCommand("status", "--json"))
	if err != nil {
		return err
	}
	return json.Unmarshal([]byte(text), status)
}

// SetLink plugs the node's cable into the software fabric or pulls it out.
func (n *Node) SetLink(up bool) error {
	state := "down"
	if up {
		state = "up"
	}
	_, err := Output(n.Lab.Fabric.Command("link", "--guid", n.guidArg(), state))
	return err
}

func (n *Node) guidArg() string { return fmt.Sprintf("%#x", uint64(n.GUID)) }
