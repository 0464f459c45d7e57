//go:build system

// Package cni drives the real plugin and agent as container runtimes do.
package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const (
	red, blue = scene.Red, scene.Blue
	routed    = `"attach": "routed"`
	noProbe   = `"probeWindow": "0s"`
	// patientProbe gives a holder on a loaded machine the time to answer.
	patientProbe = `"probeWindow": "10s"`
)

var (
	must = scene.Must
	addr = netip.MustParseAddr
)

func TestMain(m *testing.M) {
	lab.Isolate()
	// cnitool and host-local keep their state there.
	if err := unix.Mount("lab", "/var/lib", "tmpfs", 0, ""); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

func oneNode(t *testing.T) *lab.Node {
	return scene.Node(t, scene.Lab(t, lab.Config{Partitions: scene.Partitions}), "node", lab.NodeConfig{})
}

// prepare makes a pod, and describes its eth0 without adding it.
func prepare(t *testing.T, node *lab.Node, config string) (*lab.Pod, *lab.Attachment) {
	t.Helper()
	pod, err := node.NewPod("pod")
	must(t, err)
	attachment, err := pod.Prepare("eth0", config)
	must(t, err)
	return pod, attachment
}

func inVersion(version, config string) string {
	return strings.Replace(config, `"1.0.0"`, `"`+version+`"`, 1)
}

// chain returns a list of those plugins.
func chain(name string, plugins ...string) string {
	return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [%s]}`, name, strings.Join(plugins, ", "))
}

// wish returns the key by which Multus asks for addresses.
func wish(addresses ...string) string {
	return `"args": {"cni": {"ips": ["` + strings.Join(addresses, `", "`) + `"]}}`
}

// hostLocal returns an ipam key that has plugin give out 10.60.200.0/24 and fd60::200:0/112.
func hostLocal(node *lab.Node, plugin string) string {
	return fmt.Sprintf(`"ipam": {"type": %q, "dataDir": %q, "routes": [{"dst": "10.70.0.0/16"}], "ranges": [
		[{"subnet": "10.60.0.0/16", "rangeStart": "10.60.200.1", "rangeEnd": "10.60.200.254"}],
		[{"subnet": "fd60::/64", "rangeStart": "fd60::200:1", "rangeEnd": "fd60::200:ffff"}]]}`, plugin, leaseDir(node))
}

func leaseDir(node *lab.Node) string { return node.RunDir + "-leases" }

func status(node *lab.Node, network *libcni.NetworkConfigList) error {
	return node.CNI(func(ctx context.Context, cni *libcni.CNIConfig) error { return cni.GetStatusNetworkList(ctx, network) })
}

// A call is one run of the plugin with no library in between.
type call struct {
	*exec.Cmd
	output bytes.Buffer
}

// newCall prepares a verb for a pod's eth0. Later variables override earlier ones.
func newCall(pod *lab.Pod, verb api.Verb, config string, variables ...string) *call {
	node := pod.Node
	c := &call{Cmd: node.Command(node.Lab.Binary("ib-cni"))}
	c.Env = append(c.Environ(), "CNI_COMMAND="+string(verb), "CNI_CONTAINERID="+filepath.Base(pod.Path), "CNI_NETNS="+pod.Path,
		"CNI_IFNAME=eth0", "CNI_PATH="+strings.Join(append(node.Lab.PluginPath(), node.Lab.Dir), ":"))
	c.Env = append(c.Env, variables...)
	c.Stdin = strings.NewReader(strings.Replace(config, "{", fmt.Sprintf(`{"socket": %q, `, node.Socket()), 1))
	c.Stdout = &c.output
	return c
}

// run returns the error that the plugin printed, if it failed.
func (c *call) run() error {
	if err := c.Start(); err != nil {
		return err
	}
	return c.wait()
}

func (c *call) wait() error {
	err := c.Wait()
	if refusal := new(types.Error); err != nil && json.Unmarshal(c.output.Bytes(), refusal) == nil {
		return refusal
	}
	return err
}

func wantCode(t *testing.T, err error, code uint, words ...string) {
	t.Helper()
	if refusal, typed := errors.AsType[*types.Error](err); !typed || refusal.Code != code {
		t.Fatalf("got %#v (%v), want code %d", refusal, err, code)
	}
	wantText(t, err.Error(), words...)
}

func wantText(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Errorf("%q is missing from: %s", word, text)
		}
	}
}

// reach pings every address of a pod's first interface.
func reach(t *testing.T, from *lab.Namespace, to *lab.Pod) {
	t.Helper()
	for _, address := range scene.Addrs(to) {
		must(t, from.Ping(scene.Patient(t), address, 56))
	}
}

// holds waits until a condition does.
func holds(t *testing.T, what string, condition func() bool) {
	t.Helper()
	must(t, lab.Eventually(func() error {
		if !condition() {
			return errors.New("waited in vain until " + what)
		}
		return nil
	}))
}
