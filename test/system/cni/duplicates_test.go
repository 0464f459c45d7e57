//go:build system

package cni

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
	"github.com/ib-cni/ib-cni/test/stdhost"
)

// standardHost starts a host on the partition that is not one of ours.
func standardHost(t *testing.T, l *lab.Lab, addresses ...string) *stdhost.Host {
	config := stdhost.Config{GUID: 0x200001, PKey: red}
	for _, address := range addresses {
		config.Addresses = append(config.Addresses, netip.MustParsePrefix(address))
	}
	host, err := stdhost.Start(l, "host", config)
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(host.Err(), host.Close())) })
	return host
}

// Not parallel, as the default window leaves the machine only 50 ms.
func TestASlowHolderIsFound(t *testing.T) {
	node := oneNode(t)
	host := standardHost(t, node.Lab, "10.60.1.1/16", "fd60::1:1/64")
	host.DelayAnswers(50 * time.Millisecond)
	pod, _ := prepare(t, node, scene.Network(node, red))
	for _, config := range []string{
		scene.Network(node, red, wish("10.60.1.1")),
		scene.Network(node, red, wish("fd60::1:1")),
		scene.Config("fixed", red, `"ipam": {"type": "static", "addresses": [{"address": "10.60.1.1/16"}]}`),
	} {
		var err error
		for attempt := 1; attempt <= 3 && err == nil; attempt++ {
			if err = newCall(pod, api.Add, config).run(); err == nil {
				t.Logf("attempt %d missed the holder", attempt)
				must(t, newCall(pod, api.Del, config).run())
			}
		}
		wantCode(t, err, api.CodeAddressInUse, host.Address().GID.GUID().String(), host.Address().QPN.String())
		awaitBare(t, node, pod)
	}
	got := scene.Addrs(scene.Pod(t, node, "next", red, `"probeWindow": "1s"`))
	if want := []netip.Addr{addr("10.60.1.2"), addr("fd60::1:2")}; !slices.Equal(got, want) {
		t.Errorf("built-in IPAM gave %v, want %v", got, want)
	}
}

func TestTwoNodesWithOneRange(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	config := scene.Network(left, red, `"probeWindow": "1s"`)
	pods := make([]*lab.Pod, 12)
	var adds errgroup.Group
	for i := range pods {
		adds.Go(func() (err error) {
			pods[i], err = []*lab.Node{left, right}[i%2].AddPod("pod", config)
			return err
		})
	}
	must(t, adds.Wait())
	wantDistinct(t, pods)
	for i, pod := range pods {
		reach(t, pods[i^1].Namespace, pod)
		must(t, pod.Attachments[0].Check())
	}
	for _, taken := range scene.Addrs(pods[0]) {
		err := newCall(pods[1], api.Add, scene.Network(left, red, patientProbe, wish(taken.String())), "CNI_IFNAME=net1").run()
		wantCode(t, err, api.CodeAddressInUse, taken.String(), left.GUID.String())
	}
	err := newCall(pods[2], api.Add, scene.Network(left, red, wish(pods[0].IPv4().String())), "CNI_IFNAME=net1").run()
	wantCode(t, err, api.CodeAddressInUse, "lab/pod")
}

func wantDistinct(t *testing.T, pods []*lab.Pod) {
	t.Helper()
	seen := make(map[netip.Addr]bool)
	for _, pod := range pods {
		for _, address := range scene.Addrs(pod) {
			seen[address] = true
		}
	}
	if len(seen) != 2*len(pods) {
		t.Fatalf("%d dual-stack pods have %d addresses between them", len(pods), len(seen))
	}
}

func TestALaterConflictShows(t *testing.T) {
	t.Parallel()
	node, other := scene.TwoNodes(t, scene.Partitions)
	for family := range 2 {
		pod := scene.Pod(t, node, "victim", red)
		taken, holder := scene.Addrs(pod)[family].String(), other.GUID.String()
		must(t, pod.Attachments[0].Check())
		intruder := scene.Pod(t, other, "intruder", red, noProbe, wish(taken))
		holds(t, "CHECK fails", func() bool { return pod.Attachments[0].Check() != nil })
		wantCode(t, pod.Attachments[0].Check(), api.CodeBroken, taken, holder)
		wantText(t, scene.Report(t, node).Pods[0].Problem, taken, holder)
		table, err := lab.Output(node.AgentCommand("status"))
		must(t, err)
		wantText(t, table, taken+" is in use")
		must(t, errors.Join(intruder.Delete(), pod.Delete()))
	}
}

func TestAnAddressMovesWithinASecond(t *testing.T) {
	t.Parallel()
	from, to := scene.TwoNodes(t, scene.Partitions)
	third := scene.Node(t, from.Lab, "third", lab.NodeConfig{})
	clients := []*lab.Namespace{
		scene.Pod(t, from, "left", red).Namespace, scene.Pod(t, to, "right", red).Namespace, scene.Pod(t, third, "third", red).Namespace,
		standardHost(t, from.Lab, "10.60.99.1/16", "fd60::99:1/64").Namespace,
	}
	// Every client calls both addresses, and so has them in its neighbour table after.
	settle := func(node *lab.Node) (*lab.Pod, time.Duration) {
		pod := scene.Pod(t, node, "mover", red, wish("10.60.7.7", "fd60::7:7"))
		start, ctx := time.Now(), scene.Patient(t)
		var calls errgroup.Group
		for _, client := range clients {
			for _, address := range scene.Addrs(pod) {
				calls.Go(func() error { return client.EchoUDP(ctx, pod.Namespace, address, 64) })
			}
		}
		must(t, calls.Wait())
		return pod, time.Since(start)
	}
	pod, _ := settle(from)
	var times []string
	for range 3 {
		must(t, pod.Delete())
		var took time.Duration
		pod, took = settle(to)
		t.Logf("all reach the address on %s %v after ADD", to.Name, took)
		if took < time.Second {
			return
		}
		from, to, times = to, from, append(times, took.String())
	}
	t.Errorf("three moves took %s", strings.Join(times, ", "))
}
