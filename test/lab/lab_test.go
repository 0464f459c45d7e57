//go:build system

package lab_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/test/lab"
)

func TestMain(m *testing.M) {
	lab.Isolate()
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// kernelPods returns two pods on the reference bridge, so that a fault is the lab's.
func kernelPods(t *testing.T) (l *lab.Lab, a, b *lab.Pod) {
	l, err := lab.New(lab.Config{NoFabric: true})
	must(t, err)
	t.Cleanup(func() { must(t, l.Close()) })
	node, err := l.AddNode("node", lab.NodeConfig{NoAgent: true})
	must(t, err)
	config := fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "kernel", "type": "bridge", "ipam": {"type": "host-local",
		"dataDir": %q, "ranges": [[{"subnet": "10.1.0.0/24"}], [{"subnet": "fd01::/64"}]]}}`, l.Dir)
	a, err = node.AddPod("a", config)
	must(t, err)
	b, err = node.AddPod("b", config)
	must(t, err)
	return l, a, b
}

func checks(from, to *lab.Pod, addr netip.Addr) map[string]func(context.Context) error {
	return map[string]func(context.Context) error{
		"ping": func(ctx context.Context) error { return from.Ping(ctx, addr, 3000) },
		"UDP":  func(ctx context.Context) error { return from.EchoUDP(ctx, to.Namespace, addr, 60000) },
		"TCP":  func(ctx context.Context) error { return from.TransferTCP(ctx, to.Namespace, addr, 8<<20) },
	}
}

func TestChecksPassOnAWorkingLink(t *testing.T) {
	_, a, b := kernelPods(t)
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	defer cancel()
	for _, addr := range []netip.Addr{b.IPv4(), b.IPv6()} {
		for _, check := range checks(a, b, addr) {
			must(t, check(ctx))
		}
	}
	must(t, b.Attachments[0].Check())
	must(t, a.Delete())
}

func TestChecksFailOnABrokenLink(t *testing.T) {
	_, a, b := kernelPods(t)
	_, err := a.Node.Run("ip", "link", "delete", "cni0")
	must(t, err)
	for name, check := range checks(a, b, b.IPv4()) {
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		if check(ctx) == nil {
			t.Errorf("%s passed without a bridge", name)
		}
		cancel()
	}
}

func TestCloseLeavesNothing(t *testing.T) {
	l, a, _ := kernelPods(t)
	sleeper, err := l.Start("sleeper", a.Command("sleep", "1000"))
	must(t, err)
	must(t, l.Close())
	for _, path := range []string{l.Dir, a.Path, a.Node.Path, fmt.Sprint("/proc/", sleeper.PID())} {
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s is left: %v", path, err)
		}
	}
}

func TestPodsOutliveTheirAgent(t *testing.T) {
	const partitions = "Default=0x7fff, ipoib : ALL=full;\n"
	l, err := lab.New(lab.Config{Partitions: partitions})
	must(t, err)
	t.Cleanup(func() { must(t, l.Close()) })
	node, err := l.AddNode("node", lab.NodeConfig{})
	must(t, err)
	must(t, node.Restart())
	var status map[string]any
	must(t, node.Status(&status))
	var pods [2]*lab.Pod
	for i := range pods {
		pods[i], err = node.AddPod(fmt.Sprint("pod-", i), `{"cniVersion": "1.0.0", "name": "lab", "plugins": [
			{"type": "ib-cni", "pkey": "0xffff", "subnets": ["10.1.0.0/24"], "ranges": ["10.1.0.0/24"]}]}`)
		must(t, err)
	}
	must(t, node.SetLink(false))
	must(t, l.Fabric.SetPartitions(partitions))
	must(t, l.Fabric.AwaitLog("reread"))
	must(t, node.Agent.Kill())

	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	defer cancel()
	must(t, pods[0].Ping(ctx, pods[1].IPv4(), 56))
}

func TestAwaitReportsTheLogOfADeadProcess(t *testing.T) {
	l, _, _ := kernelPods(t)
	p, err := l.Start("short-lived", exec.Command("echo", "last words"))
	must(t, err)
	if err := p.AwaitLog("ready"); err == nil || !strings.Contains(err.Error(), "last words") {
		t.Fatalf("got %v", err)
	}
}
