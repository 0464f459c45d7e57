//go:build system

package isolation

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func TestCannotReachAnotherPartition(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	rogue := scene.Pod(t, left, "rogue", red)
	out, self := newInjector(t, rogue), hostOf(t, rogue)
	scene.Pod(t, left, "rogue's twin", blue)
	for _, node := range []*lab.Node{left, right} {
		fellow, stranger := scene.Pod(t, node, "fellow", red), scene.Pod(t, node, "stranger", blue)
		allowed, forbidden, mark := newTap(t, fellow), newTap(t, stranger), newMark()
		v4, v6 := pathsTo(t, rogue, fellow)
		for _, p := range []path{v4, v6} {
			for _, mac := range []net.HardwareAddr{hostOf(t, stranger).mac, broadcastMAC, p.toMAC} {
				out.send(path{self.mac, mac, p.from, p.to}.udp(mark))
			}
			last := append(newMark(), mark...)
			must(t, allowed.await(signature{last}, func() { out.send(p.udp(last)) }))
		}
		// What its own partition sends, the stranger's tap does see.
		control := newMark()
		friend := scene.Pod(t, left, "friend", blue)
		p, _ := pathsTo(t, friend, stranger)
		friendly := newInjector(t, friend)
		must(t, forbidden.await(signature{control}, func() { friendly.send(p.udp(control)) }))
		if forbidden.saw(signature{mark}) {
			t.Errorf("a frame reached the other partition on %s", node.Name)
		}
	}
}

func TestOnlyRoutedPodsReachTheHost(t *testing.T) {
	inBothAttachments(t, func(t *testing.T, routed bool, keys []string) {
		node, _ := scene.TwoNodes(t, scene.Partitions)
		pod := scene.Pod(t, node, "pod", red, keys...)
		out, self := newInjector(t, pod), hostOf(t, pod)
		for _, ends := range [][2]netip.Addr{{self.v4, netip.MustParseAddr("10.60.99.1")}, {self.v6, netip.MustParseAddr("fd60::99:1")}} {
			scene.IP(t, node.Namespace, "address add %s dev lo", ends[1])
			if routed {
				must(t, pod.Ping(scene.Patient(t), ends[1], 56))
				continue
			}
			out.send(path{self.mac, broadcastMAC, ends[0], ends[1]}.udp(newMark()))
			scene.Silent(t, pod, ends[1])
		}
		if links := scene.IP(t, node.Namespace, "-brief link show type veth"); (links != "") != routed {
			t.Errorf("the host's veths are %q", links)
		}
	})
}

func TestAllowedAddresses(t *testing.T) {
	inBothAttachments(t, func(t *testing.T, routed bool, keys []string) {
		left, right := scene.TwoNodes(t, scene.Partitions)
		holder := scene.Pod(t, left, "holder", red, append([]string{`"allowedAddresses": ["10.60.1.200/30", "fd60::1:200"]`}, keys...)...)
		targets := []*lab.Pod{scene.Pod(t, right, "far", red, keys...)}
		if !routed { // a node has one routed network
			targets = append(targets, scene.PodWith(t, left, "near", scene.Config("plain", red,
				`"subnets": ["10.60.0.0/16", "fd60::/64"], "ranges": ["10.60.3.0/24", "fd60::3:0/112"]`)))
		}
		for _, target := range targets {
			checkSources(t, holder, target, map[string]bool{
				"10.60.1.199": false, "10.60.1.200": true, "10.60.1.203": true, "10.60.1.204": false,
				"fd60::1:1ff": false, "fd60::1:200": true, "fd60::1:201": false,
			})
		}
		if routed {
			return
		}
		checkSources(t, targets[1], targets[0], map[string]bool{"10.60.1.200": false, "fd60::1:200": false})
		for _, virtual := range []string{"10.60.1.201/16", "fd60::1:200/64"} {
			scene.IP(t, holder.Namespace, "address add %s dev eth0", virtual)
			for _, target := range targets {
				scene.TalkTo(t, target, holder, netip.MustParsePrefix(virtual).Addr())
			}
		}
	})
}

// checkSources checks, for each address, whether a pod can send from it.
func checkSources(t *testing.T, from, to *lab.Pod, passes map[string]bool) {
	out, seen := newInjector(t, from), newTap(t, to)
	v4, v6 := pathsTo(t, from, to)
	for text, want := range passes {
		addr, p, mark, last := netip.MustParseAddr(text), v6, newMark(), newMark()
		if addr.Is4() {
			p = v4
		}
		send := func() { out.send(p.claiming(addr).udp(mark)) }
		if send(); want {
			must(t, seen.await(signature{mark}, send))
			continue
		}
		must(t, seen.await(signature{last}, func() { out.send(p.udp(last)) }))
		if seen.saw(signature{mark}) {
			t.Errorf("%s sent from %s to %s", from.Name, addr, to.Name)
		}
	}
}

func TestMACFromChainedTuning(t *testing.T) {
	inBothAttachments(t, func(t *testing.T, _ bool, keys []string) {
		const mac = "0e:00:00:00:00:42"
		left, right := scene.TwoNodes(t, scene.Partitions)
		tuned := scene.PodWith(t, left, "tuned", fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "net-%s", "plugins": [%s, {"type": "tuning", "mac": %q, "dataDir": %q}]}`,
			red, scene.Network(left, red, keys...), mac, left.Lab.Dir))
		if got := hostOf(t, tuned).mac.String(); got != mac {
			t.Fatalf("the pod has MAC %s", got)
		}
		for _, node := range []*lab.Node{left, right} {
			other := scene.Pod(t, node, "other", red, keys...)
			scene.Talk(t, other, tuned)
			scene.Talk(t, tuned, other)
		}
	})
}

func TestPodWithoutIPAM(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	others := []*lab.Pod{scene.Pod(t, left, "near", red), scene.Pod(t, right, "far", red)}
	bare := scene.PodWith(t, left, "bare", scene.Config("bare", red, `"ipam": {}`))
	var own []netip.Addr
	for _, prefix := range []string{"10.60.9.1/16", "fd60::9:1/64"} {
		scene.IP(t, bare.Namespace, "address add %s dev eth0", prefix)
		own = append(own, netip.MustParsePrefix(prefix).Addr())
	}
	for _, other := range others {
		scene.Talk(t, bare, other)
		for _, addr := range own {
			scene.TalkTo(t, other, bare, addr)
		}
	}

	// What others hold stays theirs, however long the pod tries.
	target := scene.Pod(t, left, "target", red)
	out, seen, mark := newInjector(t, bare), newTap(t, target), newMark()
	p := path{fromMAC: hostOf(t, bare).mac, toMAC: hostOf(t, target).mac}
	for i, free := range []string{"10.60.9.2", "fd60::9:2"} {
		p.to = scene.Addrs(target)[i]
		last := newMark()
		must(t, seen.await(signature{last}, func() {
			for _, other := range others {
				out.send(p.claiming(scene.Addrs(other)[i]).udp(mark))
			}
			out.send(p.claiming(netip.MustParseAddr(free)).udp(last))
		}))
	}
	if seen.saw(signature{mark}) {
		t.Error("the pod sent from another's address")
	}
}
