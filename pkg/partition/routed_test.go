//go:build system

package partition

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/partition/filter"
)

// routerOf describes node number i, whose pods are in 10.0.i.0/24 and fd00:0:0:i::/64.
func routerOf(i int) Router {
	return Router{Addresses: prefixes(fmt.Sprintf("10.0.%d.1/16", i), fmt.Sprintf("fd00:0:0:%d::1/48", i)), Masquerade: true}
}

func (n *node) route(i int) {
	n.t.Helper()
	must(n.t, n.partition.SetRouter(routerOf(i)))
	var routes []Route
	for other := 1; other <= 2; other++ {
		via := addrsOf(routerOf(other).Addresses)
		routes = append(routes, Route{Dst: netip.PrefixFrom(via[0], 24), Via: via[0]}, Route{Dst: netip.PrefixFrom(via[1], 64), Via: via[1]})
	}
	must(n.t, n.partition.SetRoutes(routes))
}

func (n *node) routedPod(i, host int) *testPod {
	n.t.Helper()
	everywhere := prefixes("0.0.0.0/0", "::/0")
	return n.podWith(Request{
		Routed: true, Addresses: prefixes(fmt.Sprintf("10.0.%d.%d/16", i, host), fmt.Sprintf("fd00:0:0:%d::%d/48", i, host)),
		Routes: []Route{{Dst: everywhere[0]}, {Dst: everywhere[1]}},
	})
}

func TestRoutedPodsTalk(t *testing.T) {
	_, a, b := twoNodes(t)
	a.route(1)
	b.route(2)
	one, two, far := a.routedPod(1, 2), a.routedPod(1, 3), b.routedPod(2, 2)
	must(t, a.check(one))
	transfer(t, one.Namespace, two)
	transfer(t, one.Namespace, far)
	reach(t, a.Namespace, one)
	reach(t, a.Namespace, far)
	reach(t, one.Namespace, &testPod{Addresses: routerOf(1).Addresses})

	// With no routes, the other node is found as a standard host would find it.
	must(t, a.partition.SetRoutes(nil))
	if routes := run(t, a.Namespace, "ip route show table all proto 73"); routes != "" {
		t.Errorf("routes are left: %s", routes)
	}
	reach(t, one.Namespace, far)

	run(t, one.Namespace, "ip link set net1 mtu 1400 address 02:11:22:33:44:55")
	eventually(t, func() error {
		if link := run(t, a.Namespace, "ip link show "+one.Link); !strings.Contains(link, "mtu 1400") {
			return errors.New(link)
		}
		return nil
	})
	reach(t, one.Namespace, far)

	run(t, a.Namespace, "ip link del ibcni8010")
	reach(t, far.Namespace, one)

	a.stop()
	reach(t, one.Namespace, two)
	a.adopt(one)
	a.route(1)
	reach(t, far.Namespace, one)
	wantLinks(t, a.Namespace, "lo", "ibcni8010", one.Link)

	must(t, a.partition.Close())
	wantLinks(t, a.Namespace, "lo")
	if rules := run(t, a.Namespace, "nft list ruleset"); rules != "" {
		t.Errorf("rules are left: %s", rules)
	}
}

func TestMasqueradeAndHairpin(t *testing.T) {
	subnet, a, _ := twoNodes(t)
	a.route(1)
	one, two := a.routedPod(1, 2), a.routedPod(1, 3)

	// The outside has no route to the pods.
	outside := &testPod{Namespace: newNamespace(t), Addresses: prefixes("192.0.2.2/24", "2001:db8::2/64")}
	run(t, a.Namespace, "ip link add out up type veth peer in netns "+outside.Path)
	run(t, outside.Namespace, "ip link set in up")
	for _, address := range outside.Addresses {
		run(t, outside.Namespace, fmt.Sprint("ip address add dev in ", address))
		run(t, a.Namespace, fmt.Sprint("ip address add dev out ", netip.PrefixFrom(address.Addr().Prev(), address.Bits())))
	}
	reach(t, one.Namespace, outside)
	run(t, a.Namespace, "nft flush ruleset") // as a reload of the host's firewall does
	eventually(t, func() error {
		_, err := a.Run("nft", "list table inet ib-cni")
		return err
	})
	reach(t, one.Namespace, outside)

	run(t, a.Namespace, `nft table ip service {
		chain in { type nat hook prerouting priority -100 ; ip daddr 192.0.2.9 dnat to 10.0.1.2 ; } ;
		chain out { type nat hook postrouting priority 100 ; ip saddr 10.0.1.2 ip daddr 10.0.1.2 masquerade ; } ; }`)
	limit(t, subnet, a)
	eventually(t, func() error { return ping(one.Namespace, netip.MustParseAddr("192.0.2.9")) })
	reach(t, a.Namespace, one)
	for _, addr := range addrsOf(two.Addresses) {
		a.awaitDrop(t, filter.Isolated, func() {
			if ping(one.Namespace, addr) == nil {
				t.Fatal("two limited pods talk")
			}
		})
	}
}

func TestRoutedPodsAreFiltered(t *testing.T) {
	_, a, _ := twoNodes(t)
	a.route(1)
	run(t, a.Namespace, "nft flush ruleset") // as a reload of the host's firewall does
	pod, victim := a.routedPod(1, 2), a.routedPod(1, 3)
	for i, addr := range addrsOf(victim.Addresses) {
		run(t, pod.Namespace, fmt.Sprint("ip address add dev lo ", addr))
		a.awaitDrop(t, filter.SpoofedAddress, func() {
			_, _ = pod.Run("ping", "-c1", "-W0.1", "-I", addr.String(), routerOf(1).Addresses[i].Addr().String())
		})
	}
	wire := openWire(t, pod)
	advert := frame(pod.MAC, 0x86dd, ip6(pod.LinkLocal.String(), 58, icmp(134)))
	a.awaitDrop(t, filter.RouterMessage, func() { wire.send(t, advert) })
}

func TestOneRoutedNetwork(t *testing.T) {
	_, a, b := twoNodes(t)
	b.pod("10.0.0.1/24")
	if err := b.partition.SetRouter(routerOf(2)); !errors.Is(err, ErrInvalid) {
		t.Errorf("a router beside bridged pods: %v", err)
	}
	bad := routerOf(1)
	bad.MTU = 1000
	if err := a.partition.SetRouter(bad); !errors.Is(err, ErrInvalid) {
		t.Errorf("a router with too small an MTU: %v", err)
	}
	wantLinks(t, a.Namespace, "lo")
	if rules := run(t, a.Namespace, "nft list ruleset"); rules != "" {
		t.Errorf("rules are left: %s", rules)
	}

	a.route(1)
	if _, err := a.attach(newNamespace(t), Request{Addresses: prefixes("10.0.9.9/16")}); !errors.Is(err, ErrInvalid) {
		t.Errorf("a bridged pod beside a router: %v", err)
	}
	other, err := a.Open(t.Context(), Key{GUID: a.key.GUID, PKey: 0x8020}, Options{})
	must(t, err)
	if err := other.SetRouter(routerOf(3)); !errors.Is(err, ErrInvalid) {
		t.Errorf("a second routed network: %v", err)
	}
}
