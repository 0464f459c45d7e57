//go:build system

package partition

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
	"github.com/ib-cni/ib-cni/test/lab"
)

func TestBridgedPodsTalk(t *testing.T) {
	_, a, b := twoNodes(t)
	one, two := a.pod("10.0.0.1/24", "fd00::1/64"), a.pod("10.0.0.2/24", "fd00::2/64")
	far := b.pod("10.0.0.3/24", "fd00::3/64")
	must(t, a.check(one))
	transfer(t, one.Namespace, two)
	transfer(t, one.Namespace, far)
	eventually(t, func() error { _, err := one.Run("ping", "-c1", "-W1", far.LinkLocal.String()+"%net1"); return err })
	for reason, count := range a.partition.Status().Filtered {
		if count != 0 {
			t.Errorf("%d honest frames were dropped as %s", count, reason)
		}
	}
	if link := run(t, one.Namespace, "ip -d link show net1"); !strings.Contains(link, "mtu 2044") || !strings.Contains(link, fmt.Sprint("gso_max_size ", a.partition.bridge.gso.IPv6)) {
		t.Errorf("the pod's link is %s", link)
	}

	must(t, a.partition.Detach(two.Attachment))
	must(t, a.partition.Detach(two.Attachment))
	wantLinks(t, two.Namespace, "lo")
	reach(t, one.Namespace, b.pod("10.0.0.2/24", "fd00::2/64"))

	must(t, a.partition.Close())
	wantLinks(t, one.Namespace, "lo")
	if _, err := os.Stat(a.bridge().Path); !os.IsNotExist(err) || len(a.engines.byPort) != 0 || len(a.vanished) != 0 {
		t.Errorf("after Close: pin %v, %d engines, %d pods reported as vanished", err, len(a.engines.byPort), len(a.vanished))
	}
}

// With neighbours known beforehand nothing is retried, so a datagram arrives only if
// both links worked at the moment that Attach returned.
func TestFirstPacketArrives(t *testing.T) {
	_, a, _ := twoNodes(t)
	server := a.pod("fd00::1/64")
	listener, err := server.ListenUDP(netip.MustParseAddrPort("[fd00::1]:9"))
	must(t, err)
	defer listener.Close()
	for i := range 20 {
		pod := a.pod(fmt.Sprintf("fd00::1:%d/64", i))
		must(t, pod.Do(func() error { return addNeighbour("fd00::1", server.MAC) }))
		conn, err := pod.Dial(t.Context(), "udp", "[fd00::1]:9")
		must(t, err)
		_, err = conn.Write([]byte("first"))
		must(t, errors.Join(err, conn.Close(), listener.SetReadDeadline(time.Now().Add(20*time.Second))))
		_, err = listener.Read(make([]byte, 8))
		must(t, err)
	}
}

func addNeighbour(addr, mac string) error {
	link, err := netlink.LinkByName("net1")
	if err != nil {
		return err
	}
	hardware, _ := net.ParseMAC(mac)
	return netlink.NeighSet(&netlink.Neigh{LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: net.ParseIP(addr), HardwareAddr: hardware})
}

func TestOwnTunnel(t *testing.T) {
	_, a, b := twoNodes(t)
	ends := []*testPod{a.pod("10.0.0.1/24"), b.pod("10.0.0.2/24")}
	for i, pod := range ends {
		run(t, pod.Namespace, fmt.Sprintf("ip link add vx up type vxlan id 1 dstport 4789 dev net1 remote 10.0.0.%d", 2-i))
		run(t, pod.Namespace, fmt.Sprintf("ip address add 10.9.0.%d/24 dev vx", i+1))
	}
	ends[1].Addresses = prefixes("10.9.0.2/24")
	transfer(t, ends[0].Namespace, ends[1])
}

func TestFailedAttachLeavesNothing(t *testing.T) {
	_, a, b := twoNodes(t)
	taken := a.podWith(Request{Addresses: prefixes("10.0.0.1/24"), MAC: ipoib.MAC{2, 0, 0, 0, 0, 1}})
	empty, free := newNamespace(t), prefixes("10.0.0.2/24")
	must(t, a.partition.Claim(t.Context(), free[0].Addr(), 0))
	for name, test := range map[string]struct {
		in      *lab.Namespace
		request Request
		want    error
	}{
		"name taken":       {taken.Namespace, Request{Addresses: free}, ErrInUse},
		"address taken":    {empty, Request{Addresses: taken.Addresses}, ErrInUse},
		"MAC taken":        {empty, Request{Addresses: free, MAC: ipoib.MAC{2, 0, 0, 0, 0, 1}}, ErrInUse},
		"multicast MAC":    {empty, Request{Addresses: free, MAC: ipoib.MAC{1, 0, 0, 0, 0, 1}}, ErrInvalid},
		"template as name": {empty, Request{Addresses: free, IfName: "net%d"}, ErrInvalid},
		"path as name":     {empty, Request{Addresses: free, IfName: "../all"}, ErrInvalid},
		"large MTU":        {empty, Request{Addresses: free, MTU: 65521}, ErrInvalid},
		"small MTU":        {empty, Request{Addresses: prefixes("fd00::2/64"), MTU: 1279}, ErrInvalid},
		"stray gateway":    {empty, Request{Addresses: free, Routes: []Route{{Dst: prefixes("0.0.0.0/0")[0], Via: netip.MustParseAddr("10.1.0.1")}}}, ErrInvalid},
		"no router":        {empty, Request{Addresses: free, Routed: true}, ErrTryLater},
		"host's namespace": {a.Namespace, Request{Addresses: free}, ErrNoNamespace},
		"plain file":       {&lab.Namespace{Path: os.Args[0]}, Request{Addresses: free}, ErrNoNamespace},
	} {
		if _, err := a.attach(test.in, test.request); !errors.Is(err, test.want) {
			t.Errorf("%s: got %v, want %v", name, err, test.want)
		}
		wantLinks(t, empty, "lo")
		wantLinks(t, a.bridge(), "lo", bridgeName, uplinkName, fabricName, taken.Link)
	}
	must(t, a.check(taken))
	if err := a.partition.Claim(t.Context(), taken.Addresses[0].Addr(), 0); !errors.Is(err, ErrInUse) {
		t.Errorf("claiming a pod's address: %v", err)
	}
	if err := b.partition.Claim(t.Context(), free[0].Addr(), 20*time.Second); !errors.As(err, new(*ipoib.ConflictError)) {
		t.Errorf("the claim did not outlast the failures: %v", err)
	}
	if _, err := a.Open(t.Context(), a.key, Options{Mode: ipoib.ModeDatagram}); !errors.Is(err, ErrInvalid) {
		t.Errorf("opening in another mode: %v", err)
	}
}

