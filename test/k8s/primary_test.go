//go:build k8s

package k8s

import (
	"fmt"
	"net/netip"
	"os"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/test/cluster"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const (
	nodePort = 30080
	hostPort = 8080
)

func testPrimary(s suite) {
	one, two := s.cluster.Nodes[0], s.cluster.Nodes[1]
	dir := overlay(s.T, "primary", []string{"software-fabric"}, nil)
	s.step("nodes turn Ready only once they can serve", func(s suite) {
		// At first the switch is held back, so the ports stay down.
		s.must(s.cluster.Apply(strings.Replace(s.kubectl("kustomize %s", dir), "replicas: 1", "replicas: 0", 1)))
		s.awaitRollout()
		s.awaitEvent("node "+one.Name, "PortDown")
		if configs := s.list(one, "/etc/cni/net.d"); len(configs) > 0 {
			s.Errorf("a node whose port is down has %v", configs)
		}
		s.kubectl("wait --for=condition=Ready=False node --all --timeout=0")
		s.kubectl("apply --kustomize=%s", dir)
		s.kubectl("wait --for=condition=Ready node --all " + timeout)
	})

	server := s.start(pod{name: "server", node: two, hostPort: hostPort})[0]
	serverAddrs := s.addresses(server, "eth0")
	s.step("a node without pods reaches another's", func(s suite) {
		for i, addr := range serverAddrs {
			if !two.PodCIDRs[i].Contains(addr) {
				s.Errorf("%v is outside the node's %v", addr, two.PodCIDRs)
			}
			s.fetch(one.Namespace, addr, 80, "server")
		}
	})
	client := s.start(pod{name: "client", node: one})[0]
	s.step("pod to pod over the fabric", func(s suite) {
		for _, addr := range serverAddrs {
			s.transferOverFabric(client, server, addr)
		}
	})
	s.step("Services", func(s suite) { testServices(s, client, server) })
	s.step("hostPort", func(s suite) {
		s.fetch(controlPlane, two.IPv4, hostPort, "server")
		s.fetch(controlPlane, two.IPv6, hostPort, "server")
	})
	s.step("masquerade", func(s suite) {
		s.must(client.TransferTCP(scene.Patient(s), controlPlane, netip.MustParseAddr(cluster.ControlAddress), 1<<20))
	})
	s.step("critest", func(s suite) { testCRI(s, one) })
	s.step("rollout under traffic", func(s suite) { testRollout(s, client, server, serverAddrs) })
	s.step("uninstall", func(s suite) {
		s.kubectl("delete pod/client pod/server service/server")
		s.awaitNoAttachments()
		s.kubectl("delete --kustomize=%s", dir)
		s.wantCleanNodes()
	})
}

// transferOverFabric fails unless one port sent, and one received, every byte.
func (s suite) transferOverFabric(from, to *lab.Namespace, addr netip.Addr) {
	s.Helper()
	const size = 16 << 20
	switched := fabric.NewClient(s.cluster.FabricDir)
	before, err := switched.Status()
	s.must(err)
	s.must(from.TransferTCP(scene.Patient(s), to, addr, size))
	after, err := switched.Status()
	s.must(err)
	var sent, received uint64
	for _, port := range after.Ports {
		earlier := before.Port(port.GUID).Counters
		sent, received = max(sent, port.Counters.SentBytes-earlier.SentBytes), max(received, port.Counters.ReceivedBytes-earlier.ReceivedBytes)
	}
	if sent < size || received < size {
		s.Errorf("of %d bytes to %v, the fabric counted %d sent and %d received", size, addr, sent, received)
	}
}

func testServices(s suite, client, server *lab.Namespace) {
	s.must(s.cluster.Apply(fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: server},
  spec: {type: NodePort, ipFamilyPolicy: RequireDualStack, selector: {app: server}, ports: [{port: 80, nodePort: %d}]}}`, nodePort)))
	clusterIPs := strings.Fields(s.kubectl("get service/server --output=jsonpath={.spec.clusterIPs[*]}"))
	if len(clusterIPs) != 2 {
		s.Fatalf("the Service has %v", clusterIPs)
	}
	for _, text := range clusterIPs {
		// The server is the only endpoint, so its own request is a hairpin.
		for _, from := range []*lab.Namespace{client, server, s.cluster.Nodes[0].Namespace} {
			s.fetch(from, netip.MustParseAddr(text), 80, "server")
		}
	}
	for _, node := range s.cluster.Nodes {
		s.fetch(controlPlane, node.IPv4, nodePort, "server")
		s.fetch(controlPlane, node.IPv6, nodePort, "server")
	}
}

func testCRI(s suite, node *cluster.Node) {
	images := fmt.Sprintf("defaultTestContainerImage: %s\nwebServerTestImage: %s\n", cluster.Busybox, cluster.WebServer)
	s.must(os.WriteFile(node.File("/etc/critest.yaml"), []byte(images), 0o600))
	// The kubelet would remove critest's pods as strays.
	s.must(node.WithoutKubelet(func() error {
		text, err := lab.Output(node.Enter(*critest, "-runtime-endpoint="+cluster.ContainerdSocket, "-test-images-file=/etc/critest.yaml",
			"-ginkgo.focus=Networking", "-ginkgo.no-color", "-ginkgo.timeout=5m"))
		if err == nil && !strings.Contains(text, " 4 Passed | 0 Failed") {
			err = fmt.Errorf("critest did not pass its four cases:\n%s", text)
		}
		return err
	}))
}
