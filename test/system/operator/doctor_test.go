//go:build system

package operator

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// doctor reads the lab's network configs, and never the machine's.
func doctor(node *lab.Node, args ...string) *exec.Cmd {
	args = append(args, "--network-dir", filepath.Join(node.Lab.Dir, "net.d"))
	if node.Agent == nil {
		args = append(args, "--fabric", node.Lab.Fabric.Dir, "--guid", node.GUID.String())
	}
	return node.AgentCommand("doctor", args...)
}

func bareNode(t *testing.T, partitions string) *lab.Node {
	return scene.Node(t, scene.Lab(t, lab.Config{Partitions: partitions}), "node", lab.NodeConfig{NoAgent: true})
}

func busyNode(t *testing.T) *lab.Node {
	node := bareNode(t, scene.Partitions)
	scene.Must(t, node.Start())
	scene.Pod(t, node, "pod", scene.Red)
	return node
}

func awaitReport(t *testing.T, node *lab.Node, holds func(agent.Report) bool) {
	t.Helper()
	scene.Must(t, node.Agent.Await(func() error {
		report, err := agent.FetchReport(node.RunDir)
		if err == nil && !holds(report) {
			err = fmt.Errorf("the agent has not noticed: %+v", report)
		}
		return err
	}))
}

func isCutOff(report agent.Report) bool { return report.Partitions[0].Problem != "" }

func under(cmd *exec.Cmd, wrapper ...string) *exec.Cmd {
	return exec.Command(wrapper[0], slices.Concat(wrapper[1:], cmd.Args)...)
}

func writeNetwork(t *testing.T, node *lab.Node, name, text string) {
	dir := filepath.Join(node.Lab.Dir, "net.d")
	scene.Must(t, errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600)))
}

var lowMemlock = []string{"prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"}

var faults = []struct {
	name, cause, remedy string
	stage               func(*testing.T) *exec.Cmd
}{
	{"no capability", "lacks CAP_NET_RAW", "privileged", func(t *testing.T) *exec.Cmd {
		return under(doctor(bareNode(t, "")), "setpriv", "--bounding-set=-net_raw", "--inh-caps=-net_raw")
	}},
	{"memlock", "may lock 64 KiB", "LimitMEMLOCK=infinity", func(t *testing.T) *exec.Cmd {
		return under(doctor(bareNode(t, "")), lowMemlock...)
	}},
	{"memlock of the agent alone", "the agent may lock 64 KiB", "CAP_IPC_LOCK", func(t *testing.T) *exec.Cmd {
		node := bareNode(t, "")
		var err error
		node.Agent, err = node.Lab.Start("ib-agent", under(node.AgentCommand("run"), lowMemlock...))
		scene.Must(t, err)
		awaitReport(t, node, func(report agent.Report) bool { return report.Ready })
		return doctor(node)
	}},
	{"no switch", "no switch answers", "ib-fabric run", func(t *testing.T) *exec.Cmd {
		node := busyNode(t)
		scene.Must(t, node.Lab.Fabric.Stop())
		awaitReport(t, node, isCutOff)
		return doctor(node)
	}},
	{"card removed", "card is unplugged", "replug", func(t *testing.T) *exec.Cmd {
		node := busyNode(t)
		output(t, node.Lab.Fabric.Command("fault", "unplug", "--guid", node.GUID.String()))
		awaitReport(t, node, isCutOff)
		return doctor(node)
	}},
	{"cable pulled", "soft0:1 is down", "cable", func(t *testing.T) *exec.Cmd {
		node := busyNode(t)
		scene.Must(t, node.SetLink(false))
		awaitReport(t, node, isCutOff)
		return doctor(node, "--peer", "10.60.2.1")
	}},
	{"link without a manager", "no subnet manager has made it active", "opensm", func(t *testing.T) *exec.Cmd {
		node := busyNode(t)
		output(t, node.Lab.Fabric.Command("restart-sm", "--away", "10m"))
		scene.Must(t, errors.Join(node.SetLink(false), node.SetLink(true)))
		return doctor(node)
	}},
	{"manager died", "none answers on soft0:1", "opensm", func(t *testing.T) *exec.Cmd {
		node := busyNode(t)
		output(t, node.Lab.Fabric.Command("restart-sm", "--away", "10m"))
		return doctor(node)
	}},
	{"a config's P_Key is missing", "not a member of 0x8030", "p8030=0x8030, ipoib : 0x100001=full;", func(t *testing.T) *exec.Cmd {
		node := bareNode(t, scene.Partitions)
		writeNetwork(t, node, "a.conflist", `{"cniVersion": "1.0.0", "name": "a", "plugins": [{"type": "ib-cni", "pkey": "0x30", "ipam": {}}]}`)
		return doctor(node)
	}},
	{"P_Key taken from pods", "not a member of 0x8010", "partitions.conf", func(t *testing.T) *exec.Cmd {
		node := busyNode(t)
		scene.Must(t, node.Lab.Fabric.SetPartitions("blue=0x8020, ipoib : ALL=full;"))
		awaitReport(t, node, isCutOff)
		return doctor(node)
	}},
	{"bad config", `invalid "pkey"`, "correct the file", func(t *testing.T) *exec.Cmd {
		node := bareNode(t, scene.Partitions)
		writeNetwork(t, node, "a.conf", `{"cniVersion": "1.0.0", "name": "a", "type": "ib-cni", "pkey": "8010", "ipam": {}}`)
		return doctor(node)
	}},
	{"group too fast", "needs 200 Gb/s, and the port runs at 100 Gb/s", "rate=16 ", func(t *testing.T) *exec.Cmd {
		return doctor(bareNode(t, "red=0x8010, ipoib, rate=17 : ALL=full;"), "--pkey", "0x8010")
	}},
	{"two limited members", "is a limited member", "0x100001=full", func(t *testing.T) *exec.Cmd {
		p := newPair(t, "red=0x8010, ipoib : ALL=limited;")
		return doctor(p.left, "--peer", p.far.IPv4().String())
	}},
	{"agent dead", "none runs on", "systemctl start ib-agent", func(t *testing.T) *exec.Cmd {
		node := busyNode(t)
		scene.Must(t, node.Agent.Kill())
		node.Agent = nil
		return doctor(node)
	}},
	{"address conflict", "10.60.0.1 on soft0:1/0x8010 is also used by port GUID", `"ranges"`, func(t *testing.T) *exec.Cmd {
		left, right := scene.TwoNodes(t, scene.Partitions)
		config := scene.Config("red", scene.Red, `"ranges": ["10.60.0.0/24"]`, `"probeWindow": "0s"`)
		scene.PodWith(t, left, "first", config)
		scene.PodWith(t, right, "second", config)
		awaitReport(t, left, func(report agent.Report) bool { return report.Pods[0].Problem != "" })
		return doctor(left)
	}},
	{"no such peer", "answers for 10.60.9.9", "peer's node", func(t *testing.T) *exec.Cmd {
		return doctor(busyNode(t), "--peer", "10.60.9.9")
	}},
}

