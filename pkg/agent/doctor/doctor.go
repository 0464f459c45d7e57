// Package doctor finds out why pods cannot use the fabric, with or without a running
// agent. It only asks questions, and changes no membership of a port.
//
// The checks run from the bottom up: rights, kernel, cards, ports, subnet manager,
// partitions, agent, peer. Each leaves out what a fault below it explains, so the
// first fault is a cause and not a consequence.
package doctor

import (
	"context"
	"net/netip"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// Config says what to examine.
type Config struct {
	RunDir string
	// Cards is the provider of the machine's cards.
	Cards hermon.Provider
	// Fabric replaces the cards. If it is nil and the agent uses one, that does.
	Fabric *agent.SoftFabric
	// PKeys must work, as must the networks in NetworkDir and the agent's partitions.
	PKeys      []ib.PKey
	NetworkDir string
	// Peer, if valid, must answer a datagram of the full MTU.
	Peer netip.Addr
}

// An examination is one run of the checks.
type examination struct {
	Config
	findings Findings
	report   *agent.Report // nil without an agent
	ports    []*hermon.Port
	wanted   map[partition.Key]bool
	// explained holds the ports (with no P_Key) and partitions whose fault is known.
	explained map[partition.Key]bool
}

// Examine runs every check.
func Examine(ctx context.Context, config Config) Findings {
	e := &examination{Config: config, wanted: make(map[partition.Key]bool), explained: make(map[partition.Key]bool)}
	report, unreachable := agent.FetchReport(e.RunDir)
	if unreachable == nil {
		e.report = &report
		if e.Fabric == nil {
			e.Fabric = report.Fabric
		}
		for _, p := range report.Partitions {
			e.wanted[p.Key] = true
		}
	} else if api.Typed(unreachable, 0).Code == api.CodeDenied {
		e.fault("rights", "only root may ask the agent and try the kernel", "run `sudo ib-agent doctor`")
		return e.findings
	}
	e.checkHost()

	provider := e.Cards
	if e.Fabric != nil {
		provider = soft.New(e.Fabric.Dir, e.Fabric.GUIDs...)
	}
	registry := hermon.NewRegistry(provider)
	defer registry.Close()
	devices := e.checkCards(provider, registry)
	defer func() { _ = registry.Release(devices...) }() // the findings stand however a card closes
	if len(e.ports) > 0 {
		e.checkFabric(ctx)
	}
	e.checkAgent(unreachable)
	if e.Peer.IsValid() {
		e.checkPeer()
	}
	return e.findings.sorted()
}

func (e *examination) isExplained(key partition.Key) bool {
	return len(e.ports) == 0 || e.explained[key] || e.explained[partition.Key{GUID: key.GUID}]
}

func guidOf(port *hermon.Port) ib.GUID { return port.Info().GID.GUID() }
