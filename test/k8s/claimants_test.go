//go:build k8s

package k8s

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/agent/install"
	"github.com/ib-cni/ib-cni/pkg/agent/kube"
	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipam"
	"github.com/ib-cni/ib-cni/pkg/partition"
	"github.com/ib-cni/ib-cni/test/cluster"
)

// A claimant is the agent's own Kubernetes client on a node that does not exist.
type claimant struct {
	*kube.Cluster
	name     string
	requests atomic.Int64
	watches  atomic.Int64 // which are not among the requests
	next     http.RoundTripper
}

func (c *claimant) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.URL.Query().Has("watch") {
		c.watches.Add(1)
	} else {
		c.requests.Add(1)
	}
	return c.next.RoundTrip(request)
}

// podless is a healthy agent without pods.
type podless struct{ kube.Agent }

func (podless) Done() <-chan struct{}          { return nil }
func (podless) Usage() map[ib.PKey]agent.Usage { return nil }
func (podless) Unanchor() error                { return nil }
func (podless) Report() agent.Report {
	return agent.Report{Ready: true, Ports: make([]partition.PortStatus, 1)}
}

// testClaimants has 500 nodes ask at once for a subnet that has just 512 blocks.
func testClaimants(s suite) {
	const count = 500
	network := &api.Network{Attach: api.Bridged, Addressing: api.BuiltIn, Subnets: []netip.Prefix{netip.MustParsePrefix("10.64.0.0/18")}}
	// Controllers would try to give every one of these nodes a pod CIDR and pods.
	for _, controller := range s.cluster.Controllers {
		s.must(controller.Kill())
	}
	s.kubectl("apply --kustomize=" + checkout + "/deploy/k8s")
	s.kubectl("wait --for=condition=Established crd/%s", kube.BlockResource.GroupResource())
	config := s.cluster.API()
	config.QPS = -1
	admin, err := dynamic.NewForConfig(config)
	s.must(err)

	ctx, cancel := context.WithTimeout(s.Context(), cluster.Patience)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	start := time.Now()
	claimants := make([]*claimant, count)
	for i := range claimants {
		claimants[i] = s.newClaimant(admin, fmt.Sprint("simulated", i))
		running.Go(func() { claimants[i].Run(ctx, podless{}) })
	}
	held := make([][]ipam.Block, count)
	var claiming errgroup.Group
	for i, c := range claimants {
		claiming.Go(func() error {
			for ctx.Err() == nil {
				if source, err := c.Blocks(ctx, 0x8040, network); err == nil {
					held[i] = source.Held()
					return nil
				} else if !errors.Is(err, partition.ErrTryLater) {
					return fmt.Errorf("%s: %w", c.name, err)
				}
				time.Sleep(time.Second) // as a kubelet would
			}
			return ctx.Err()
		})
	}
	s.must(claiming.Wait())
	elapsed := time.Since(start)

	stored, err := admin.Resource(kube.BlockResource).List(ctx, metav1.ListOptions{LabelSelector: "ib-cni.github.io/pkey=0x8040"})
	s.must(err)
	owners := make(map[string]string)
	for _, object := range stored.Items {
		spec, _, _ := unstructured.NestedStringMap(object.Object, "spec")
		if owners[spec["cidr"]] != "" {
			s.Errorf("%s is stored twice", spec["cidr"])
		}
		owners[spec["cidr"]] = spec["node"]
	}
	var total, most, watches int64
	for i, c := range claimants {
		if len(held[i]) == 0 {
			s.Errorf("%s holds nothing", c.name)
		}
		for _, block := range held[i] {
			if owner := owners[block.Range.String()]; owner != c.name {
				s.Errorf("%s uses %v, which is %q's", c.name, block.Range, owner)
			}
		}
		total, most, watches = total+c.requests.Load(), max(most, c.requests.Load()), watches+c.watches.Load()
	}
	s.Logf("%d claimants got %d blocks in %v, with %d requests, at most %d from one, and %d watches", count, len(owners), elapsed.Round(time.Second), total, most, watches)
	if limit := kube.RequestBurst + int64(kube.RequestsPerSecond*time.Since(start).Seconds()); most > limit {
		s.Errorf("a node made %d requests, and its rate allows %d", most, limit)
	}
	const perClaim = 40
	if total+watches > perClaim*count {
		s.Errorf("claims took over %d requests each", perClaim)
	}
}

func (s suite) newClaimant(admin dynamic.Interface, name string) *claimant {
	node := &unstructured.Unstructured{Object: map[string]any{"apiVersion": "v1", "kind": "Node", "metadata": map[string]any{"name": name}}}
	_, err := admin.Resource(schema.GroupVersionResource{Version: "v1", Resource: "nodes"}).Create(s.Context(), node, metav1.CreateOptions{})
	s.must(err)
	c := &claimant{name: name}
	config := s.cluster.API()
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { c.next = next; return c })
	log := logrus.New()
	log.SetOutput(io.Discard)
	dir := s.cluster.Dir + "/" + name
	s.must(os.Mkdir(dir, 0o700))
	c.Cluster, err = kube.New(kube.Config{API: config, Node: name, RunDir: dir, Dirs: install.Dirs{Conf: dir}, BlockIdle: time.Hour, Log: log})
	s.must(err)
	return c
}
