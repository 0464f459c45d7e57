//go:build system

package cni

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func TestAVanishedPodGivesBackItsAddress(t *testing.T) {
	t.Parallel()
	for _, keys := range []string{`"ranges": ["10.60.0.2/32"]`, routed + `, "ranges": ["10.60.0.0/30"]`} {
		node, config := oneNode(t), scene.Config("single", red, keys)
		must(t, scene.PodWith(t, node, "first", config).Remove())
		// The kernel takes its time over a namespace, and a runtime would try again.
		second, eth0 := prepare(t, node, config)
		must(t, lab.Eventually(eth0.Add))

		must(t, node.Agent.Kill())
		must(t, second.Remove())
		must(t, node.Start())
		third, eth0 := prepare(t, node, config)
		must(t, lab.Eventually(eth0.Add))
		must(t, third.Remove())
		awaitBare(t, node)
	}
}

func TestDelWhileTheAgentIsDown(t *testing.T) {
	t.Parallel()
	node, other := scene.TwoNodes(t, scene.Partitions)
	stays := scene.Pod(t, node, "stays", red)
	before, err := traces(t, node)
	must(t, err)
	pods := []*lab.Pod{scene.Pod(t, node, "routed", blue, routed), scene.PodWith(t, node, "leased", addressings(node)["host-local"])}
	must(t, node.Agent.Kill())
	for _, pod := range pods {
		eth0 := pod.Attachments[0]
		must(t, eth0.Del())
		must(t, eth0.Del())
	}
	must(t, node.Start())
	awaitTraces(t, before, node, pods...)
	reach(t, scene.Pod(t, other, "peer", red).Namespace, stays)

	// With no pod left, the next agent has no reason of its own to open the port.
	must(t, node.Agent.Kill())
	must(t, stays.Attachments[0].Del())
	must(t, node.Start())
	awaitBare(t, node, stays)
}

func TestAddWaitsForAStartingAgent(t *testing.T) {
	t.Parallel()
	node := scene.Node(t, scene.Lab(t, lab.Config{Partitions: scene.Partitions}), "node", lab.NodeConfig{NoAgent: true})
	config := scene.Config("leased", red, hostLocal(node, "host-local"))
	pod, _ := prepare(t, node, config)
	wantCode(t, newCall(pod, api.Add, config).run(), types.ErrTryAgainLater, "ib-agent run")
	awaitBare(t, node, pod)

	var err error
	for range 3 { // a loaded machine may take longer over an agent than ADD waits
		add := newCall(pod, api.Add, config)
		must(t, add.Start())
		awaitLeases(t, node)
		must(t, node.Start())
		if err = add.wait(); err == nil {
			break
		}
		must(t, node.Agent.Stop())
	}
	must(t, err)
}

// awaitLeases waits until host-local has given out an address of each IP family.
func awaitLeases(t *testing.T, node *lab.Node) {
	holds(t, "host-local is done", func() bool { return len(glob(t, leaseDir(node), "*/[1f]*")) == 2 })
}

func install(t *testing.T, path string, program []byte) {
	// A child that inherited the open file would keep it from being run.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	must(t, os.WriteFile(path, program, 0o755))
}

func TestTheSocketIsForRoot(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	info, err := os.Stat(node.Socket())
	must(t, err)
	if info.Mode().Perm() != 0o600 {
		t.Errorf("the socket's mode is %v", info.Mode())
	}
	// The checkout may be closed to other users.
	program, err := os.ReadFile(node.Lab.Binary("ib-cni"))
	must(t, err)
	plugin := node.RunDir + "-plugin"
	install(t, plugin, program)

	pod := scene.Pod(t, node, "pod", red)
	delAsNobody := func() error {
		del := newCall(pod, api.Del, scene.Network(node, red))
		del.Path, del.Args, del.Dir = plugin, nil, "/"
		del.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		return del.run()
	}
	wantCode(t, delAsNobody(), api.CodeDenied, "only root")
	must(t, os.Chmod(node.RunDir, 0o755))
	must(t, os.Chmod(node.Socket(), 0o666))
	wantCode(t, delAsNobody(), api.CodeDenied, "user 65534")
	must(t, pod.Attachments[0].Check())
}

// send writes bytes to the agent, and returns a function that waits for its refusal.
func send(t *testing.T, node *lab.Node, message []byte) (answer func() error) {
	conn, err := net.Dial("unix", node.Socket())
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
	_, err = conn.Write(message)
	must(t, err)
	return func() error {
		text, err := io.ReadAll(conn)
		must(t, err)
		var response api.Response
		must(t, json.Unmarshal(text[min(4, len(text)):], &response))
		if response.Error != nil {
			return response.Error
		}
		return nil
	}
}

func TestTheSocketsBounds(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	header := func(length int) []byte { return binary.BigEndian.AppendUint32(nil, uint32(length)) }
	ask := func(body string) error { return send(t, node, append(header(len(body)), body...))() }
	silent, stalled := send(t, node, nil), send(t, node, append(header(100), '{'))

	wantCode(t, send(t, node, header(1<<20+1))(), api.CodeProtocol, "over the limit")
	wantCode(t, ask("{]"), api.CodeProtocol, "unreadable")
	for _, version := range []int{api.OldestVersion - 1, api.Version + 1} {
		wantCode(t, ask(fmt.Sprintf(`{"version": %d, "verb": "DEL"}`, version)), api.CodeProtocol, fmt.Sprint("version ", version))
	}
	wantCode(t, ask(`{"version": 1, "verb": "ADD"}`), api.CodeProtocol, "incomplete")
	must(t, ask(`{"version": 1, "verb": "DEL", "ofTheNextRelease": true}`))
	scene.Pod(t, node, "served meanwhile", red)

	wantCode(t, silent(), types.ErrTryAgainLater, "no whole request")
	wantCode(t, stalled(), types.ErrTryAgainLater, "no whole request")
}
