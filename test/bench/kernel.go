package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"

	"github.com/ib-cni/ib-cni/test/lab"
)

// Every peer starts as pods on the reference plugin's bridge, and differs in what joins
// the two nodes.
const (
	bridgeName = "cni0"
	cableName  = "cable"

	vxlanOverhead = 50
	bigFrame      = 256 << 10
)

func bridgeConfig(b *bed, node int) string {
	return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "bench", "type": "bridge", "bridge": %[1]q, "mtu": %[2]d,
		"ipam": {"type": "host-local", "dataDir": "%[3]s/host-local%[4]d", "ranges": [
			[{"subnet": "10.60.0.0/16", "rangeStart": "10.60.%[4]d.1", "rangeEnd": "10.60.%[4]d.254"}],
			[{"subnet": "fd60::/64", "rangeStart": "fd60::%[4]d:1", "rangeEnd": "fd60::%[4]d:ffff"}]]}}`,
		bridgeName, b.mtu, b.lab.Dir, node)
}

// bypassNetfilter spares the peers' bridges the cost of br_netfilter, where it is loaded.
func bypassNetfilter(b *bed) error {
	return b.onNodes(func(node *lab.Node, _ int) error {
		return node.Do(func() error {
			for _, table := range []string{"iptables", "ip6tables", "arptables"} {
				err := os.WriteFile("/proc/sys/net/bridge/bridge-nf-call-"+table, []byte("0"), 0)
				if err != nil && !errors.Is(err, fs.ErrNotExist) {
					return err
				}
			}
			return nil
		})
	})
}

func layCable(from, to *lab.Node, name string, mtu int) error {
	size := strconv.Itoa(mtu)
	return errors.Join(
		runAll(from, []string{"ip", "link", "add", "name", name, "mtu", size, "up", "type", "veth", "peer", "name", name, "mtu", size, "netns", to.Path}),
		runAll(to, []string{"ip", "link", "set", "dev", name, "up"}),
	)
}

// joinByVXLAN gives each node a cable and a tunnel to the last one.
func joinByVXLAN(b *bed) error {
	hub, faults := b.nodes[len(b.nodes)-1], []error{bypassNetfilter(b)}
	for i, node := range b.nodes[:len(b.nodes)-1] {
		cable := fmt.Sprint(cableName, i)
		faults = append(faults, layCable(node, hub, cable, b.mtu+vxlanOverhead))
		for side, end := range []*lab.Node{node, hub} {
			faults = append(faults, runAll(end,
				[]string{"ip", "address", "add", fmt.Sprintf("192.0.2.%d/31", 2*i+side), "dev", cable},
				[]string{"ip", "link", "add", "name", fmt.Sprint("tunnel", i), "mtu", strconv.Itoa(b.mtu), "master", bridgeName, "up",
					"type", "vxlan", "id", strconv.Itoa(i + 1), "dstport", "4789", "dev", cable, "remote", fmt.Sprint("192.0.2.", 2*i+1-side)},
			))
		}
	}
	return errors.Join(faults...)
}

func joinByBigVXLAN(b *bed) error {
	faults := []error{joinByVXLAN(b)}
	for _, node := range b.nodes {
		faults = append(faults, node.Do(allowBigFrames))
	}
	for _, pod := range slices.Concat(b.clients, b.servers) {
		faults = append(faults, pod.Do(allowBigFrames))
	}
	return errors.Join(faults...)
}

func allowBigFrames() error {
	links, err := netlink.LinkList()
	for _, link := range links {
		// A bridge takes its limit from its ports.
		if link.Type() == "veth" || link.Type() == "vxlan" {
			err = errors.Join(err, netlink.LinkSetGSOMaxSize(link, bigFrame), netlink.LinkSetGSOIPv4MaxSize(link, bigFrame))
		}
	}
	return err
}

// joinBySegmentingLink stands in for a card without segmentation offload: the sender's
// kernel cuts every frame to the MTU, and the receiver's GRO puts it together again.
func joinBySegmentingLink(b *bed) error {
	if err := errors.Join(layCable(b.nodes[0], b.nodes[1], cableName, b.mtu), bypassNetfilter(b)); err != nil {
		return err
	}
	return b.onNodes(func(node *lab.Node, _ int) error {
		return runAll(node,
			[]string{"ethtool", "--offload", cableName, "tso", "off", "tx-udp-segmentation", "off", "gro", "on"},
			[]string{"ip", "link", "set", "dev", cableName, "master", bridgeName},
		)
	})
}

// onNodes calls f with each node and its number, from 1.
func (b *bed) onNodes(f func(node *lab.Node, number int) error) error {
	for i, node := range b.nodes {
		if err := f(node, i+1); err != nil {
			return err
		}
	}
	return nil
}

func runAll(node *lab.Node, commands ...[]string) error {
	for _, words := range commands {
		if _, err := node.Run(words[0], words[1:]...); err != nil {
			return err
		}
	}
	return nil
}
