//go:build system

// Package operator tests what an operator uses: status, doctor, capture, metrics, logs
// and the packages.
package operator

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const checkout = "../../../"

func TestMain(m *testing.M) {
	lab.Isolate()
	os.Exit(m.Run())
}

// A pair is two nodes, each with a pod on scene.Red.
type pair struct {
	left, right *lab.Node
	near, far   *lab.Pod
}

func newPair(t *testing.T, partitions string, args ...string) (p pair) {
	t.Helper()
	p.left, p.right = scene.TwoNodes(t, partitions, args...)
	p.near, p.far = scene.Pod(t, p.left, "near", scene.Red), scene.Pod(t, p.right, "far", scene.Red)
	return p
}

func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	text, err := lab.Output(cmd)
	scene.Must(t, err)
	return text
}

// wantAll takes any run of white space for one space.
func wantAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), part) {
			t.Errorf("no %q in\n%s", part, text)
		}
	}
}

func wantRefusal(t *testing.T, cmd *exec.Cmd, parts ...string) {
	t.Helper()
	if _, err := lab.Output(cmd); err == nil {
		t.Errorf("%s succeeded", cmd)
	} else {
		wantAll(t, strings.TrimPrefix(err.Error(), cmd.String()), parts...)
	}
}
