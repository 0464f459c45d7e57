// Package cluster runs a real Kubernetes cluster on one machine: a control plane in
// the test's own network namespace, and nodes with namespaces of their own, each with
// containerd, a kubelet and kube-proxy. Nothing in it has a route out.
//
// The program must call Isolate first, and be given the directory of the Kubernetes
// programs, which `make test-k8s` fetches.
package cluster

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/test/lab"
)

// Patience is how long the cluster may take over anything, on a loaded machine.
const Patience = 5 * time.Minute

// The cluster's networks. The hosts' own is Ethernet, and carries no pod's address.
const (
	ControlAddress = "172.30.0.1"
	controlIPv6    = "fd30::1"
	podCIDRs       = "10.244.0.0/16,fd44::/56"
	serviceIPv4    = "10.96.0.0/16"
	serviceIPv6    = "fd96::/112"
	hostBridge     = "hosts"
)

// Config describes a cluster.
type Config struct {
	// Programs is the directory of etcd, kube-apiserver, kubelet and the like.
	Programs string
	Nodes    int
	// Images are archives that every node imports, beside Busybox and WebServer.
	Images []string
	// Handlers name runtime handlers, whose pods get every network that is in
	// Node.NetworksOf. That stands in for Multus.
	Handlers []string
}

// A Cluster starts without a CNI config, so its nodes are not Ready.
type Cluster struct {
	*lab.Lab
	Nodes []*Node
	// FabricDir is /run/ib-fabric on every node.
	FabricDir string
	APIServer *lab.Process
	// Controllers are kube-controller-manager and kube-scheduler.
	Controllers []*lab.Process

	config Config
	token  string // the administrator's
}

// New starts a cluster and waits until its nodes have registered. A process has one.
func New(config Config) (_ *Cluster, err error) {
	if _, err := os.Stat(filepath.Join(config.Programs, "kubelet")); err != nil {
		return nil, fmt.Errorf("%w: run the tests with make test-k8s", err)
	}
	l, err := lab.New(lab.Config{NoFabric: true})
	if err != nil {
		return nil, err
	}
	c := &Cluster{Lab: l, FabricDir: filepath.Join(l.Dir, "fabric"), config: config}
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("%w\n%s", err, c.Tails()), c.Close())
		}
	}()
	for number := 1; number <= config.Nodes; number++ {
		c.Nodes = append(c.Nodes, newNode(c, number))
	}
	if err := errors.Join(os.Mkdir(c.FabricDir, 0o700), c.makeCredentials(), c.startAPIServer(), c.makeImages()); err != nil {
		return nil, err
	}
	var booting errgroup.Group
	for _, node := range c.Nodes {
		booting.Go(node.boot)
	}
	if err := errors.Join(booting.Wait(), c.startControllers()); err != nil {
		return nil, err
	}
	for _, node := range c.Nodes {
		if err := node.join(); err != nil {
			return nil, err
		}
	}
	for _, node := range c.Nodes {
		if err := node.learnPodCIDRs(); err != nil {
			return nil, err
		}
	}
	return c, Eventually(func() error {
		_, err := c.Kubectl("get", "serviceaccount", "default")
		return err
	})
}

func (c *Cluster) path(name string) string { return filepath.Join(c.Dir, name) }

// Command prepares one of Config.Programs, such as helm, to act as the administrator.
func (c *Cluster) Command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(c.config.Programs, program), args...)
	cmd.Env = append(c.environment(), "KUBECONFIG="+c.kubeconfig(admin))
	return cmd
}

// environment has none of the caller's proxies, credentials or caches.
func (c *Cluster) environment() []string {
	return []string{"PATH=" + c.config.Programs + ":/usr/sbin:/usr/bin:/sbin:/bin", "HOME=" + c.Dir}
}

// Kubectl returns what kubectl prints.
func (c *Cluster) Kubectl(args ...string) (string, error) {
	return lab.Output(c.Command("kubectl", args...))
}

// Apply is kubectl apply.
func (c *Cluster) Apply(manifests string) error {
	cmd := c.Command("kubectl", "apply", "--validate=false", "--filename=-")
	cmd.Stdin = strings.NewReader(manifests)
	_, err := lab.Output(cmd)
	return err
}

// Tails returns the end of every process's log, to explain a failure.
func (c *Cluster) Tails() string {
	const maxLines = 25
	var tails strings.Builder
	for log := range strings.SplitSeq(c.Logs(), "\n--- ") {
		name, text, _ := strings.Cut(log, "\n")
		lines := strings.Split(text, "\n")
		fmt.Fprintf(&tails, "--- %s\n%s\n", name, strings.Join(lines[max(len(lines)-maxLines, 0):], "\n"))
	}
	return tails.String()
}

// Eventually is lab.Eventually at a cluster's pace.
func Eventually(try func() error) error {
	for deadline := time.Now().Add(Patience); ; time.Sleep(500 * time.Millisecond) {
		if err := try(); err == nil || time.Now().After(deadline) {
			return err
		}
	}
}

// script runs shell commands in the test's own namespaces.
func script(text string, args ...string) error {
	_, err := lab.Output(exec.Command("bash", append([]string{"-euc", text, "bash"}, args...)...))
	return err
}
