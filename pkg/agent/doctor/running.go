package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

const startAgent = "start it with `systemctl start ib-agent` or `ib-agent run`, or check its pod on this node"

// checkAgent adds what only the agent knows.
func (e *examination) checkAgent(unreachable error) {
	if errors.Is(unreachable, api.ErrAgentDown) {
		if records, _ := os.ReadDir(api.RecordDir(e.RunDir)); len(records) > 0 {
			e.fault("agent", "none runs on "+e.RunDir+", so the pods there cannot reach the fabric", startAgent)
		} else {
			e.note(faultIf(e.Peer.IsValid()), "agent", "none runs on "+e.RunDir, startAgent)
		}
		return
	} else if unreachable != nil {
		e.fault("agent", unreachable.Error(), "restart it: pods keep their links and addresses")
		return
	}
	e.ok("agent", "version %s; pod interfaces: %d", e.report.Version, len(e.report.Pods))
	if !e.report.Ready && e.findings.Faults() == 0 {
		e.fault("agent", e.report.Problem, "see that it has the cards that doctor has, and read its log")
	}
	for _, g := range e.report.Gateways {
		if g.Problem != "" {
			e.fault("agent", agent.GatewayName(g)+" does not serve: "+g.Problem, "it starts by itself once that is mended")
		}
	}
	for _, p := range e.report.Partitions {
		if !e.isExplained(p.Key) {
			e.checkInstance(e.report.Name(p.Key), p)
		}
	}
}

func (e *examination) checkInstance(name string, p partition.Status) {
	if p.Problem == "" && p.EoIB != nil {
		e.ok("agent", "%s is logged in to an EoIB gateway", name)
		return
	}
	if p.Problem != "" || p.Instance == nil {
		e.explained[p.Key] = true
		e.fault("agent", name+" is cut off: "+p.Problem, "if this lasts, read the agent's log")
		return
	}
	for _, conflict := range p.Instance.Conflicts {
		e.fault("addresses", fmt.Sprintf("%s on %s is also used by %s", conflict.Addr, name, conflict.Holder),
			`give each node "ranges" of its own, put other hosts' addresses in "exclude", and recreate the pod`)
	}
	if len(p.Instance.Conflicts) == 0 {
		e.ok("addresses", "no conflict on %s", name)
	}
	failed := slices.DeleteFunc(slices.Clone(p.Instance.Groups), func(g ipoib.GroupStatus) bool { return g.Error == "" })
	if len(failed) > 0 {
		e.note(Warning, "multicast", fmt.Sprintf("%s cannot receive %d groups, such as %s: %s", name, len(failed), failed[0].MGID, failed[0].Error),
			"`ib-agent status` lists them all")
	}
}

// checkPeer goes through the agent, since a probe of doctor's own would have to join
// the broadcast group.
func (e *examination) checkPeer() {
	if e.report == nil {
		return
	}
	if slices.ContainsFunc(e.report.Pods, func(pod agent.PodStatus) bool {
		return slices.ContainsFunc(pod.Addresses, func(own netip.Prefix) bool { return own.Addr() == e.Peer })
	}) {
		e.fault("peer", fmt.Sprintf("%s is a pod of this node, so a probe would not cross the fabric", e.Peer), "name an address on another node")
		return
	}
	partitions := e.towardsPeer()
	if len(partitions) == 0 {
		e.fault("peer", fmt.Sprintf("no partition with pods on this node is known to lead to %s", e.Peer), "attach a pod to it, and name it with --pkey")
	}
	for _, p := range partitions {
		if e.isExplained(p.Key) {
			continue
		}
		name := e.report.Name(p.Key)
		switch holder, err := agent.ProbePeer(e.RunDir, p.Key, e.Peer); {
		case err == nil:
			e.ok("peer", "%s (%s) answers %d bytes on %s", e.Peer, holder, p.Instance.MTU, name)
		case p.Isolated:
			e.fault("partition", fmt.Sprintf("%s is a limited member, and does not reach %s unless that is a full one", name, e.Peer), admit(p.GUID, p.PKey))
		default:
			e.fault("peer", err.Error(), "if that does not help, run doctor on the peer's node")
		}
	}
}

// towardsPeer returns the partitions named by P_Key, or else the only one, or else
// those with the peer's subnet.
func (e *examination) towardsPeer() []partition.Status {
	return slices.DeleteFunc(slices.Clone(e.report.Partitions), func(p partition.Status) bool {
		if len(e.PKeys) > 0 {
			return !slices.ContainsFunc(e.PKeys, func(pkey ib.PKey) bool { return pkey.SamePartition(p.PKey) })
		}
		return len(e.report.Partitions) > 1 && !slices.ContainsFunc(e.report.Pods, func(pod agent.PodStatus) bool {
			return pod.Partition == p.Key && slices.ContainsFunc(pod.Addresses, func(subnet netip.Prefix) bool { return subnet.Contains(e.Peer) })
		})
	})
}
