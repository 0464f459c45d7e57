//go:build system

package isolation

import (
	"errors"
	"maps"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/eoib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func TestQuietPodBesideAFlood(t *testing.T) {
	scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
		left, right := scene.TwoNodes(t, scene.Partitions)
		noisy, quiet := scene.Pod(t, left, "noisy", red, mode.Key), scene.Pod(t, left, "quiet", red, mode.Key)
		sink, server := scene.Pod(t, right, "sink", red, mode.Key), scene.Pod(t, right, "server", red, mode.Key)
		scene.AwaitReach(t, noisy, red, sink.IPv4(), mode.Reach)
		scene.AwaitReach(t, quiet, red, server.IPv4(), mode.Reach)
		staysQuiet(t, noisy, sink, quiet, server, left, right)
	})
}

func TestQuietPodBesideAFloodOverEoIB(t *testing.T) {
	const link = `"link": "eoib"`
	l := scene.Lab(t, lab.Config{Partitions: "Default=0x7fff : ALL=full;\n" + scene.Partitions})
	left := scene.Node(t, l, "left", lab.NodeConfig{Args: []string{"--eoib-gateway", red.String()}})
	right := scene.Node(t, l, "right", lab.NodeConfig{})
	must(t, lab.Eventually(func() error {
		if gateway := scene.Report(t, left).Gateways[0].Running; gateway == nil || gateway.State != eoib.StateActive {
			return errors.New("the gateway is not active")
		}
		return nil
	}))
	noisy, quiet := scene.Pod(t, left, "noisy", red, link), scene.Pod(t, left, "quiet", red, link)
	sink, server := scene.Pod(t, right, "sink", red, link), scene.Pod(t, right, "server", red, link)
	scene.Talk(t, noisy, sink)
	scene.Talk(t, quiet, server)
	staysQuiet(t, noisy, sink, quiet, server, left, right)
}

func staysQuiet(t *testing.T, noisy, sink, quiet, server *lab.Pod, left, right *lab.Node) {
	flood(t, noisy, sink)
	const packets = 1000
	// A process that the machine starves loses everybody's packets, fairly.
	for range 3 {
		before := drops(t, left)["uplink_overflow"]
		lost := packets - trickle(t, quiet, server, packets)
		overflow := drops(t, left)["uplink_overflow"] - before
		t.Logf("the quiet pod lost %d of %d packets; uplink_overflow counted %d", lost, packets, overflow)
		for _, node := range []*lab.Node{left, right} {
			t.Log(node.Name, "dropped", drops(t, node), "and its card", scene.Fabric(t, node.Lab).Port(node.GUID).Counters.Drops)
		}
		if lost < packets/100 && overflow > 0 {
			return
		}
	}
	t.Error("want a loss under 1% beside a flood that overflows the uplink")
}

// drops returns the reasons for which a node's instance has dropped packets.
func drops(t *testing.T, node *lab.Node) map[string]uint64 {
	counts := instanceDrops(t, node)
	maps.DeleteFunc(counts, func(_ string, count uint64) bool { return count == 0 })
	return counts
}

func instanceDrops(t *testing.T, node *lab.Node) map[string]uint64 {
	if over := scene.Report(t, node).Partitions[0].EoIB; over != nil {
		return over.Drops
	}
	return scene.Partition(t, node, red).Instance.Drops
}

func connectUDP(t *testing.T, from, to *lab.Pod) (sender net.Conn, receiver *net.UDPConn) {
	receiver, err := to.ListenUDP(netip.AddrPortFrom(to.IPv4(), 0))
	must(t, err)
	sender, err = from.Dial(t.Context(), "udp", receiver.LocalAddr().String())
	must(t, err)
	t.Cleanup(func() { sender.Close(); receiver.Close() })
	return sender, receiver
}

// flood sends as fast as it can until the test ends.
func flood(t *testing.T, from, to *lab.Pod) {
	var senders sync.WaitGroup
	for range 3 {
		conn, _ := connectUDP(t, from, to)
		senders.Go(func() {
			// In fragments, one call makes thirty packets.
			for datagram := make([]byte, 60000); t.Context().Err() == nil; {
				_, _ = conn.Write(datagram) // losses are the point
			}
		})
	}
	t.Cleanup(senders.Wait)
}

// trickle sends a packet every millisecond, and returns how many arrived.
func trickle(t *testing.T, from, to *lab.Pod, packets int) int {
	sender, receiver := connectUDP(t, from, to)
	arrived := make(chan int)
	go func() {
		count := 0
		for buf := make([]byte, 64); count < packets; count++ {
			if _, err := receiver.Read(buf); err != nil {
				break
			}
		}
		arrived <- count
	}()
	tick := time.Tick(time.Millisecond)
	for range packets {
		<-tick
		_, err := sender.Write([]byte("quiet"))
		must(t, err)
	}
	must(t, receiver.SetReadDeadline(time.Now().Add(2*time.Second)))
	return <-arrived
}
