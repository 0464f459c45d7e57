//go:build system

package soak

import (
	"bufio"
	"context"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// usage is what an agent's process holds.
type usage struct{ descriptors, goroutines int }

func (n *node) usage(t *testing.T) (u usage) {
	t.Helper()
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", n.Agent.PID()))
	scene.Must(t, err)
	for _, path := range paths {
		// The model keeps two of these for each peer that it has met, until that one goes.
		if target, err := os.Readlink(path); err == nil && target != "anon_inode:[eventfd]" {
			u.descriptors++
		}
	}
	client := http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			return n.Dial(ctx, network, address)
		},
	}}
	response, err := client.Get("http://" + metricsAddress + "/metrics")
	scene.Must(t, err)
	defer response.Body.Close()
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		_, _ = fmt.Sscanf(lines.Text(), "go_goroutines %d", &u.goroutines) // one line matches
	}
	if u.goroutines == 0 {
		t.Fatal("the metrics do not count goroutines")
	}
	return u
}

func awaitEmpty(t *testing.T, n *node) {
	t.Helper()
	scene.Must(t, lab.Eventually(func() error {
		if report := scene.Report(t, n.Node); len(report.Pods)+len(report.Partitions) > 0 {
			return fmt.Errorf("%s still has %v in %d partitions", n.Name, report.Pods, len(report.Partitions))
		}
		return filepath.WalkDir(n.RunDir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() && filepath.Dir(path) != n.RunDir {
				return fmt.Errorf("%s is left", path) // a record, a namespace with its links, or a membership
			}
			return err
		})
	}))
}

// fillRange shows that every address can still be had, and every link has its pod.
func fillRange(t *testing.T, n *node) {
	t.Helper()
	for _, pkey := range partitions {
		var pods []*lab.Pod
		for range rangeSize - 1 {
			pods = append(pods, scene.PodWith(t, n.Node, "filler", n.network(pkey)))
		}
		bridge := lab.Namespace{Path: filepath.Join(n.RunDir, "netns", scene.Partition(t, n.Node, pkey).String())}
		if links := scene.IP(t, &bridge, "-oneline link show"); strings.Count(links, ": ibpod") != rangeSize {
			t.Errorf("%d pods have these links:\n%s", rangeSize, links)
		}
		for _, pod := range pods {
			scene.Must(t, pod.Delete())
		}
	}
}

func checkNothingIsLeft(t *testing.T, nodes []*node, idle usage) {
	t.Helper()
	for _, n := range nodes {
		awaitEmpty(t, n)
		scene.Must(t, lab.Eventually(func() error {
			for _, group := range scene.Fabric(t, n.Lab).Groups {
				if state, member := group.Members[n.GUID]; member {
					return fmt.Errorf("%s is still in group %s, as %v", n.Name, group.MGID, state)
				}
			}
			if now := n.usage(t); now.descriptors > idle.descriptors || now.goroutines > idle.goroutines {
				return fmt.Errorf("the agent on %s holds %+v, where one held %+v at the start", n.Name, now, idle)
			}
			return nil
		}))
	}
}

// checkNoBadChecksum finds the corruption that a pod's kernel has kept from its readers.
func checkNoBadChecksum(t *testing.T, pod *lab.Pod) {
	t.Helper()
	text, err := pod.Run("nstat", "--ignore", "--noupdate")
	scene.Must(t, err)
	lines := strings.Split(text, "\n")
	if bad := slices.DeleteFunc(lines, func(line string) bool { return !strings.Contains(line, "CsumErrors") }); len(bad) > 0 {
		t.Errorf("%s has counted %q", pod.Name, bad)
	}
}
