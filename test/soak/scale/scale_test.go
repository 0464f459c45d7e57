//go:build soak

// Package scale measures the memory of one agent in a large cluster.
package scale

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// mostWorkers is what an agent picks on a large machine.
const mostWorkers = 4

func TestMain(m *testing.M) {
	lab.Isolate()
	os.Exit(m.Run())
}

func addAgent(t *testing.T, l *lab.Lab, workers int) *lab.Node {
	return scene.Node(t, l, "measured", lab.NodeConfig{Args: []string{"--workers", fmt.Sprint(workers)}})
}

func addPods(t *testing.T, node *lab.Node, count int, config func(int) string) []*lab.Pod {
	pods := make([]*lab.Pod, count)
	var adds errgroup.Group
	adds.SetLimit(8)
	for i := range pods {
		adds.Go(func() (err error) {
			pods[i], err = node.AddPod(fmt.Sprint("pod", i), config(i))
			return err
		})
	}
	scene.Must(t, adds.Wait())
	return pods
}

func TestIdlePartitions(t *testing.T) {
	const partitions, limit = 128, 512 * mebibyte
	var conf strings.Builder
	for i := range partitions {
		fmt.Fprintf(&conf, "p%d=%#x, ipoib : ALL=full;\n", i, 0x8100+i)
	}
	node := addAgent(t, scene.Lab(t, lab.Config{Partitions: conf.String()}), mostWorkers)
	addPods(t, node, partitions, func(i int) string {
		return scene.Config(fmt.Sprint("net", i), 0x8100+ib.PKey(i), `"subnets": ["10.60.0.0/16"], "ranges": ["10.60.1.0/24"]`)
	})
	used := measure(t, node)
	if t.Log(used); used.total() > limit {
		t.Errorf("that is over %d MiB", limit/mebibyte)
	}
	start, old := time.Now(), node.Agent
	scene.Must(t, node.Start())
	scene.Must(t, node.Agent.AwaitLog("Serving"))
	t.Logf("a successor took them all over in %v", time.Since(start).Round(time.Millisecond))
	scene.Must(t, old.Stop())
}

// One worker has fewer connections than peers, and four take the most memory.
func TestAThousandPeers(t *testing.T) {
	for _, workers := range []int{1, mostWorkers} {
		t.Run(fmt.Sprint("workers=", workers), func(t *testing.T) { serveAThousandPeers(t, workers) })
	}
}

