//go:build k8s

package k8s

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/cluster"
	"github.com/ib-cni/ib-cni/test/lab"
)

const ourPods = "pods --namespace=kube-system --selector=app.kubernetes.io/name=ib-cni"

func testHelm(s suite) {
	helm := func(args ...string) {
		_, err := lab.Output(s.cluster.Command("helm", append(args, "--namespace=kube-system")...))
		s.must(err)
	}
	helm("install", "ib-cni", chart)
	s.awaitRollout()
	for _, node := range s.cluster.Nodes {
		s.awaitEvent("node "+node.Name, "NoCard")
		if !slices.Contains(s.list(node, "/opt/cni/bin"), "ib-cni") || len(s.list(node, "/etc/cni/net.d")) > 0 {
			s.Errorf("%s should have the plugin and no config, but has %v and %v", node.Name, s.list(node, "/opt/cni/bin"), s.list(node, "/etc/cni/net.d"))
		}
	}
	s.wantNoRestarts()
	s.restartAgents()

	const account = "--as=system:serviceaccount:kube-system:ib-cni"
	for _, request := range []string{"get secrets", "list pods", "patch nodes", "update addressblocks", "list customresourcedefinitions"} {
		if answer, _ := s.cluster.Kubectl(strings.Fields("auth can-i " + request + " " + account)...); answer != "no\n" {
			s.Errorf("may the agent %s? %s", request, answer)
		}
	}
	helm("uninstall", "ib-cni")
	s.wantCleanNodes()
}

func (s suite) awaitRollout() {
	s.Helper()
	s.kubectl("rollout status daemonset/ib-cni --namespace=kube-system " + timeout)
}

// restartAgents returns once the old agents are gone.
func (s suite) restartAgents() {
	s.Helper()
	old := strings.Fields(s.kubectl("get " + ourPods + ",app.kubernetes.io/component=agent --output=name"))
	s.kubectl("rollout restart daemonset/ib-cni --namespace=kube-system")
	s.awaitRollout()
	s.awaitOutput("get --namespace=kube-system --ignore-not-found "+strings.Join(old, " "), isEmpty)
	s.wantNoRestarts()
}

func (s suite) wantNoRestarts() {
	s.Helper()
	if counts := s.kubectl("get " + ourPods + " --output=jsonpath={..restartCount}"); strings.Trim(counts, "0 ") != "" {
		s.Errorf("containers have restarted: %s times", counts)
	}
}

func (s suite) list(node *cluster.Node, dir string) (names []string) {
	s.Helper()
	entries, err := os.ReadDir(node.File(dir))
	s.must(err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// wantCleanNodes waits for an uninstall to finish.
func (s suite) wantCleanNodes() {
	s.Helper()
	s.awaitOutput("get "+ourPods, isEmpty)
	for _, node := range s.cluster.Nodes {
		if left := s.list(node, api.DefaultRunDir); len(left) > 0 {
			s.Errorf("%s keeps %v in its run directory", node.Name, left)
		}
		for _, command := range []string{"ls -A /opt/cni/bin /etc/cni/net.d", "ip -brief link", "nft list tables"} {
			text, err := lab.Output(node.Enter("sh", "-c", command))
			s.must(err)
			if strings.Contains(text, "ib-cni") || strings.Contains(text, "ibcni") || strings.Contains(text, "ibpod") {
				s.Errorf("on %s, %s shows:\n%s", node.Name, command, text)
			}
		}
	}
}

func report(node *cluster.Node) (agent.Report, error) {
	return agent.FetchReport(node.File(api.DefaultRunDir))
}

// awaitNoAttachments waits until the runtimes have called DEL for every pod.
func (s suite) awaitNoAttachments() {
	s.Helper()
	for _, node := range s.cluster.Nodes {
		s.eventually(func() error {
			status, err := report(node)
			if err == nil && len(status.Pods) > 0 {
				err = fmt.Errorf("%s has %d pods left", node.Name, len(status.Pods))
			}
			return err
		})
	}
}