func TestDoctorNamesTheCauseFirst(t *testing.T) {
	t.Parallel()
	for _, fault := range faults {
		t.Run(fault.name, func(t *testing.T) {
			t.Parallel()
			text, err := lab.Output(fault.stage(t))
			lines := strings.SplitN(text, "\n", 3)
			if exit, exited := errors.AsType[*exec.ExitError](err); !exited || exit.ExitCode() != 1 || len(lines) < 3 {
				t.Fatalf("doctor ended with %v:\n%s", err, text)
			}
			t.Logf("\n%s\n%s", lines[0], lines[1])
			wantAll(t, lines[0], "FAULT", fault.cause)
			wantAll(t, lines[1], "remedy:", fault.remedy)
			if strings.Contains(lines[2], "FAULT") {
				t.Errorf("a consequence is given as a fault:\n%s", text)
			}
		})
	}
}

func TestDoctorsLineMendsTheFault(t *testing.T) {
	t.Parallel()
	const others = "red=0x8010, ipoib : 0x999=full;\n"
	node := bareNode(t, others)
	text, _ := lab.Output(doctor(node, "--pkey", "0x10"))
	line := regexp.MustCompile("`(.*;)`").FindStringSubmatch(text)
	if line == nil {
		t.Fatalf("no line for partitions.conf in\n%s", text)
	}
	scene.Must(t, node.Lab.Fabric.SetPartitions(others+line[1]))
	scene.Must(t, lab.Eventually(func() error {
		_, err := lab.Output(doctor(node, "--pkey", "0x10"))
		return err
	}))
}

func TestDoctorOnASoundNode(t *testing.T) {
	t.Parallel()
	p := newPair(t, scene.Partitions)
	for _, peer := range scene.Addrs(p.far) {
		text := output(t, doctor(p.left, "--peer", peer.String()))
		t.Log("\n" + text)
		wantAll(t, text, "ok kernel", "large GSO", "ok subnet manager", "0x8020 on soft0:1 has MTU 2048", "no conflict", "answers 2044 bytes")
	}
	scene.Talk(t, p.near, p.far)
}

// A killed agent's memberships stay with the manager, where they change only if doctor
// changes them.
func TestDoctorChangesNoMembership(t *testing.T) {
	t.Parallel()
	node := busyNode(t)
	scene.Must(t, node.Agent.Kill())
	node.Agent = nil
	before := scene.Fabric(t, node.Lab).Groups
	wantRefusal(t, doctor(node, "--pkey", "0x8020"), "ok broadcast group 0x8020")
	if changes := cmp.Diff(before, scene.Fabric(t, node.Lab).Groups); changes != "" {
		t.Errorf("the groups have changed:\n%s", changes)
	}
}
