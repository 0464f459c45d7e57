//go:build system

// Package subnet tests the agent as a citizen of a subnet: beside standard hosts, in
// multicast groups, through port events and on several cards.
package subnet

import (
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
	"github.com/ib-cni/ib-cni/test/stdhost"
)

const red = scene.Red

var must = scene.Must

func TestMain(m *testing.M) {
	lab.Isolate()
	// The tests mostly wait, so more can run than there are cores.
	if err := flag.Set("test.parallel", "4"); err != nil {
		panic(err)
	}
	m.Run()
}

func controls(l *lab.Lab) fabric.Controls { return fabric.NewClient(l.Fabric.Dir) }

// twoPods starts two nodes with a pod each.
func twoPods(t *testing.T, keys ...string) (l *lab.Lab, a, b *lab.Pod) {
	t.Helper()
	left, right := scene.TwoNodes(t, scene.Partitions)
	return left.Lab, scene.Pod(t, left, "a", red, keys...), scene.Pod(t, right, "b", red, keys...)
}

func await(t *testing.T, try func() error) {
	t.Helper()
	must(t, lab.Eventually(try))
}

type members = map[ib.GUID]ib.JoinState

// groupOf returns the subnet manager's view of an IP group, which is zero if there is none.
func groupOf(status fabric.Status, group netip.Addr) fabric.GroupStatus {
	mgid := stdhost.MGID(red, group)
	for _, candidate := range status.Groups {
		if candidate.MGID == mgid {
			return candidate
		}
	}
	return fabric.GroupStatus{}
}

func awaitMembers(t *testing.T, l *lab.Lab, want members, groups ...netip.Addr) {
	t.Helper()
	await(t, func() error {
		status := scene.Fabric(t, l)
		for _, group := range groups {
			if got := groupOf(status, group).Members; !maps.Equal(got, want) {
				return fmt.Errorf("group %s has the members %v, want %v", group, got, want)
			}
		}
		return nil
	})
}

func wantRefusal(t *testing.T, err error, words string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want an error that says %q", err, words)
	}
	t.Log(err)
}

// awaitCutOff waits until a node's agent has noticed that its partition cannot work.
func awaitCutOff(t *testing.T, node *lab.Node) {
	t.Helper()
	await(t, func() error {
		report, err := agent.FetchReport(node.RunDir) // `status` fails with no active port
		must(t, err)
		for _, status := range report.Partitions {
			if status.Problem != "" {
				return nil
			}
		}
		return fmt.Errorf("%s reports no problem", node.Name)
	})
}

func wantText(text, words string) error {
	if !strings.Contains(text, words) {
		return fmt.Errorf("%q does not say %q", text, words)
	}
	return nil
}
