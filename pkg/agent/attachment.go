package agent

import (
	"maps"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/api"
)

// An attachment is one interface of one pod. It does not change once registered.
type attachment struct {
	record
	site *site
}

func (a *Agent) register(at *attachment) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.attachments[at.Key.ID()] = at
}

func (a *Agent) unregister(at *attachment) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.attachments, at.Key.ID())
}

func (a *Agent) attachment(id api.ID) *attachment {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.attachments[id]
}

func (a *Agent) allAttachments() []*attachment {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.attachments))
}

func (a *Agent) logFor(key api.Key, pod api.Pod) logrus.FieldLogger {
	return a.config.Log.WithFields(logrus.Fields{"network": key.Network, "pod": podName(key, pod), "ifname": key.IfName})
}

// podName returns the Kubernetes name, or else the container's ID.
func podName(key api.Key, pod api.Pod) string {
	if pod.Name == "" {
		return key.ContainerID
	}
	return pod.Namespace + "/" + pod.Name
}
