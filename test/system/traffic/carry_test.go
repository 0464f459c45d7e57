//go:build system

package traffic

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const gibibyte, bulk = 1 << 30, 64 << 20

func TestAcrossNodes(t *testing.T) {
	scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
		client, server := pair(t, mode.Key)
		scene.Talk(t, client, server)
		scene.Talk(t, server, client)
		before := scene.Fabric(t, client.Node.Lab).Port(server.Node.GUID).Counters.ReceivedBytes
		scene.Bulk(t, client, server, red, server.IPv4(), gibibyte, mode.Reach)
		if got := scene.Fabric(t, client.Node.Lab).Port(server.Node.GUID).Counters.ReceivedBytes - before; got < gibibyte {
			t.Errorf("the fabric delivered only %d bytes", got)
		}
		scene.Bulk(t, client, server, red, server.IPv6(), bulk, mode.Reach)
		for i, addr := range scene.Addrs(server) {
			sendSegmented(t, client, server, addr)
			must(t, scene.Multicast(scene.Patient(t), client, server, scene.Groups[i], 1000))
		}
	})
}

func TestOnOneNode(t *testing.T) {
	scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
		node := scene.Node(t, scene.Lab(t, lab.Config{Partitions: scene.Partitions}), "node", lab.NodeConfig{})
		client, server := scene.Pod(t, node, "client", red, mode.Key), scene.Pod(t, node, "server", red, mode.Key)
		datagrams, frames := scene.Sent(t, node, red, func() {
			scene.Talk(t, client, server)
			must(t, client.TransferTCP(scene.Patient(t), server.Namespace, server.IPv4(), gibibyte))
			for _, addr := range scene.Addrs(server) {
				sendSegmented(t, client, server, addr)
			}
		})
		// Probes and group reports leave the node; a single large ping would be more.
		if frames.Packets > 0 || datagrams.Bytes > 20000 {
			t.Errorf("traffic left the node: %+v in datagrams, %+v in frames", datagrams, frames)
		}
	})
}

func TestFramesAbove64KiB(t *testing.T) {
	client, server := pair(t)
	for _, addr := range scene.Addrs(server) {
		scene.LargeFrames(t, client, server, red, addr, bulk)
	}
}

func TestWorkers(t *testing.T) {
	for _, workers := range [][2]int{{1, 1}, {4, 4}, {3, 1}, {1, 3}} {
		t.Run(fmt.Sprint(workers[0], " to ", workers[1]), func(t *testing.T) {
			scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
				l := scene.Lab(t, lab.Config{Partitions: scene.Partitions})
				var pods [2]*lab.Pod
				for i, count := range workers {
					node := scene.Node(t, l, fmt.Sprint("node", i), lab.NodeConfig{Args: []string{fmt.Sprint("--workers=", count)}})
					pods[i] = scene.Pod(t, node, "pod", red, mode.Key)
					if got := scene.Partition(t, node, red).Instance.Workers; got != count {
						t.Fatalf("%d workers, want %d", got, count)
					}
				}
				scene.Talk(t, pods[0], pods[1])
				const flows = 8
				done, ctx := make(chan error, flows), scene.Patient(t)
				for i := range flows {
					go func() { done <- pods[0].TransferTCP(ctx, pods[1].Namespace, scene.Addrs(pods[1])[i%2], 8<<20) }()
				}
				for range flows {
					must(t, <-done)
				}
				scene.Bulk(t, pods[0], pods[1], red, pods[1].IPv4(), 16<<20, mode.Reach)
			})
		})
	}
}

func TestDatagramPeer(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	auto, plain := scene.Pod(t, left, "auto", red), scene.Pod(t, right, "plain", red, scene.Datagram.Key)
	for _, ends := range [][2]*lab.Pod{{auto, plain}, {plain, auto}} {
		scene.Talk(t, ends[0], ends[1])
		for _, addr := range scene.Addrs(ends[1]) {
			scene.Bulk(t, ends[0], ends[1], red, addr, 16<<20, ipoib.ReachDatagram)
		}
	}
}

func TestPodsOwnTunnel(t *testing.T) {
	scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
		client, server := pair(t, mode.Key)
		for family, addr := range scene.Addrs(server) {
			scene.AwaitReach(t, client, red, addr, mode.Reach)
			for i, ends := range [][2]*lab.Pod{{client, server}, {server, client}} {
				in := ends[0].Namespace
				scene.IP(t, in, "link add vx%d up type vxlan id %[1]d dstport 4789 dev eth0 remote %s", family+1, scene.Addrs(ends[1])[family])
				scene.IP(t, in, "address add 192.168.%d.%d/24 dev vx%[1]d", family+1, i+1)
			}
			inner := netip.AddrFrom4([4]byte{192, 168, byte(family + 1), 2})
			scene.TalkTo(t, client, server, inner)
			must(t, client.TransferTCP(scene.Patient(t), server.Namespace, inner, bulk))
		}
	})
}

func TestLinkLocalAddresses(t *testing.T) {
	t.Parallel()
	scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
		client, server := pair(t, mode.Key)
		linkLocal(t, client)
		addr := linkLocal(t, server)
		must(t, client.Ping(scene.Patient(t), addr.WithZone("eth0"), 5000))
		if scene.Reach(t, client.Node, red, addr) == "" {
			t.Errorf("status lacks the neighbour %s", addr)
		}
	})
}

// linkLocal waits until a pod may use its link-local address.
func linkLocal(t *testing.T, pod *lab.Pod) (addr netip.Addr) {
	must(t, lab.Eventually(func() error {
		var name, state, text string
		line := scene.IP(t, pod.Namespace, "-brief -6 address show dev eth0 scope link -tentative")
		_, _ = fmt.Sscan(line, &name, &state, &text) // an empty text fails below
		prefix, err := netip.ParsePrefix(text)
		addr = prefix.Addr()
		return err
	}))
	return addr
}