func serveAThousandPeers(t *testing.T, workers int) {
	const (
		podCount, peerCount, limit = 250, 1000, 256 * mebibyte
		connectionsPerWorker       = 2 * 512
	)
	l := scene.Lab(t, lab.Config{Partitions: scene.Partitions})
	node := addAgent(t, l, workers)
	pods := addPods(t, node, podCount, func(int) string { return scene.Network(node, scene.Red) })
	// Light peers take small frames only, so a second real agent brings the large ones.
	bulk := scene.Pod(t, scene.Node(t, l, "bulk", lab.NodeConfig{}), "bulk", scene.Red)
	scene.Talk(t, pods[0], bulk)
	instance := func() *ipoib.Status { return scene.Partition(t, node, scene.Red).Instance }
	address := instance().Address
	time.Sleep(ipoib.HandoverLinger) // for the pods' announcements to end

	peers := make([]*peer, peerCount)
	for i := range peers {
		peers[i] = startPeer(t, l, i, ipoib.NeighbourStatus{Addr: pods[i%podCount].IPv4(), Address: address})
	}
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var load sync.WaitGroup
	echoed := make([]atomic.Int64, peerCount)
	conns := make([]net.Conn, peerCount)
	for i, p := range peers {
		conns[i] = connect(t, pods[i%podCount], p)
	}
	var connections int
	if bound := workers * connectionsPerWorker; bound < 2*peerCount {
		// Before the load, under which connections come and go.
		scene.Must(t, lab.Eventually(func() error {
			echoOnce(conns)
			if connections = instance().Connections; connections < bound {
				return fmt.Errorf("%d connections do not reach the bound of %d, so nothing would show that it holds", connections, bound)
			}
			return nil
		}))
	}
	for i, conn := range conns {
		context.AfterFunc(ctx, func() { conn.Close() })
		load.Go(func() { converse(ctx, conn, &echoed[i]) })
	}
	for _, pod := range pods[:4] {
		load.Go(func() { keepTransferring(ctx, t, pod, bulk, bulk.IPv4()) })
		load.Go(func() { keepTransferring(ctx, t, bulk, pod, pod.IPv6()) })
		flood, err := pod.Dial(ctx, "udp", netip.AddrPortFrom(bulk.IPv4(), 9).String())
		scene.Must(t, err)
		load.Go(func() {
			defer flood.Close()
			for datagram := make([]byte, 60_000); ctx.Err() == nil; {
				_, _ = flood.Write(datagram) // it is there to fill the queues
			}
		})
	}

	var peak footprint
	for start := time.Now(); time.Since(start) < 15*time.Second; time.Sleep(250 * time.Millisecond) {
		peak.raiseTo(measure(t, node))
		connections = max(connections, instance().Connections)
	}
	stop()
	load.Wait()
	var total, silent int64
	for i := range echoed {
		if total += echoed[i].Load(); echoed[i].Load() == 0 {
			silent++
		}
	}
	t.Logf("%d datagrams came back, over up to %d connections; the peak was %v", total, connections, peak)
	if peak.total() > limit || connections > workers*connectionsPerWorker || silent > 0 {
		t.Errorf("want up to %d MiB and %d connections, and no peer silent where %d were", limit/mebibyte, workers*connectionsPerWorker, silent)
	}

	// The sender closes a connection. If its goodbye is lost, the receiver does, later.
	time.Sleep(40 * time.Second)
	t.Logf("%d connections are open after 40 s idle", instance().Connections)
	scene.Must(t, lab.Eventually(func() error {
		if open := instance().Connections; open > 0 {
			time.Sleep(time.Second)
			return fmt.Errorf("%d idle connections are open", open)
		}
		return nil
	}))
}

// connect uses a permanent neighbour entry, since all namespaces share the machine's
// limit on the others.
func connect(t *testing.T, pod *lab.Pod, p *peer) net.Conn {
	scene.Must(t, pod.Do(func() error {
		link, err := netlink.LinkByName("eth0")
		if err != nil {
			return err
		}
		return netlink.NeighSet(&netlink.Neigh{LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: p.addr.AsSlice(), HardwareAddr: remoteMAC(p.addr)})
	}))
	p.greet()
	scene.Must(t, lab.Eventually(func() error {
		if !p.answered.Load() {
			p.greet()
			return fmt.Errorf("%s does not answer %s", pod.Name, p.addr)
		}
		return nil
	}))
	conn, err := pod.Dial(t.Context(), "udp", netip.AddrPortFrom(p.addr, 7).String())
	scene.Must(t, err)
	return conn
}

// echoOnce gives each peer, and the agent, cause to connect.
func echoOnce(conns []net.Conn) {
	datagram := make([]byte, 1)
	for _, conn := range conns {
		_, _ = conn.Write(datagram) // a failure shows as a missing connection
		_ = conn.SetReadDeadline(time.Now().Add(time.Second))
		_, _ = conn.Read(datagram)
	}
}

// converse sends bursts, each as soon as the last is back or given up.
func converse(ctx context.Context, conn net.Conn, echoed *atomic.Int64) {
	const burst = 8
	for datagram := make([]byte, 2000); ctx.Err() == nil; {
		for range burst {
			_, _ = conn.Write(datagram) // a failure shows as a loss
		}
		_ = conn.SetReadDeadline(time.Now().Add(time.Second))
		for range burst {
			if _, err := conn.Read(datagram); err == nil {
				echoed.Add(1)
			}
		}
	}
}

func keepTransferring(ctx context.Context, t *testing.T, from, to *lab.Pod, addr netip.Addr) {
	for ctx.Err() == nil {
		if err := from.TransferTCP(ctx, to.Namespace, addr, 256<<20); errors.Is(err, lab.ErrCorrupt) && ctx.Err() == nil {
			t.Error(err)
		}
	}
}
