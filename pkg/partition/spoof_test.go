//go:build system

package partition

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/partition/filter"
)

func TestSourceFilter(t *testing.T) {
	_, a, _ := twoNodes(t)
	pod := a.podWith(Request{Addresses: prefixes("10.0.0.1/24", "fd00::1/64"), Allowed: prefixes("10.0.0.64/30", "10.0.0.65/32", "fd00::40/126")})
	victim := a.pod("10.0.0.2/24", "fd00::2/64")
	out, in := openWire(t, pod), openWire(t, victim)
	own, data := pod.MAC, make([]byte, 8)
	v4 := func(source string, protocol byte, fragment int, payload []byte) []byte {
		return frame(own, 0x0800, ip4(source, protocol, fragment, payload))
	}
	v6 := func(source string, next byte, parts ...[]byte) []byte {
		return frame(own, 0x86dd, ip6(source, next, parts...))
	}
	const passes = filter.Reason("")

	for name, test := range map[string]struct {
		frame []byte
		want  filter.Reason
	}{
		"own IPv4":              {v4("10.0.0.1", 17, 0, data), passes},
		"last allowed IPv4":     {v4("10.0.0.67", 17, 0, data), passes},
		"IPv4 above allowed":    {v4("10.0.0.68", 17, 0, data), filter.SpoofedAddress},
		"IPv4 below allowed":    {v4("10.0.0.63", 17, 0, data), filter.SpoofedAddress},
		"another's IPv4":        {v4("10.0.0.2", 17, 0, data), filter.SpoofedAddress},
		"no IPv4 source":        {v4("0.0.0.0", 17, 0, data), filter.SpoofedAddress},
		"IGMP with no source":   {v4("0.0.0.0", 2, 0, data), passes},
		"ICMP redirect":         {v4("10.0.0.1", 1, 0, icmp(5)), filter.RouterMessage},
		"ICMP router":           {v4("10.0.0.1", 1, 0x2000, icmp(9)), filter.RouterMessage},
		"later ICMP fragment":   {v4("10.0.0.1", 1, 1, icmp(5)), passes},
		"short IPv4":            {v4("10.0.0.1", 17, 0, data)[:36], filter.Malformed},
		"another's MAC":         {frame(victim.MAC, 0x0800, ip4("10.0.0.1", 17, 0, data)), filter.SpoofedMAC},
		"LLDP":                  {frame(own, 0x88cc, data), filter.OtherProtocol},
		"VLAN 0":                {frame(own, 0x8100, be16(0), be16(0x0800), ip4("10.0.0.1", 17, 0, data)), filter.OtherProtocol},
		"two VLAN tags":         {frame(own, 0x88a8, be16(0), be16(0x8100), be16(0), be16(0x0800), ip4("10.0.0.2", 17, 0, data)), filter.OtherProtocol},
		"own ARP":               {frame(own, 0x0806, arp(own, "10.0.0.1", "10.0.0.9")), passes},
		"allowed ARP":           {frame(own, 0x0806, arp(own, "10.0.0.64", "10.0.0.9")), passes},
		"ARP as another":        {frame(own, 0x0806, arp(own, "10.0.0.2", "10.0.0.9")), filter.SpoofedAddress},
		"ARP naming a MAC":      {frame(own, 0x0806, arp(victim.MAC, "10.0.0.1", "10.0.0.9")), filter.SpoofedMAC},
		"own probe":             {frame(own, 0x0806, arp(own, "0.0.0.0", "10.0.0.1")), passes},
		"another's probe":       {frame(own, 0x0806, arp(own, "0.0.0.0", "10.0.0.2")), filter.SpoofedAddress},
		"ARP of another type":   {frame(own, 0x0806, be16(6), arp(own, "10.0.0.1", "10.0.0.9")[2:]), filter.Malformed},
		"short ARP":             {frame(own, 0x0806, arp(own, "10.0.0.1", "10.0.0.9")[:16]), filter.SpoofedAddress},
		"own IPv6":              {v6("fd00::1", 17, data), passes},
		"own link-local":        {v6(pod.LinkLocal.String(), 0, options(17), data), passes},
		"allowed IPv6":          {v6("fd00::43", 17, data), passes},
		"IPv6 above allowed":    {v6("fd00::44", 17, data), filter.SpoofedAddress},
		"another's link-local":  {v6(victim.LinkLocal.String(), 58, icmp(128)), filter.SpoofedAddress},
		"MLD with no source":    {v6("::", 0, options(58), icmp(143)), passes},
		"RA":                    {v6("fd00::1", 58, icmp(134)), filter.RouterMessage},
		"redirect":              {v6("fd00::1", 58, icmp(137)), filter.RouterMessage},
		"RA behind options":     {v6("fd00::1", 0, options(60), options(58), icmp(134)), filter.RouterMessage},
		"RA in a fragment":      {v6("fd00::1", 44, fragment(58, 0), icmp(134)), filter.RouterMessage},
		"type in next fragment": {v6("fd00::1", 44, fragment(60, 0), options(58)), filter.Malformed},
		"empty first fragment":  {v6("fd00::1", 44, fragment(58, 0)), filter.Malformed},
		"fragmented echo":       {v6("fd00::1", 44, fragment(58, 0), icmp(128)), passes},
		"later IPv6 fragment":   {v6("fd00::1", 44, fragment(58, 8), icmp(134)), passes},
		"own NA":                {v6("fd00::1", 58, nd(136, "fd00::1"), option(2, own)), passes},
		"NA for another":        {v6("fd00::1", 58, nd(136, "fd00::2"), option(2, own)), filter.SpoofedAddress},
		"NA from another":       {v6("fd00::2", 58, nd(136, "fd00::1")), filter.SpoofedAddress},
		"NA behind options":     {v6("fd00::1", 60, options(58), nd(136, "fd00::2")), filter.Malformed},
		"NA naming a MAC":       {v6("fd00::1", 58, nd(136, "fd00::1"), option(2, victim.MAC)), filter.SpoofedMAC},
		"NA with two options":   {v6("fd00::1", 58, nd(136, "fd00::1"), option(14, own), option(2, victim.MAC)), filter.Malformed},
		"NS as another":         {v6("fd00::2", 58, nd(135, "fd00::9"), option(1, own)), filter.SpoofedAddress},
		"own detection":         {v6("::", 58, nd(135, "fd00::40"), option(14, "00:01:02:03:04:05")), passes},
		"another's detection":   {v6("::", 58, nd(135, "fd00::2")), filter.SpoofedAddress},
	} {
		t.Run(name, func(t *testing.T) {
			if test.want == passes {
				out.send(t, test.frame)
				in.await(t, test.frame)
			} else {
				a.awaitDrop(t, test.want, func() { out.send(t, test.frame) })
			}
		})
	}
}

