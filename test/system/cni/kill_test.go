//go:build system

package cni

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// narrowPipe returns a pipe that holds one write, so its writer keeps pace with its reader.
func narrowPipe(t *testing.T) (reader, writer *os.File) {
	var ends [2]int
	must(t, unix.Pipe2(ends[:], unix.O_DIRECT|unix.O_CLOEXEC))
	_, err := unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, 1)
	must(t, err)
	return os.NewFile(uintptr(ends[0]), "pipe"), os.NewFile(uintptr(ends[1]), "pipe")
}

// killAgentAt runs a call and kills the agent at its step'th netlink message or change
// of a file. strace holds the agent at each, until its line about the last has been
// read. It reports whether the call had that many steps.
func killAgentAt(t *testing.T, step int, node *lab.Node, c *call) (reached bool) {
	lines, writer := narrowPipe(t)
	defer lines.Close()
	pid := strconv.Itoa(node.Agent.PID())
	tracer := exec.Command("strace", "-f", "-p", pid, "-o", "/dev/stdout", "--quiet=exit", "--signal=none", "--successful-only", "--raw=all",
		"--trace=/^(sendto|sendmsg|renameat2?|unlinkat|mount|umount2)$")
	tracer.Stdout = writer
	remarks, err := tracer.StderrPipe()
	must(t, err)
	must(t, tracer.Start())
	must(t, writer.Close())
	remark, _ := bufio.NewReader(remarks).ReadString('\n')
	wantText(t, remark, "attached")

	must(t, c.Start())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_ = c.wait() // either outcome is right
		_ = node.Agent.Signal(unix.SIGKILL)
	}()
	scanner := bufio.NewScanner(lines)
	for step > 0 && scanner.Scan() {
		step--
	}
	_ = node.Agent.Signal(unix.SIGKILL) // it may be dead already
	_, err = io.Copy(io.Discard, lines)
	<-ended
	must(t, err)
	must(t, node.Agent.Kill())
	_ = tracer.Wait() // its status is that of a tracer whose subject was killed
	return step == 0
}

func TestKillingTheAgentAtEachStep(t *testing.T) {
	t.Parallel()
	for name, keys := range map[string][]string{"bridged": {noProbe}, "routed": {noProbe, routed, `"ipMasq": true`}} {
		for _, verb := range []api.Verb{api.Add, api.Del} {
			t.Run(name+"/"+string(verb), func(t *testing.T) {
				t.Parallel()
				// The pod is the node's only one, so ADD's steps include its partition's.
				node := oneNode(t)
				config := scene.Network(node, red, keys...)
				pod, _ := prepare(t, node, config)
				step := 1
				defer func() { t.Logf("killed at %d steps", step-1) }()
				for reached := true; reached; step++ {
					if verb == api.Del {
						must(t, newCall(pod, api.Add, config).run())
					}
					reached = killAgentAt(t, step, node, newCall(pod, verb, config))
					must(t, newCall(pod, api.Del, config).run())
					must(t, node.Start())
					awaitBare(t, node, pod)
				}
				if step <= 3 {
					t.Error("strace saw too few steps")
				}
			})
		}
	}
}

// gatedPlugin is host-local, but for stopping at a gate that the environment names.
const gatedPlugin = `#!/bin/sh
gate() { if [ "$GATE" = "$1" ]; then echo $$ >"$0.pid"; exec sleep 600; fi; }
gate before
%q || exit
gate after
`

var unsentBytes = regexp.MustCompile(`(?m)^u_str +\d+ +[1-9]`)

func TestKillingThePluginAtEachStep(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	gated := filepath.Join(node.Lab.Dir, "gated")
	install(t, gated, fmt.Appendf(nil, gatedPlugin, filepath.Join(node.Lab.PluginPath()[1], "host-local")))
	config := scene.Config("leased", red, hostLocal(node, "gated"), wish("10.60.200.7", "fd60::200:7"))
	pod, _ := prepare(t, node, config)
	exists := func(pattern string) func() bool {
		return func() bool { return len(glob(t, node.RunDir, pattern)) > 0 }
	}
	killWhen := func(c *call, what string, condition func() bool) {
		must(t, c.Start())
		holds(t, what, condition)
		must(t, c.Process.Kill())
		_ = c.Wait() // it was killed
	}
	killAtGate := func(verb api.Verb, gate string) {
		var pid []byte
		killWhen(newCall(pod, verb, config, "GATE="+gate), "the delegate is at its gate", func() bool {
			pid, _ = os.ReadFile(gated + ".pid")
			return len(pid) > 0
		})
		must(t, os.Remove(gated+".pid"))
		holds(t, "the delegate has died too", func() bool {
			program, _ := os.Readlink("/proc/" + strings.TrimSpace(string(pid)) + "/exe")
			return program == ""
		})
	}
	killUnheard := func(verb api.Verb) {
		must(t, node.Agent.Signal(unix.SIGSTOP))
		killWhen(newCall(pod, verb, config), "the request waits for the agent", func() bool {
			text, err := node.Run("ss", "--unix", "--no-header", "state", "established")
			must(t, err)
			// A request that nobody has read counts as the sender's unsent bytes.
			return unsentBytes.MatchString(text)
		})
		must(t, node.Agent.Signal(unix.SIGCONT))
	}
	add := func() { must(t, newCall(pod, api.Add, config).run()) }

	for name, kill := range map[string]func(){
		"ADD, before the lease":  func() { killAtGate(api.Add, "before") },
		"ADD, after the lease":   func() { killAtGate(api.Add, "after") },
		"ADD, request not heard": func() { killUnheard(api.Add) },
		"ADD, probing": func() {
			slow := strings.Replace(config, "{", "{"+patientProbe+",", 1)
			killWhen(newCall(pod, api.Add, slow), "the agent has joined groups", exists("groups/*/*/ff12601b*"))
		},
		"ADD, printing": func() {
			reader, writer := narrowPipe(t)
			defer reader.Close()
			defer writer.Close()
			_, err := writer.WriteString("full")
			must(t, err)
			c := newCall(pod, api.Add, config)
			c.Stdout = writer
			killWhen(c, "the record is written", exists("attachments/*"+api.RecordSuffix))
		},
		"DEL, request not heard":  func() { add(); killUnheard(api.Del) },
		"DEL, before the release": func() { add(); killAtGate(api.Del, "before") },
		"DEL, after the release":  func() { add(); killAtGate(api.Del, "after") },
	} {
		t.Log(name)
		kill()
		must(t, newCall(pod, api.Del, config).run())
		awaitBare(t, node, pod)
	}
	add() // nothing holds the addresses
}
