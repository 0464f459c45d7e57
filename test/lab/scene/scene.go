// Package scene is the lab as a test wants it: every step that fails ends the test,
// with the processes' logs.
package scene

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
)

// The partitions that Partitions defines, with every port a full member.
const (
	Red  ib.PKey = 0x8010
	Blue ib.PKey = 0x8020

	Partitions = "red=0x8010, ipoib : ALL=full;\nblue=0x8020, ipoib : ALL=full;\n"
)

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Patient returns a context for traffic that should pass.
func Patient(t testing.TB) context.Context { return within(t, lab.Patience) }

// Brief returns a context for traffic that should not.
func Brief(t testing.TB) context.Context { return within(t, 700*time.Millisecond) }

func within(t testing.TB, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

// Lab starts a lab that ends with the test.
func Lab(t testing.TB, config lab.Config) *lab.Lab {
	t.Helper()
	l, err := lab.New(config)
	Must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(l.Logs())
		}
		Must(t, l.Close())
	})
	return l
}

// Node adds a node.
func Node(t testing.TB, l *lab.Lab, name string, config lab.NodeConfig) *lab.Node {
	t.Helper()
	node, err := l.AddNode(name, config)
	Must(t, err)
	return node
}

// TwoNodes starts a lab with those partitions and two agents with those flags.
func TwoNodes(t testing.TB, partitions string, args ...string) (left, right *lab.Node) {
	t.Helper()
	l := Lab(t, lab.Config{Partitions: partitions})
	return Node(t, l, "left", lab.NodeConfig{Args: args}), Node(t, l, "right", lab.NodeConfig{Args: args})
}

// Config returns a network config with no addresses. Keys are JSON members, such as
// `"mtu": 9000`.
func Config(name string, pkey ib.PKey, keys ...string) string {
	head := fmt.Sprintf(`"cniVersion": "1.0.0", "type": "ib-cni", "name": %q, "pkey": "%s"`, name, pkey)
	return "{" + strings.Join(append([]string{head}, keys...), ", ") + "}"
}

// Network returns the config of a dual-stack network, whose subnets are the same in
// every partition. The lab's node number N has 10.60.N.0/24 and fd60::N:0/112.
func Network(node *lab.Node, pkey ib.PKey, keys ...string) string {
	addresses := fmt.Sprintf(`"subnets": ["10.60.0.0/16", "fd60::/64"], "ranges": ["10.60.%[1]d.0/24", "fd60::%[1]d:0/112"]`,
		uint64(node.GUID-lab.FirstGUID)+1)
	return Config("net-"+pkey.String(), pkey, append([]string{addresses}, keys...)...)
}

// Pod adds a pod to a Network.
func Pod(t testing.TB, node *lab.Node, name string, pkey ib.PKey, keys ...string) *lab.Pod {
	t.Helper()
	return PodWith(t, node, name, Network(node, pkey, keys...))
}

// PodWith adds a pod to the network with that config.
func PodWith(t testing.TB, node *lab.Node, name, config string) *lab.Pod {
	t.Helper()
	pod, err := node.AddPod(name, config)
	Must(t, err)
	return pod
}

// IP runs ip in a namespace. The command is split at spaces.
func IP(t testing.TB, in *lab.Namespace, format string, args ...any) string {
	t.Helper()
	text, err := in.Run("ip", strings.Fields(fmt.Sprintf(format, args...))...)
	Must(t, err)
	return text
}

// Sysctl sets one of a namespace's own settings, named by its path below /proc/sys/net.
func Sysctl(t testing.TB, in *lab.Namespace, name, value string) {
	t.Helper()
	Must(t, in.Do(func() error { return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) }))
}
