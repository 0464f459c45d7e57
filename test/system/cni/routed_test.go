//go:build system

package cni

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const nodeRoutes = `"routes": [{"dst": "10.60.1.0/24", "gw": "10.60.1.1"}, {"dst": "10.60.2.0/24", "gw": "10.60.2.1"},
	{"dst": "fd60::1:0/112", "gw": "fd60::1:1"}, {"dst": "fd60::2:0/112", "gw": "fd60::2:1"}]`

// The addresses of the first node on the partition, and of the two ends of its way out.
var (
	gateways  = []netip.Addr{addr("10.60.1.1"), addr("fd60::1:1")}
	publics   = []netip.Addr{addr("192.0.2.1"), addr("2001:db8::1")}
	outsiders = []netip.Addr{addr("192.0.2.2"), addr("2001:db8::2")}
)

// addOutside wires a node to a host that has no route to pods.
func addOutside(t *testing.T, node *lab.Node) *lab.Namespace {
	outside, err := node.Lab.NewNamespace("outside")
	must(t, err)
	scene.IP(t, node.Namespace, "link add wan type veth peer name wan netns %s", outside.Path)
	for in, addresses := range map[*lab.Namespace][]netip.Addr{node.Namespace: publics, outside: outsiders} {
		scene.Sysctl(t, in, "ipv6/conf/wan/accept_dad", "0")
		scene.IP(t, in, "addr add %s/24 dev wan", addresses[0])
		scene.IP(t, in, "addr add %s/64 dev wan nodad", addresses[1])
		scene.IP(t, in, "link set wan up")
	}
	return outside
}

// wantSource connects to target, which must lead to port 80 of server and arrive from source.
func wantSource(t *testing.T, client, server *lab.Namespace, target netip.AddrPort, source netip.Addr) {
	t.Helper()
	listener, err := server.ListenTCP(netip.AddrPortFrom(netip.IPv6Unspecified(), 80))
	must(t, err)
	defer listener.Close()
	conn, err := client.Dial(scene.Patient(t), "tcp", target.String())
	must(t, err)
	defer conn.Close()
	must(t, listener.SetDeadline(time.Now().Add(lab.Patience)))
	accepted, err := listener.Accept()
	must(t, err)
	defer accepted.Close()
	if got := netip.MustParseAddrPort(accepted.RemoteAddr().String()).Addr(); got != source {
		t.Errorf("%s calls %s and %s sees %s, want %s", client.Name, target, server.Name, got, source)
	}
}

func web(host netip.Addr) netip.AddrPort { return netip.AddrPortFrom(host, 80) }

func TestRoutedPods(t *testing.T) {
	t.Parallel()
	node, other := scene.TwoNodes(t, scene.Partitions)
	outside := addOutside(t, node)
	keys := []string{routed, nodeRoutes, `"ipMasq": true`}
	pod, near, far := scene.Pod(t, node, "pod", red, keys...), scene.Pod(t, node, "near", red, keys...), scene.Pod(t, other, "far", red, keys...)
	for i, own := range scene.Addrs(pod) {
		wantSource(t, node.Namespace, pod.Namespace, web(own), gateways[i])
		wantSource(t, pod.Namespace, node.Namespace, web(gateways[i]), own)
		wantSource(t, pod.Namespace, node.Namespace, web(publics[i]), own)
		wantSource(t, pod.Namespace, near.Namespace, web(scene.Addrs(near)[i]), own)
		wantSource(t, pod.Namespace, far.Namespace, web(scene.Addrs(far)[i]), own)
		wantSource(t, node.Namespace, far.Namespace, web(scene.Addrs(far)[i]), gateways[i])
		wantSource(t, far.Namespace, node.Namespace, web(gateways[i]), scene.Addrs(far)[i])
		wantSource(t, pod.Namespace, outside, web(outsiders[i]), publics[i])
		must(t, pod.TransferTCP(scene.Patient(t), outside, outsiders[i], 1<<20))
	}
	scene.Talk(t, pod, far)
	must(t, pod.Attachments[0].Check())
	must(t, far.Delete())
	awaitBare(t, other)
}

func TestNoMasqueradingUnasked(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	outside, pod := addOutside(t, node), scene.Pod(t, node, "pod", red, routed)
	for i, own := range scene.Addrs(pod) {
		scene.IP(t, outside, "route add %s via %s", own, publics[i])
		wantSource(t, pod.Namespace, outside, web(outsiders[i]), own)
	}
}

func TestPortmapAndHairpin(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	outside := addOutside(t, node)
	pod, eth0 := prepare(t, node, chain("mapped", scene.Network(node, red, routed), `{"type": "portmap", "capabilities": {"portMappings": true}}`))
	eth0.Runtime.CapabilityArgs = map[string]any{"portMappings": []map[string]any{{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}}}
	must(t, eth0.Add())
	for i, public := range publics {
		mapped := netip.AddrPortFrom(public, 8080)
		wantSource(t, outside, pod.Namespace, mapped, outsiders[i])
		wantSource(t, pod.Namespace, pod.Namespace, mapped, gateways[i])
	}
	must(t, eth0.Del())
	if conn, err := outside.Dial(scene.Brief(t), "tcp", "192.0.2.1:8080"); err == nil {
		conn.Close()
		t.Error("the port is still mapped")
	}
}

func TestBandwidth(t *testing.T) {
	t.Parallel()
	const size, bitsPerSecond = 1 << 20, 8 << 20
	node, other := scene.TwoNodes(t, scene.Partitions)
	far := scene.Pod(t, other, "far", red, routed, nodeRoutes)
	shaper := fmt.Sprintf(`{"type": "bandwidth", "ingressRate": %[1]d, "ingressBurst": %[2]d, "egressRate": %[1]d, "egressBurst": %[2]d}`, bitsPerSecond, bitsPerSecond/8)
	pod := scene.PodWith(t, node, "pod", chain("shaped", scene.Network(node, red, routed, nodeRoutes), shaper))
	for _, way := range [][2]*lab.Pod{{pod, far}, {far, pod}} {
		start := time.Now()
		must(t, way[0].TransferTCP(scene.Patient(t), way[1].Namespace, way[1].IPv4(), size))
		if took := time.Since(start); took < 750*time.Millisecond { // a slow machine only adds to it
			t.Errorf("a second's worth from %s took %v", way[0].Name, took)
		}
	}
	must(t, pod.Attachments[0].Check())
	must(t, pod.Delete())
	awaitBare(t, node)
}

func TestTuning(t *testing.T) {
	t.Parallel()
	const tuning = `{"type": "tuning", "mac": "02:11:22:33:44:55", "mtu": 1400, "sysctl": {"net.ipv4.conf.IFNAME.arp_notify": "1"}}`
	for _, keys := range [][]string{nil, {routed, nodeRoutes}} {
		node, other := scene.TwoNodes(t, scene.Partitions)
		far := scene.Pod(t, other, "far", red, keys...)
		pod := scene.PodWith(t, node, "pod", chain("tuned", `{"type": "loopback"}`, scene.Network(node, red, keys...), tuning))
		wantText(t, scene.IP(t, pod.Namespace, "link show eth0"), "02:11:22:33:44:55", "mtu 1400")
		addresses := scene.Addrs(pod)
		wantText(t, fmt.Sprint(addresses), "[127.0.0.1 ::1 10.60.1.") // prevResult is extended
		for _, address := range addresses[2:] {
			must(t, far.TransferTCP(scene.Patient(t), pod.Namespace, address, 1<<20))
		}
		must(t, pod.Attachments[0].Check())
		must(t, pod.Delete())
	}
}
