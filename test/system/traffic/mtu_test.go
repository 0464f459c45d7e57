//go:build system

package traffic

import (
	"bytes"
	"crypto/rand"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const (
	largestMTU = `"mtu": 65520`
	// lowered is how `ip route get` shows a path with the default group's MTU.
	lowered = "mtu 2044"
)

func isLowered(t *testing.T, pod *lab.Pod, addr netip.Addr) bool {
	return strings.Contains(scene.IP(t, pod.Namespace, "route get %s dev eth0", addr), lowered)
}

func TestLargestMTUBetweenAgents(t *testing.T) {
	t.Parallel()
	client, server := pair(t, largestMTU)
	for i, addr := range scene.Addrs(server) {
		// The very first packet is as large as can be, and may not be fragmented.
		size := []string{"65492", "65472"}[i]
		_, err := client.Run("ping", "-n", "-c1", "-w30", "-Mdo", "-s", size, addr.String())
		must(t, err)
		scene.Bulk(t, client, server, red, addr, bulk, ipoib.ReachConnected)
		if isLowered(t, client, addr) {
			t.Errorf("the path to %s has lost its MTU", addr)
		}
	}
}

// largeAndSmall returns a pod with the largest MTU, and one on a datagram node.
func largeAndSmall(t *testing.T) (large, small *lab.Pod) {
	left, right := scene.TwoNodes(t, scene.Partitions)
	return scene.Pod(t, left, "large", red, largestMTU), scene.Pod(t, right, "small", red, scene.Datagram.Key)
}

func TestTooLargeForADatagramPeer(t *testing.T) {
	t.Parallel()
	t.Run("without DF it is fragmented", func(t *testing.T) {
		large, small := largeAndSmall(t)
		sender, receiver := flow(t, large, small, small.IPv4())
		setOption(t, sender, unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DONT)
		sent, got := make([]byte, 30001), make([]byte, 1<<16)
		rand.Read(sent)
		_, err := sender.Write(sent)
		must(t, err)
		must(t, receiver.SetReadDeadline(time.Now().Add(lab.Patience)))
		n, err := receiver.Read(got)
		must(t, err)
		if !bytes.Equal(got[:n], sent) || isLowered(t, large, small.IPv4()) {
			t.Error("the datagram changed, or earned an ICMP error")
		}
	})
	t.Run("TCP learns the path's MTU", func(t *testing.T) {
		large, small := largeAndSmall(t)
		for _, addr := range scene.Addrs(small) {
			// The peer's MSS would otherwise keep segments small from the start.
			peer := scene.Addrs(large)[0]
			if addr.Is6() {
				peer = large.IPv6()
			}
			scene.IP(t, small.Namespace, "route add %s dev eth0 advmss 60000", peer)
			scene.Bulk(t, large, small, red, addr, 16<<20, ipoib.ReachDatagram)
			if !isLowered(t, large, addr) {
				t.Errorf("the path to %s does not have %s", addr, lowered)
			}
		}
		scene.Talk(t, large, small)
	})
}

func TestTooLargeForAGroup(t *testing.T) {
	t.Parallel()
	client, server := pair(t, largestMTU)
	// Linux keeps a path's MTU with a route.
	scene.IP(t, client.Namespace, "route add 224.0.0.0/4 dev eth0")
	for _, group := range scene.Groups {
		must(t, scene.Multicast(scene.Patient(t), client, server, group, 30001))
	}
}