func TestPodWithoutIPv6(t *testing.T) {
	_, a, _ := twoNodes(t)
	if small := a.podWith(Request{Addresses: prefixes("10.0.0.1/24"), MTU: 1000}); small.LinkLocal.IsValid() {
		t.Errorf("a link too small for IPv6 has %s", small.LinkLocal)
	}
	disabled := newNamespace(t)
	run(t, disabled, "sysctl net.ipv6.conf.default.disable_ipv6=1")
	for name, address := range map[string]string{"four": "10.0.0.2/24", "six": "fd00::2/64"} {
		attachment, err := a.attach(disabled, Request{IfName: name, Addresses: prefixes(address)})
		must(t, err)
		if attachment.LinkLocal.IsValid() != (name == "six") {
			t.Errorf("%s has the link-local address %s", name, attachment.LinkLocal)
		}
	}
}

func TestVanishedPodIsReported(t *testing.T) {
	_, a, _ := twoNodes(t)
	pod := a.pod("10.0.0.1/24")
	must(t, netdev.Unpin(pod.Path))
	select {
	case gone := <-a.vanished:
		if gone.Link != pod.Link {
			t.Fatalf("%s vanished, want %s", gone.Link, pod.Link)
		}
		must(t, a.partition.Detach(gone))
	case <-time.After(time.Minute):
		t.Fatal("no report")
	}
	a.pod("10.0.0.1/24")
}

func TestChangedMACAndMTU(t *testing.T) {
	_, a, b := twoNodes(t)
	tuned, near, far := a.pod("10.0.0.1/24", "fd00::1/64"), a.pod("10.0.0.2/24", "fd00::2/64"), b.pod("10.0.0.3/24", "fd00::3/64")
	run(t, tuned.Namespace, "ip link set net1 address 02:11:22:33:44:55 mtu 9000")
	reach(t, far.Namespace, tuned)
	reach(t, near.Namespace, tuned)
	must(t, a.check(tuned))

	run(t, tuned.Namespace, "ip link set net1 address "+near.MAC)
	if err := a.check(tuned); !errors.Is(err, ErrInUse) {
		t.Errorf("with another pod's MAC, Check gives %v", err)
	}
	a.awaitDrop(t, filter.SpoofedMAC, func() { _ = ping(tuned.Namespace, far.Addresses[0].Addr()) })
	reach(t, far.Namespace, near)
}

func TestCheckFindsDamage(t *testing.T) {
	_, a, _ := twoNodes(t)
	i := 0
	for damage, want := range map[string]string{
		"ip address flush dev net1": "lacks address", "ip route del default": "lacks its route",
		"ip link set net1 down": "is down", "ip link del net1": "find",
	} {
		i++
		pod := a.podWith(Request{
			Addresses: prefixes(fmt.Sprintf("10.0.0.%d/24", i)),
			Routes:    []Route{{Dst: prefixes("0.0.0.0/0")[0], Via: netip.MustParseAddr("10.0.0.254")}},
		})
		must(t, a.check(pod))
		run(t, pod.Namespace, damage)
		if err := a.check(pod); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("after %q, Check gives %v", damage, err)
		}
	}
}

func TestManyPods(t *testing.T) {
	const count = 250
	_, a, b := twoNodes(t)
	pods := make([]*testPod, count)
	for i := range pods {
		pods[i] = &testPod{Namespace: newNamespace(t)}
	}
	each := func(f func(int, *testPod) error) {
		var group errgroup.Group
		for i, pod := range pods {
			group.Go(func() error { return f(i, pod) })
		}
		must(t, group.Wait())
	}
	each(func(i int, pod *testPod) (err error) {
		pod.Attachment, err = a.attach(pod.Namespace, Request{Addresses: prefixes(fmt.Sprintf("10.0.1.%d/16", i))})
		return err
	})
	a.stop()
	if gone := a.adopt(pods...); len(gone) != 0 {
		t.Fatalf("%d pods are gone", len(gone))
	}
	far := b.pod("10.0.0.1/16")
	for _, pod := range pods {
		reach(t, far.Namespace, pod)
	}
	each(func(_ int, pod *testPod) error { return a.partition.Detach(pod.Attachment) })
	wantLinks(t, a.bridge(), "lo", bridgeName, uplinkName, fabricName)
	if left, err := a.partition.bridged.filter.Installed(); err != nil || len(left) != 0 {
		t.Errorf("the filter still has %v (%v)", left, err)
	}
}
