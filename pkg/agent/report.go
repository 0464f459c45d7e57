package agent

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A Report is the agent's state at one moment.
type Report struct {
	Version string `json:"version"`
	// Ready says that the agent can serve ADD. If not, Problem says why.
	Ready      bool                   `json:"ready"`
	Problem    string                 `json:"problem,omitempty"`
	Ports      []partition.PortStatus `json:"ports"`
	Partitions []partition.Status     `json:"partitions"`
	Pods       []PodStatus            `json:"pods"`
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
	ports, problem := a.readiness()
	report := Report{
		Version: api.Release(), Ready: problem == nil, Problem: errorText(problem),
		Ports: append([]partition.PortStatus{}, ports...), Partitions: []partition.Status{}, Pods: []PodStatus{},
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
	response, err := api.Client{Socket: filepath.Join(runDir, api.SocketName)}.Call(api.Request{Verb: api.Report}, nil)
	if err != nil {
		return report, err
	}
	err = json.Unmarshal(response.Report, &report)
	return report, err
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
