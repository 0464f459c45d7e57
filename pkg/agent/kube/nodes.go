package kube

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	apitypes "k8s.io/apimachinery/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ipam"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A view is what the primary network needs of the Node objects.
type view struct {
	PodCIDRs []netip.Prefix `json:"podCIDRs"`
	Routes   []api.Route    `json:"routes"`
}

type nodes struct {
	name    string
	memo    memo[view]
	changed bell

	mu       sync.Mutex
	ownUID   apitypes.UID
	podCIDRs map[string][]netip.Prefix // by node
	synced   bool
}

func newNodes(config Config) *nodes {
	return &nodes{name: config.Node, memo: newMemo[view](config, "nodes.json"), changed: newBell(), podCIDRs: make(map[string][]netip.Prefix)}
}

func (c *Cluster) watchNodes(ctx context.Context) {
	n := c.nodes
	w := watcher{
		resource: schema.GroupVersionResource{Version: "v1", Resource: "nodes"},
		keep:     []string{"podCIDRs"},
		changed: func(node *unstructured.Unstructured, exists bool) {
			before := n.uid()
			if n.note(node, exists); n.uid() != before {
				c.holder.urgent.ring()
			}
		},
		synced: func() {
			n.mu.Lock()
			defer n.mu.Unlock()
			n.synced = true
			n.changed.ring()
		},
	}
	if c.config.Primary == nil {
		w.fields = fields.OneTermEqualSelector("metadata.name", n.name).String()
	}
	c.follow(ctx, w)
}

func (n *nodes) note(node *unstructured.Unstructured, exists bool) {
	var uid apitypes.UID
	var podCIDRs []netip.Prefix
	if exists {
		uid = node.GetUID()
		texts, _, _ := unstructured.NestedStringSlice(node.Object, "spec", "podCIDRs")
		for _, text := range texts {
			if prefix, err := netip.ParsePrefix(text); err == nil {
				podCIDRs = append(podCIDRs, prefix.Masked())
			}
		}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	name := node.GetName()
	if name == n.name {
		n.ownUID = uid
	}
	if slices.Equal(podCIDRs, n.podCIDRs[name]) {
		return
	}
	if n.podCIDRs[name] = podCIDRs; podCIDRs == nil {
		delete(n.podCIDRs, name)
	}
	n.changed.ring()
}

// uid is empty while the node is not known to be registered.
func (n *nodes) uid() apitypes.UID {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.ownUID
}

func (n *nodes) view() view {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.synced {
		return n.memo.read()
	}
	v := view{PodCIDRs: n.podCIDRs[n.name]}
	for _, name := range slices.Sorted(maps.Keys(n.podCIDRs)) {
		for _, podCIDR := range n.podCIDRs[name] {
			reachable := slices.ContainsFunc(v.PodCIDRs, func(own netip.Prefix) bool { return own.Addr().Is4() == podCIDR.Addr().Is4() })
			if reachable && name != n.name {
				v.Routes = append(v.Routes, api.Route{Dst: podCIDR, Gateway: ipam.Block{Range: podCIDR}.Gateway()})
			}
		}
	}
	return v
}

func (n *nodes) podRanges(network *api.Network) (ipam.Source, error) {
	podCIDRs := n.view().PodCIDRs
	if len(podCIDRs) == 0 {
		return nil, fmt.Errorf("%w: the node %s has no known pod CIDR: run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr (kubeadm: --pod-network-cidr)", partition.ErrTryLater, n.name)
	}
	return ipam.Fixed{Ranges: podCIDRs, Subnets: network.Subnets}, nil
}
