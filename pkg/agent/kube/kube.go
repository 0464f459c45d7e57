// Package kube makes an agent part of a Kubernetes cluster: it claims address
// blocks, follows the nodes, enforces who may use which partition and reports faults.
//
// The agent asks a [Cluster] only for what is in memory. All talk with the API
// server happens in [Cluster.Run], and what it learns is kept under the run
// directory, for an agent that starts while the server is away.
package kube

import (
	"context"
	"fmt"
	"reflect"
	"sync"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	"github.com/sirupsen/logrus"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/agent/install"
	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipam"
)

// The most that one node asks of the API server, watches aside.
const (
	RequestsPerSecond = 5
	RequestBurst      = 10

	requestTimeout = 10 * time.Second
)

// Config describes a node's part in a cluster.
type Config struct {
	API    *rest.Config
	Node   string
	RunDir string
	Dirs   install.Dirs
	// Primary is nil if ib-cni gives second networks only.
	Primary *Primary
	Policy  Policy
	// BlockIdle is how long a block stays empty before it is given back.
	BlockIdle time.Duration
	Log       logrus.FieldLogger
}

// An Agent is what a Cluster needs of [agent.Agent].
type Agent interface {
	Done() <-chan struct{}
	Usage() map[ib.PKey]agent.Usage
	Report() agent.Report
	Anchor(context.Context, *api.Network) error
	Unanchor() error
}

// A Cluster implements [agent.Cluster].
type Cluster struct {
	config  Config
	client  dynamic.Interface
	events  *events
	nodes   *nodes
	holder  *holder
	removal *removal
}

// New makes no request yet.
func New(config Config) (*Cluster, error) {
	limited := rest.CopyConfig(config.API)
	limited.QPS, limited.Burst, limited.UserAgent = RequestsPerSecond, RequestBurst, "ib-agent/"+api.Release()
	client, err := dynamic.NewForConfig(limited)
	if err != nil {
		return nil, fmt.Errorf("set up the Kubernetes client: %w", err)
	}
	c := &Cluster{config: config, client: client, events: newEvents(config), nodes: newNodes(config), removal: newRemoval()}
	c.holder = newHolder(config, apiStore{client.Resource(BlockResource), config.Node, c.nodes.uid}, c.events)
	return c, nil
}

// Run serves the agent until it stops or ctx ends.
func (c *Cluster) Run(ctx context.Context, running Agent) {
	// Left alone, client-go writes to standard error in a format of its own.
	ctx = logr.NewContext(ctx, funcr.New(func(_, line string) { c.config.Log.Debug(line) }, funcr.Options{}))
	ctx, cancel := context.WithCancel(ctx)
	var tasks sync.WaitGroup
	tasks.Go(func() { c.watchNodes(ctx) })
	tasks.Go(func() { c.watchBlocks(ctx) })
	tasks.Go(func() { c.watchDefinition(ctx) })
	tasks.Go(func() { c.holder.run(ctx, running.Usage) })
	tasks.Go(func() { c.keepPrimary(ctx, running) })
	tasks.Go(func() { c.reportFaults(ctx, running) })
	tasks.Go(func() { c.events.send(ctx, c.client) })
	select {
	case <-running.Done():
	case <-ctx.Done():
	}
	cancel()
	tasks.Wait()
}

// Blocks implements [agent.Cluster].
func (c *Cluster) Blocks(ctx context.Context, pkey ib.PKey, network *api.Network) (ipam.Source, error) {
	if network.Attach == api.Bridged {
		return c.holder.source(ctx, pkey, network)
	}
	if !c.isPrimary(network) {
		return nil, api.Errorf(types.ErrInvalidNetworkConfig,
			`the routed network %q has no "ranges", and the node's pod CIDRs are for the primary network that ib-agent installs: give "ranges", or attach it bridged`, network.Name)
	}
	return c.nodes.podRanges(network)
}

// Routes implements [agent.Cluster].
func (c *Cluster) Routes() []api.Route { return c.nodes.view().Routes }

// Permit implements [agent.Cluster]. Every pod may use the primary network.
func (c *Cluster) Permit(pkey ib.PKey, request *api.Request) error {
	if c.isPrimary(request.Network) {
		return nil
	}
	return c.config.Policy.permit(pkey, request.Pod.Namespace)
}

func (c *Cluster) isPrimary(network *api.Network) bool {
	return c.config.Primary != nil && reflect.DeepEqual(network, c.config.Primary.network)
}

// A bell wakes one loop, however often it is rung meanwhile.
type bell chan struct{}

func newBell() bell { return make(bell, 1) }

func (b bell) ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

// wait reports whether ctx is still alive after a ring or the timeout.
func (b bell) wait(ctx context.Context, timeout time.Duration) bool {
	select {
	case <-b:
	case <-time.After(timeout):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
