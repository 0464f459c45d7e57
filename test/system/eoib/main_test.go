//go:build system

// Package eoib runs EoIB pods and gateways through the real binaries, on the software fabric.
package eoib

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/eoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const (
	red        = scene.Red
	partitions = "Default=0x7fff : ALL=full;\n" + scene.Partitions
	link       = `"link": "eoib"`
	// ethernetMTU suits the LAN, whose frames are smaller than the vHub's.
	ethernetMTU = `"mtu": 1500`
)

var (
	must = scene.Must
	// The machine on the Ethernet.
	lanIPv4, lanIPv6 = netip.MustParseAddr("10.60.200.1"), netip.MustParseAddr("fd60::200:1")
)

func TestMain(m *testing.M) {
	lab.Isolate()
	m.Run()
}

// newLAN makes a machine whose bridge stands for an Ethernet switch.
func newLAN(t *testing.T, l *lab.Lab) *lab.Namespace {
	lan, err := l.NewNamespace("lan")
	must(t, err)
	scene.IP(t, lan, "link add eth0 address 02:00:00:00:02:01 up type bridge mcast_snooping 0")
	scene.IP(t, lan, "address add %s/16 dev eth0", lanIPv4)
	scene.IP(t, lan, "address add %s/64 dev eth0 nodad", lanIPv6)
	return lan
}

// gatewayNode adds a node that is cabled to the LAN and bridges the partition to it.
func gatewayNode(t *testing.T, l *lab.Lab, name string, lan *lab.Namespace) *lab.Node {
	node := scene.Node(t, l, name, lab.NodeConfig{NoAgent: true, Args: []string{"--eoib-gateway", red.String() + "=eth1"}})
	scene.IP(t, lan, "link add %s up master eth0 type veth peer eth1 netns %s", name, node.Path)
	scene.IP(t, node.Namespace, "link set eth1 up")
	must(t, node.Start())
	return node
}

func awaitReport(t *testing.T, node *lab.Node, what string, holds func(agent.Report) bool) {
	t.Helper()
	must(t, lab.Eventually(func() error {
		if report := scene.Report(t, node); !holds(report) {
			return fmt.Errorf("on %s, it is not so that %s: %+v %+v", node.Name, what, report.Partitions, report.Gateways)
		}
		return nil
	}))
}

func isActive(r agent.Report) bool {
	return r.Gateways[0].Running != nil && r.Gateways[0].Running.State == eoib.StateActive
}

// awaitFiltered repeats an action until the node's source filter counts a drop for a reason.
func awaitFiltered(t *testing.T, node *lab.Node, reason string, action func()) {
	t.Helper()
	before := scene.Report(t, node).Partitions[0].Filtered[reason]
	awaitReport(t, node, "a frame is dropped as "+reason, func(r agent.Report) bool {
		action()
		return slices.ContainsFunc(r.Partitions, func(p partition.Status) bool { return p.Filtered[reason] > before })
	})
}

func reachLAN(t *testing.T, pod *lab.Pod, lan *lab.Namespace) {
	t.Helper()
	for _, addr := range []netip.Addr{lanIPv4, lanIPv6} {
		must(t, pod.Ping(scene.Patient(t), addr, 56))
		must(t, pod.TransferTCP(scene.Patient(t), lan, addr, 1<<20))
	}
	must(t, lan.TransferTCP(scene.Patient(t), pod.Namespace, pod.IPv4(), 1<<20))
}

// lease runs a DHCP client on an interface, and returns the address that it has set.
func lease(t *testing.T, in *lab.Namespace, name string) netip.Addr {
	t.Helper()
	script := filepath.Join(t.TempDir(), "bound")
	must(t, os.WriteFile(script, []byte("#!/bin/sh\n[ $1 != bound ] || { ip address replace $ip/$mask dev $interface && echo leased $ip; }\n"), 0o700))
	text, err := in.Run("busybox", "udhcpc", "-f", "-q", "-n", "-t", "50", "-T", "1", "-i", name, "-s", script)
	must(t, err)
	_, after, _ := strings.Cut(text, "leased ")
	addr, err := netip.ParseAddr(strings.TrimSpace(after))
	must(t, err)
	return addr
}
