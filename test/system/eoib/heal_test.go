//go:build system

package eoib

import (
	"bytes"
	"slices"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func TestTheStandbyTakesOver(t *testing.T) {
	t.Parallel()
	l := scene.Lab(t, lab.Config{Partitions: partitions})
	lan := newLAN(t, l)
	first := gatewayNode(t, l, "first", lan)
	awaitReport(t, first, "the gateway is active", isActive)
	second, node := gatewayNode(t, l, "second", lan), scene.Node(t, l, "node", lab.NodeConfig{})
	pod, peer := scene.Pod(t, node, "pod", red, link, ethernetMTU), scene.Pod(t, second, "peer", red, link, ethernetMTU)
	inside, outside := openWire(t, pod.Namespace), openWire(t, lan)
	check := func() {
		t.Helper()
		reachLAN(t, pod, lan)
		inside.delivers(t, outside, broadcast)
		outside.delivers(t, inside, broadcast)
	}
	check()

	tagged := outside.frameTo(broadcast, 0x81, 0, 0, 5)
	_, err := outside.Write(tagged)
	must(t, err)
	if slices.ContainsFunc(outside.delivers(t, inside, broadcast), func(got []byte) bool { return bytes.HasSuffix(got, tagged[18:]) }) {
		t.Error("another VLAN's frame reached a pod")
	}

	must(t, first.Agent.Kill())
	scene.Talk(t, pod, peer)
	check()

	// A gateway that loses its Ethernet stands down too.
	must(t, first.Start())
	scene.IP(t, lan, "link set second down")
	awaitReport(t, first, "the gateway is active", isActive)
	check()
	reachLAN(t, peer, lan)
}

func TestRestartsHeal(t *testing.T) {
	t.Parallel()
	l := scene.Lab(t, lab.Config{Partitions: partitions})
	lan := newLAN(t, l)
	gateway, node := gatewayNode(t, l, "gateway", lan), scene.Node(t, l, "node", lab.NodeConfig{})
	awaitReport(t, gateway, "the gateway is active", isActive)
	pod, peer := scene.Pod(t, node, "pod", red, link, ethernetMTU), scene.Pod(t, gateway, "peer", red, link, ethernetMTU)
	here, there := openWire(t, pod.Namespace), openWire(t, peer.Namespace)
	upgrade := func(n *lab.Node) error {
		old := n.Agent
		must(t, n.Start())
		must(t, n.Agent.AwaitLog("Serving"))
		return old.Stop()
	}
	for _, fault := range []struct {
		name  string
		cause func() error
	}{
		{"SM restart", func() error { _, err := lab.Output(l.Fabric.Command("restart-sm")); return err }},
		{"agent restart", node.Restart},
		{"agent upgrade", func() error { return upgrade(node) }},
		{"gateway upgrade", func() error { return upgrade(gateway) }},
	} {
		t.Log(fault.name)
		must(t, fault.cause())
		awaitReport(t, node, "the partition is well", func(r agent.Report) bool { return r.Partitions[0].Problem == "" })
		here.delivers(t, there, there.mac)
		there.delivers(t, here, broadcast)
		reachLAN(t, pod, lan)
	}
}
