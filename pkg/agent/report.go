package agent

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A Report is the agent's state at one moment.
type Report struct {
	Version    string      `json:"version"`
	Time       time.Time   `json:"time"`
	Privileges Privileges  `json:"privileges"`
	Fabric     *SoftFabric `json:"softwareFabric,omitempty"`
	// Ready says that the agent can serve ADD. If not, Problem says why.
	Ready      bool                      `json:"ready"`
	Problem    string                    `json:"problem,omitempty"`
	Ports      []partition.PortStatus    `json:"ports"`
	Partitions []partition.Status        `json:"partitions"`
	Pods       []PodStatus               `json:"pods"`
	Gateways   []partition.GatewayStatus `json:"gateways,omitempty"` // those of EoIB that the agent plays
}

// A SoftFabric is what an agent uses in place of the machine's cards.
type SoftFabric struct {
	Dir   string    `json:"dir"`
	GUIDs []ib.GUID `json:"guids"`
}

// PodStatus describes one attachment.
type PodStatus struct {
	api.Pod
	api.Key
	Partition partition.Key  `json:"partition"`
	Attach    api.Attach     `json:"attach"`
	Link      string         `json:"link"`
	MAC       string         `json:"mac"`
	MTU       int            `json:"mtu"`
	Addresses []netip.Prefix `json:"addresses"`
	// Problem names the hosts that use the pod's addresses too.
	Problem string `json:"problem,omitempty"`
}

// Report describes the agent now.
func (a *Agent) Report() Report {
	ports, err := a.manager.PortsWithDrops()
	problem := readiness(ports, err)
	report := Report{
		Version: api.Release(), Time: time.Now(), Privileges: OwnPrivileges(), Fabric: a.softFabric(),
		Ready: problem == nil, Problem: errorText(problem),
		Ports: append([]partition.PortStatus{}, ports...), Partitions: []partition.Status{}, Pods: []PodStatus{},
		Gateways: a.gateways(),
	}
	for _, site := range a.allSites() {
		unlock := a.siteLocks.wait(site.key)
		if open, _ := a.site(site.key); open == site {
			report.Partitions = append(report.Partitions, site.plumbing.Status())
			report.Pods = append(report.Pods, a.podsOf(site)...)
		}
		unlock()
	}
	slices.SortFunc(report.Partitions, func(a, b partition.Status) int {
		return cmp.Or(cmp.Compare(a.GUID, b.GUID), cmp.Compare(a.PKey, b.PKey))
	})
	slices.SortFunc(report.Pods, func(a, b PodStatus) int {
		return cmp.Or(cmp.Compare(podName(a.Key, a.Pod), podName(b.Key, b.Pod)), cmp.Compare(a.IfName, b.IfName))
	})
	return report
}

// ReportWhileOpen is Report for a caller that may race with Close.
func (a *Agent) ReportWhileOpen() Report {
	made := make(chan Report, 1)
	a.background(func() { made <- a.Report() })
	select {
	case report := <-made:
		return report
	case <-a.ctx.Done():
		return Report{Version: api.Release(), Time: time.Now(), Problem: "the agent is stopping"}
	}
}

func (a *Agent) softFabric() *SoftFabric {
	model, isSoft := a.config.Provider.(interface{ Fabric() (string, []ib.GUID) })
	if !isSoft {
		return nil
	}
	dir, guids := model.Fabric()
	if absolute, err := filepath.Abs(dir); err == nil {
		dir = absolute
	}
	return &SoftFabric{dir, guids}
}

// PortName returns a port's name, or its GUID while its card is away.
func (r Report) PortName(guid ib.GUID) string {
	if i := slices.IndexFunc(r.Ports, func(port partition.PortStatus) bool { return port.GUID == guid }); i >= 0 {
		return r.Ports[i].Name
	}
	return guid.String()
}

// Name returns a partition's name for people, as mlx5_2:1/0x8010.
func (r Report) Name(key partition.Key) string { return r.PortName(key.GUID) + "/" + key.PKey.String() }

// Drops returns a partition's drops by reason, from the kernel and the instance.
func Drops(p partition.Status) map[string]uint64 {
	drops := make(map[string]uint64)
	maps.Copy(drops, p.Filtered)
	maps.Copy(drops, p.Dropped)
	if p.Instance != nil {
		maps.Copy(drops, p.Instance.Drops)
	}
	if p.EoIB != nil {
		maps.Copy(drops, p.EoIB.Drops)
	}
	return drops
}

// A Flow is the traffic of one transport in one direction.
type Flow struct {
	Transport ipoib.Reach
	Direction string
	ipoib.Count
}

// Flows lists a partition's traffic, always in the same order. It is empty while
// there is no instance.
func Flows(p partition.Status) []Flow {
	if e := p.EoIB; e != nil {
		return []Flow{{ipoib.ReachDatagram, "sent", e.Sent}, {ipoib.ReachDatagram, "received", e.Received}}
	}
	if p.Instance == nil {
		return nil
	}
	t := p.Instance.Traffic
	return []Flow{
		{ipoib.ReachDatagram, "sent", t.DatagramsSent}, {ipoib.ReachDatagram, "received", t.DatagramsReceived},
		{ipoib.ReachConnected, "sent", t.FramesSent}, {ipoib.ReachConnected, "received", t.FramesReceived},
	}
}

func (a *Agent) podsOf(s *site) (pods []PodStatus) {
	for _, at := range a.allAttachments() {
		if at.site != s {
			continue
		}
		var conflicts []error
		for _, address := range at.Link.Addresses {
			conflicts = append(conflicts, s.plumbing.Conflict(address.Addr()))
		}
		pods = append(pods, PodStatus{
			Pod: at.Pod, Key: at.Key, Partition: s.key, Attach: at.Network.Attach, Link: at.Link.Link, MAC: at.Link.MAC, MTU: at.Link.MTU,
			Addresses: prefixesOf(at.Addresses), Problem: errorText(errors.Join(conflicts...)),
		})
	}
	return pods
}

// FetchReport asks the agent of a run directory for its report.
func FetchReport(runDir string) (report Report, err error) {
	response, err := clientOf(runDir).Call(api.Request{Verb: api.Report}, nil)
	if err != nil {
		return report, err
	}
	err = json.Unmarshal(response.Report, &report)
	return report, err
}

func clientOf(runDir string) api.Client {
	return api.Client{Socket: filepath.Join(runDir, api.SocketName)}
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
