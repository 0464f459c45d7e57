//go:build k8s

// Package k8s tests the shipped manifests and the built image on a real cluster.
package k8s

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/test/cluster"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const (
	checkout = "../.."
	chart    = checkout + "/deploy/helm/ib-cni"
	timeout  = "--timeout=5m"
)

var (
	programs = flag.String("programs", "", "directory of kubelet, kubectl, helm and the like")
	critest  = flag.String("critest", "", "path of critest")
)

func TestMain(m *testing.M) {
	cluster.Isolate()
	os.Setenv("TMPDIR", "/run") // which vanishes with the process
	os.Exit(m.Run())
}

// TestCluster takes one cluster through each way of installing, since starting it is
// slow. Every stage begins without ib-cni.
func TestCluster(t *testing.T) {
	c, err := cluster.New(cluster.Config{
		Programs: *programs, Nodes: 2, Images: []string{checkout + "/.cache/image.tar"}, Handlers: []string{"storage", "tenant"},
	})
	scene.Must(t, err)
	t.Cleanup(func() { scene.Must(t, c.Close()) })
	s := suite{t, c}
	s.step("helm on nodes without cards", testHelm)
	s.step("primary network", testPrimary)
	s.step("second network", testSecond)
	s.step("500 claimants", testClaimants)
}

// A suite is the cluster as one test sees it.
type suite struct {
	*testing.T
	cluster *cluster.Cluster
}

// step runs a subtest that the later ones depend on.
func (s suite) step(name string, test func(suite)) {
	passed := s.Run(name, func(t *testing.T) { test(suite{t, s.cluster}) })
	if passed {
		return
	}
	if s.Name() == "TestCluster" {
		s.explain()
	}
	s.FailNow()
}

func (s suite) explain() {
	for _, command := range []string{
		"get pods,nodes,addressblocks --all-namespaces --output=wide",
		"get events --all-namespaces --field-selector=type=Warning",
		"logs --namespace=kube-system --selector=app.kubernetes.io/name=ib-cni --prefix --tail=40",
	} {
		text, err := s.cluster.Kubectl(append(strings.Fields(command), "--request-timeout=10s")...)
		s.Logf("kubectl %s: %v\n%s", command, err, text)
	}
	s.Log(s.cluster.Tails())
}

func (s suite) must(err error) {
	s.Helper()
	scene.Must(s.T, err)
}

func (s suite) eventually(try func() error) {
	s.Helper()
	s.must(cluster.Eventually(try))
}

// kubectl splits its command at spaces.
func (s suite) kubectl(format string, args ...any) string {
	s.Helper()
	text, err := s.cluster.Kubectl(strings.Fields(fmt.Sprintf(format, args...))...)
	s.must(err)
	return strings.TrimSpace(text)
}

// awaitOutput waits until what kubectl prints passes a test.
func (s suite) awaitOutput(command string, test func(string) bool) {
	s.Helper()
	s.eventually(func() error {
		text, err := s.cluster.Kubectl(strings.Fields(command)...)
		if err == nil && !test(text) {
			err = fmt.Errorf("kubectl %s still prints %q", command, text)
		}
		return err
	})
}

func isEmpty(text string) bool { return text == "" }

// awaitEvent waits until kubectl describe shows an event of ours.
func (s suite) awaitEvent(object, reason string) {
	s.Helper()
	s.awaitOutput("describe "+object, func(text string) bool {
		for line := range strings.Lines(text) {
			if strings.Contains(line, reason) && strings.Contains(line, "ib-agent") {
				return true
			}
		}
		return false
	})
}

// overlay writes a kustomization as docs/install.md has users do, on top of one of
// deploy/k8s, and returns its directory.
func overlay(t *testing.T, base string, components, args []string) string {
	dir := t.TempDir()
	scene.Must(t, os.CopyFS(filepath.Join(dir, "k8s"), os.DirFS(checkout+"/deploy/k8s")))
	text := fmt.Sprintf("resources: [k8s/%s]\ncomponents:\n", base)
	for _, component := range components {
		text += "  - k8s/components/" + component + "\n"
	}
	text += "patches:\n"
	for _, arg := range args {
		text += fmt.Sprintf("  - target: {kind: DaemonSet}\n    patch: '- {op: add, path: /spec/template/spec/containers/0/args/-, value: %q}'\n", arg)
	}
	scene.Must(t, os.WriteFile(filepath.Join(dir, "kustomization.yaml"), []byte(text), 0o600))
	return dir
}