func TestUnicastIsNotOverheard(t *testing.T) {
	_, a, b := twoNodes(t)
	spy, victim, far := a.pod("10.0.0.1/24"), a.pod("10.0.0.2/24"), b.pod("10.0.0.3/24")
	run(t, spy.Namespace, "ip link set net1 promisc on")
	listening := openWire(t, spy)
	reach(t, far.Namespace, victim)
	end := frame(victim.MAC, 0x0800, ip4("10.0.0.2", 17, 0, make([]byte, 8)))
	out := openWire(t, victim)
	out.send(t, append(mac("02:00:00:00:00:99"), end[6:]...)) // to a MAC that the bridge does not know
	out.send(t, end)
	for _, heard := range listening.await(t, end) {
		if heard[0]&1 == 0 && !bytes.Equal(heard[:6], mac(spy.MAC)) && !bytes.Equal(heard[6:12], mac(spy.MAC)) {
			t.Errorf("overheard %x", heard)
		}
	}
}

func TestPodTakesFreeAddresses(t *testing.T) {
	_, a, b := twoNodes(t)
	first, second := a.pod(), a.pod()
	near, far := a.pod("10.0.0.1/24", "fd00::1/64"), b.pod("10.0.0.2/24", "fd00::2/64")
	run(t, first.Namespace, "ip address add 10.0.0.3/24 dev net1")
	run(t, first.Namespace, "ip address add fd00::3/64 dev net1")
	holder := &testPod{Addresses: prefixes("10.0.0.3/24", "fd00::3/64")}
	reach(t, far.Namespace, holder)
	reach(t, first.Namespace, near)
	if shown := run(t, first.Namespace, "ip address show net1"); strings.Contains(shown, "dadfailed") {
		t.Errorf("the pod heard its own address announced: %s", shown)
	}

	a.stop()
	a.adopt(first, second, near)
	reach(t, far.Namespace, holder)
	out := openWire(t, second)
	try := func(addr string) { out.send(t, frame(second.MAC, 0x0806, arp(second.MAC, addr, "10.0.0.99"))) }
	held := []string{"10.0.0.1", "10.0.0.2", "10.0.0.3"}
	for _, addr := range held {
		a.awaitDrop(t, filter.SpoofedAddress, func() { try(addr) })
	}
	wantTaken := func(want string) {
		t.Helper()
		eventually(t, func() error {
			try(want)
			a.partition.mu.Lock()
			defer a.partition.mu.Unlock()
			if pod := a.partition.pods[second.Link]; len(pod.taking) > 0 || !slices.Contains(pod.taken, netip.MustParseAddr(want)) {
				return errors.New("the pod has not taken " + want)
			}
			return nil
		})
	}
	wantTaken("10.0.0.4")
	for _, addr := range held {
		a.awaitDrop(t, filter.SpoofedAddress, func() { try(addr) })
	}
	must(t, a.partition.Detach(first.Attachment))
	wantTaken("10.0.0.3")
}
