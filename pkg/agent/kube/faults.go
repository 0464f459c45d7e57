package kube

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/api"
)

// A fault is reported when two looks in a row find it, which spares operators those
// that heal by themselves.
const lookEvery = 3 * time.Second

var reasonByCode = map[uint]string{
	types.ErrInvalidNetworkConfig: "InvalidNetworkConfig",
	types.ErrTryAgainLater:        "NetworkNotReady",
	api.CodeNoPort:                "PartitionMissing",
	api.CodeExhausted:             "AddressesExhausted",
	api.CodeAddressInUse:          "AddressConflict",
	api.CodeResources:             "ResourcesExhausted",
	api.CodeForbidden:             "PartitionForbidden",
}

// Refused implements [agent.Cluster].
func (c *Cluster) Refused(request *api.Request, err *types.Error) {
	c.events.post(event{
		pod: request.Pod, reason: cmp.Or(reasonByCode[err.Code], "AttachFailed"),
		message: fmt.Sprintf("network %q: %s", request.Key.Network, err.Msg),
	})
}

func (c *Cluster) reportFaults(ctx context.Context, running Agent) {
	var before []event
	for newBell().wait(ctx, lookEvery) {
		now := faultsIn(running.Report())
		for _, fault := range before {
			if slices.Contains(now, fault) {
				c.events.post(fault)
			} else {
				c.events.forget(fault.topic())
			}
		}
		before = now
	}
}

func faultsIn(report agent.Report) (faults []event) {
	switch {
	case len(report.Ports) == 0:
		return []event{{normal: len(report.Pods) == 0, reason: "NoCard", message: "ib-agent is idle: " + report.Problem}}
	case !report.Ready:
		return []event{{reason: "PortDown", message: report.Problem}}
	}
	for _, status := range report.Partitions {
		if status.Problem != "" {
			faults = append(faults, event{reason: "PartitionDown", message: fmt.Sprintf("partition %v on port %v: %s", status.PKey, status.GUID, status.Problem)})
		}
	}
	for _, pod := range report.Pods {
		if pod.Problem != "" {
			faults = append(faults, event{pod: pod.Pod, reason: reasonByCode[api.CodeAddressInUse], message: pod.Problem})
		}
	}
	return faults
}
