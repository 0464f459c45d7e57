//go:build k8s

package k8s

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/cluster"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func testSecond(s suite) {
	one, two := s.cluster.Nodes[0], s.cluster.Nodes[1]
	storage := exampleConfigs(s.T, "partition.yaml")[0]
	// The same subnets, in another partition.
	tenant := strings.NewReplacer("storage", "tenant", "0x8010", "0x8030").Replace(storage)
	for i, node := range s.cluster.Nodes {
		s.installBridge(node, s.cluster.Nodes[1-i], map[string]string{"storage": storage, "tenant": tenant})
	}
	s.must(s.cluster.Apply(`---
{apiVersion: v1, kind: Namespace, metadata: {name: tenant}}
---
{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: storage}, handler: storage}
---
{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: tenant}, handler: tenant}`))
	dir := overlay(s.T, "software-fabric", nil, []string{"--allow=0x8010=default", "--allow=0x8030=tenant", "--block-idle=2s"})
	s.kubectl("apply --kustomize=%s", dir)
	s.awaitRollout()
	s.kubectl("rollout status deployment/ib-fabric --namespace=kube-system " + timeout)

	pods := s.start(
		pod{name: "storage1", node: one, handler: "storage"}, pod{name: "storage2", node: two, handler: "storage"},
		pod{name: "tenant1", node: one, handler: "tenant", namespace: "tenant"}, pod{name: "tenant2", node: two, handler: "tenant", namespace: "tenant"})
	s.step("both networks work", func(s suite) {
		if configs := s.list(one, "/etc/cni/net.d"); !slices.Equal(configs, []string{"10-bridge.conf"}) {
			s.Errorf("the cluster's own configs are now %v", configs)
		}
		s.fetch(pods[0], s.addresses(pods[1], "eth0")[0], 80, "storage2")
		for pair := range slices.Chunk(pods, 2) {
			for _, addr := range s.addresses(pair[1], "eth1") {
				s.transferOverFabric(pair[0], pair[1], addr)
			}
		}
	})
	s.step("partitions are isolated", func(s suite) {
		for _, stranger := range pods[2:] {
			for _, addr := range s.addresses(stranger, "eth1") {
				if pods[0].EchoUDP(scene.Brief(s), stranger, addr, 100) == nil {
					s.Errorf("%s reaches %s at %v", pods[0].Name, stranger.Name, addr)
				}
			}
		}
	})
	s.step("a namespace keeps to its partitions", func(s suite) {
		s.must(s.cluster.Apply(pod{name: "trespasser", node: one, handler: "tenant"}.manifest()))
		s.awaitEvent("pod trespasser", "PartitionForbidden")
		if phase := s.kubectl("get pod/trespasser --output=jsonpath={.status.phase}"); phase != "Pending" {
			s.Errorf("the pod is %s", phase)
		}
		s.kubectl("delete pod/trespasser")
	})
	s.step("ADD while the API server is away", func(s suite) { testOutage(s, one, storage, pods[1]) })
	s.step("a block that is deleted under pods is claimed again", func(s suite) {
		blocks := s.kubectl("get %s,ib-cni.github.io/pkey=0x8030", blocksOf(two))
		s.kubectl("delete --wait=false %s", blocks)
		s.awaitOutput("get "+blocksOf(two)+",ib-cni.github.io/pkey=0x8030", func(text string) bool { return strings.TrimSpace(text) == blocks })
	})
	s.step("100 pods", testHundredPods)
	s.step("a deleted node's blocks return", func(s suite) {
		s.start(pod{name: "survivor", node: one, handler: "storage"}, pod{name: "victim", node: two, handler: "storage"})
		if table := s.kubectl("get addressblocks"); !strings.Contains(table, two.Name) || !strings.Contains(table, "0x8010") || !strings.Contains(table, "/27") {
			s.Errorf("kubectl does not show who holds what:\n%s", table)
		}
		kept := s.kubectl("get %s", blocksOf(one))
		s.must(two.PowerOff())
		s.cluster.Nodes = s.cluster.Nodes[:1]
		s.kubectl("delete node %s", two.Name)
		s.awaitOutput("get "+blocksOf(two), isEmpty)
		if now := s.kubectl("get %s", blocksOf(one)); now != kept || kept == "" {
			s.Errorf("the other node had %q and has %q", kept, now)
		}
	})
	s.step("uninstall under a running pod", func(s suite) {
		s.kubectl("delete --kustomize=%s", dir)
		s.awaitOutput("get "+ourPods+" --field-selector=spec.nodeName="+one.Name, isEmpty)
		if left := s.list(one, api.DefaultRunDir); len(left) > 0 {
			s.Errorf("the run directory keeps %v", left)
		}
		// The runtime ends a pod only once DEL has succeeded for each of its networks.
		s.kubectl("delete pod/survivor --grace-period=1 " + timeout)
	})
}

func blocksOf(node *cluster.Node) string {
	return "addressblocks --output=name --selector=ib-cni.github.io/node=" + node.Name
}

// installBridge makes the reference bridge plugin the node's primary network, and gives
// each handler's pods a second.
func (s suite) installBridge(node, other *cluster.Node, second map[string]string) {
	s.must(node.InstallPlugins("bridge", "host-local"))
	bridge := fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": "own", "type": "bridge", "isDefaultGateway": true,
		"ipam": {"type": "host-local", "ranges": [[{"subnet": %q}], [{"subnet": %q}]]}}`, node.PodCIDRs[0], node.PodCIDRs[1])
	s.must(os.WriteFile(node.File("/etc/cni/net.d/10-bridge.conf"), bridge, 0o600))
	for handler, config := range second {
		s.must(os.WriteFile(filepath.Join(node.NetworksOf(handler), "10-bridge.conf"), bridge, 0o600))
		s.must(os.WriteFile(filepath.Join(node.NetworksOf(handler), "20-second.conf"), []byte(config), 0o600))
	}
	_, err := lab.Output(node.Enter("ip", "route", "add", other.PodCIDRs[0].String(), "via", other.IPv4.String()))
	s.must(err)
}
