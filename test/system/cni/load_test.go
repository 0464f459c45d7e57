//go:build system

package cni

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// These tests are not parallel, since each fills the machine.

func TestABurstOfAdds(t *testing.T) {
	node, other := scene.TwoNodes(t, scene.Partitions)
	peer := scene.Pod(t, other, "peer", red)
	pods, attachments := make([]*lab.Pod, 250), make([]*lab.Attachment, 250)
	for i := range pods {
		pods[i], attachments[i] = prepare(t, node, scene.Network(node, red))
	}
	atOnce := func(f func(*lab.Attachment) error) {
		var calls errgroup.Group
		for _, attachment := range attachments {
			calls.Go(func() error { return f(attachment) })
		}
		must(t, calls.Wait())
	}
	atOnce((*lab.Attachment).Add)
	wantDistinct(t, pods)
	// The kernel's neighbour tables are shared by all namespaces, and hold 1,024 entries.
	for i, pod := range pods {
		for _, address := range scene.Addrs(pod) {
			must(t, peer.EchoUDP(scene.Patient(t), pod.Namespace, address, 64))
		}
		if i%50 == 0 {
			scene.IP(t, peer.Namespace, "neigh flush all")
		}
	}
	atOnce((*lab.Attachment).Del)
	awaitBare(t, node, pods...)
}

// usage returns the agent's open descriptors and its resident heap and stacks.
func usage(t *testing.T, node *lab.Node) (descriptors, kib int) {
	dir := fmt.Sprint("/proc/", node.Agent.PID())
	text, err := os.ReadFile(dir + "/status")
	must(t, err)
	_, line, _ := strings.Cut(string(text), "RssAnon:")
	_, err = fmt.Sscan(line, &kib)
	must(t, err)
	return len(glob(t, dir, "fd/*")), kib
}

func TestAThousandCyclesStayFlat(t *testing.T) {
	const lanes, warmUp, cycles, slackKiB = 4, 200, 1000, 8 << 10
	node := oneNode(t)
	config := scene.Network(node, red)
	keeper := scene.PodWith(t, node, "keeper", config)
	before, err := traces(t, node)
	must(t, err)
	pods := make([]*lab.Pod, lanes)
	for i := range pods {
		pods[i], _ = prepare(t, node, config)
	}
	cycle := func(from, to int) {
		var calls errgroup.Group
		for lane, pod := range pods {
			calls.Go(func() error {
				for i := from + lane; i < to; i += lanes {
					for _, verb := range []api.Verb{api.Add, api.Del} {
						if err := newCall(pod, verb, config, fmt.Sprint("CNI_CONTAINERID=c", i)).run(); err != nil {
							return fmt.Errorf("%s %d: %w", verb, i, err)
						}
					}
				}
				return nil
			})
		}
		must(t, calls.Wait())
		awaitTraces(t, before, node, pods...)
	}
	cycle(0, warmUp)
	descriptors, kib := usage(t, node)
	cycle(warmUp, warmUp+cycles)
	// Up to 64 spare IPv6 addresses have a group and two files each. This is not waited
	// for: groups that merely expire use up the subnet's multicast LIDs meanwhile.
	if groups := memberships(t, node); len(groups) > 2*3*64 {
		t.Errorf("there are %d memberships and files of them", len(groups))
	}
	must(t, lab.Eventually(func() error {
		nowDescriptors, nowKiB := usage(t, node)
		figures := fmt.Sprintf("descriptors %d to %d, KiB %d to %d", descriptors, nowDescriptors, kib, nowKiB)
		if nowDescriptors > descriptors || nowKiB > kib+slackKiB {
			return fmt.Errorf("the agent grew: %s", figures)
		}
		t.Log(figures)
		return nil
	}))
	must(t, keeper.Delete())
	awaitBare(t, node)
}
