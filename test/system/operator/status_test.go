//go:build system

package operator

import (
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func TestStatus(t *testing.T) {
	t.Parallel()
	p := newPair(t, scene.Partitions)
	scene.AwaitReach(t, p.near, scene.Red, p.far.IPv4(), ipoib.ReachConnected)
	text := output(t, p.left.AgentCommand("status"))
	t.Log("\n" + text)
	wantAll(t, text, "active 100 Gb/s", "0x8010,0x8020", "soft0:1/0x8010 up auto full 1", "mad joined", "lab/near net-0x8010 eth0",
		p.far.IPv4().String()+" soft0:1/0x8010 connected", "connected sent")

	watch, err := p.left.Lab.Start("watch", p.left.AgentCommand("status", "--watch", "--interval", "100ms"))
	scene.Must(t, errors.Join(err, watch.AwaitLog("BITS/S")))
	scene.Must(t, errors.Join(p.left.Agent.Stop(), watch.AwaitLog("is not running"), p.left.Start()))
	scene.Must(t, watch.Await(func() error {
		if log := watch.Log(); strings.LastIndex(log, "BITS/S") < strings.LastIndex(log, "is not running") {
			return errors.New("it has not found the new agent")
		}
		return nil
	}))
	if listening := output(t, p.left.Command("ss", "--listening", "--tcp", "--no-header")); listening != "" {
		t.Errorf("the agent listens unasked:\n%s", listening)
	}
}

func TestLogsSpeakOncePerChange(t *testing.T) {
	t.Parallel()
	node := bareNode(t, scene.Partitions)
	node.Args = []string{"--log-format", "json"}
	scene.Must(t, node.Start())
	scene.Pod(t, node, "pod", scene.Red)
	// Longer than the agent's retries and its looks at the subnet manager.
	const severalRounds = 3 * time.Second
	settled := node.Agent.Log()
	time.Sleep(severalRounds)
	scene.Must(t, node.SetLink(false))
	awaitReport(t, node, isCutOff)
	time.Sleep(severalRounds)
	scene.Must(t, node.SetLink(true))
	awaitReport(t, node, func(report agent.Report) bool { return !isCutOff(report) })
	scene.Must(t, node.Agent.AwaitLog("back on the fabric"))

	flap := strings.TrimPrefix(node.Agent.Log(), settled)
	t.Log("\n" + node.Agent.Log())
	wantAll(t, flap, "cut off", "is down")
	if warnings := strings.Count(flap, `"msg":"The partition is cut off`); warnings != 1 {
		t.Errorf("one flap gave %d warnings", warnings)
	}
	said := make(map[string]bool)
	for line := range strings.Lines(flap) {
		var entry struct{ Msg, Error string }
		scene.Must(t, json.Unmarshal([]byte(line), &entry))
		if said[fmt.Sprint(entry)] {
			t.Errorf("said again: %s", line)
		}
		said[fmt.Sprint(entry)] = true
	}
}

func TestEveryCommandHasExamples(t *testing.T) {
	t.Parallel()
	const program = checkout + "bin/ib-agent"
	for _, command := range []string{"", "run", "status", "doctor", "capture", "completion"} {
		wantAll(t, output(t, exec.Command(program, strings.Fields(command+" --help")...)), "Examples:")
	}
	wantAll(t, output(t, exec.Command(program, "__complete", "doctor", "--pe")), "--peer")
	for _, program := range []string{program, checkout + "bin/ib-fabric"} {
		script := exec.Command("bash", "-n")
		script.Stdin = strings.NewReader(output(t, exec.Command(program, "completion", "bash")))
		_, err := lab.Output(script)
		scene.Must(t, err)
	}
}
