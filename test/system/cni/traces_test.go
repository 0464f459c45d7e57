//go:build system

package cni

import (
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func glob(t *testing.T, dir, pattern string) []string {
	t.Helper()
	names, err := fs.Glob(os.DirFS(dir), pattern)
	must(t, err)
	return names
}

func links(in *lab.Namespace) (names []string, err error) {
	err = in.Do(func() error {
		all, err := net.Interfaces()
		for _, link := range all {
			if link.Flags&net.FlagLoopback == 0 {
				names = append(names, link.Name)
			}
		}
		return err
	})
	return names, err
}

// traces lists what attachments put on a node, as the kernel and the file system
// tell it: records, leases, namespaces, links, routes and the words of the filters.
func traces(t *testing.T, node *lab.Node, pods ...*lab.Pod) (found []string, err error) {
	pins := glob(t, node.RunDir, "netns/*")
	found = slices.Concat(pins, glob(t, node.RunDir, "attachments/*"), glob(t, leaseDir(node), "*/[1f]*"))
	namespaces := []*lab.Namespace{node.Namespace}
	for _, pin := range pins {
		namespaces = append(namespaces, &lab.Namespace{Name: pin, Path: filepath.Join(node.RunDir, pin)})
	}
	for _, in := range namespaces {
		text, err := in.Run("sh", "-ec", "ip -br link | sed '/^lo /d; s/ .*//'; ip route; ip -6 route; nft --stateless list ruleset")
		if err != nil {
			return nil, err
		}
		found = append(found, strings.FieldsFunc(text, func(r rune) bool { return r <= ' ' || r == ',' })...)
	}
	for _, pod := range pods {
		names, err := links(pod.Namespace)
		if err != nil {
			return nil, err
		}
		found = append(found, names...)
	}
	slices.Sort(found)
	return found, nil
}

func awaitTraces(t *testing.T, want []string, node *lab.Node, pods ...*lab.Pod) {
	t.Helper()
	must(t, lab.Eventually(func() error {
		got, err := traces(t, node, pods...)
		if err == nil && !slices.Equal(got, want) {
			err = fmt.Errorf("%s has more (+) or less (-) than it should:\n%s", node.Name, cmp.Diff(want, got))
		}
		return err
	}))
}

// memberships lists a node's groups, as the subnet manager and the journal have them.
func memberships(t *testing.T, node *lab.Node) []string {
	found := glob(t, node.RunDir, "groups/*/*/*")
	for _, group := range scene.Fabric(t, node.Lab).Groups {
		if group.Members[node.GUID] != 0 {
			found = append(found, group.MGID.String())
		}
	}
	return found
}

// awaitBare waits until a node and those pods are as if nothing had been added.
func awaitBare(t *testing.T, node *lab.Node, pods ...*lab.Pod) {
	t.Helper()
	awaitTraces(t, nil, node, pods...)
	must(t, lab.Eventually(func() error {
		if groups := memberships(t, node); len(groups) > 0 {
			return fmt.Errorf("%s is still in %v", node.Name, groups)
		}
		return nil
	}))
}
