//go:build k8s

package k8s

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/test/cluster"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// testOutage calls the plugin as a runtime would, with an API server that hangs and an
// agent that has never heard from it.
func testOutage(s suite, node *cluster.Node, config string, peer *lab.Namespace) {
	s.must(s.cluster.APIServer.Signal(unix.SIGSTOP))
	defer func() {
		s.must(s.cluster.APIServer.Signal(unix.SIGCONT))
		s.awaitOutput("get "+ourPods+" --output=jsonpath={..restartCount}", func(counts string) bool { return strings.Contains(counts, "1") })
	}()
	s.must(node.KillContainer("NODE_NAME=" + node.Name))
	call := func(verb string) error {
		cmd := node.Enter("/opt/cni/bin/ib-cni")
		cmd.Stdin = strings.NewReader(config)
		cmd.Env = append(cmd.Env, "CNI_COMMAND="+verb, "CNI_CONTAINERID=late", "CNI_NETNS=/run/netns/late", "CNI_IFNAME=net1",
			"CNI_PATH=/opt/cni/bin", "CNI_ARGS=K8S_POD_NAMESPACE=default;K8S_POD_NAME=late")
		_, err := lab.Output(cmd)
		return err
	}
	_, err := lab.Output(node.Enter("ip", "netns", "add", "late"))
	s.must(err)
	s.eventually(func() error { return call("ADD") })
	late := &lab.Namespace{Name: "late", Path: node.File("/run/netns/late")}
	for _, addr := range s.addresses(peer, "eth1") {
		s.must(late.EchoUDP(scene.Patient(s), peer, addr, 100))
	}
	s.must(call("DEL"))
}

func testHundredPods(s suite) {
	const count = 100
	s.must(s.cluster.Apply(fmt.Sprintf(`apiVersion: apps/v1
kind: Deployment
metadata: {name: crowd}
spec:
  replicas: %d
  selector: {matchLabels: {app: crowd}}
  template:
    metadata: {labels: {app: crowd}}
    spec:
      runtimeClassName: storage
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 0
      containers: [{name: idle, image: %s, command: [sleep, "86400"]}]`, count, cluster.Busybox)))
	s.kubectl("rollout status deployment/crowd " + timeout)

	blocks := make(map[string][]netip.Prefix) // by node
	for line := range strings.Lines(s.kubectl("get addressblocks --selector=ib-cni.github.io/pkey=0x8010 --no-headers --output=custom-columns=:spec.node,:spec.cidr")) {
		fields := strings.Fields(line)
		blocks[fields[0]] = append(blocks[fields[0]], netip.MustParsePrefix(fields[1]))
	}
	distinct := make(map[netip.Addr]bool)
	for line := range strings.Lines(s.kubectl("get pods --selector=app=crowd --no-headers --output=custom-columns=:metadata.name,:spec.nodeName")) {
		name, node := strings.Fields(line)[0], strings.Fields(line)[1]
		for _, addr := range s.addresses(s.networkOf(name), "eth1") {
			distinct[addr] = true
			if !slices.ContainsFunc(blocks[node], func(block netip.Prefix) bool { return block.Contains(addr) }) {
				s.Errorf("%s has %v, outside the blocks of %s: %v", name, addr, node, blocks[node])
			}
		}
	}
	if len(distinct) != 2*count {
		s.Errorf("%d pods have %d distinct addresses of two families", count, len(distinct))
	}

	s.kubectl("delete deployment/crowd")
	s.kubectl("delete pod/storage1 pod/storage2")
	s.kubectl("delete pod/tenant1 pod/tenant2 --namespace=tenant")
	s.awaitNoAttachments()
	s.awaitOutput("get addressblocks", isEmpty)
}
