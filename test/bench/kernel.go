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

func bridgeConfig(l *lab.Lab, node int) string {
	return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "bench", "type": "bridge", "bridge": %[1]q, "mtu": %[2]d,
		"ipam": {"type": "host-local", "dataDir": "%[3]s/host-local%[4]d", "ranges": [
			[{"subnet": "10.60.0.0/16", "rangeStart": "10.60.%[4]d.1", "rangeEnd": "10.60.%[4]d.254"}],
			[{"subnet": "fd60::/64", "rangeStart": "fd60::%[4]d:1", "rangeEnd": "fd60::%[4]d:ffff"}]]}}`,
		bridgeName, podMTU, l.Dir, node)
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

func layCable(b *bed, mtu int) error {
	size := strconv.Itoa(mtu)
	err := runAll(b.nodes[0], []string{"ip", "link", "add", "name", cableName, "mtu", size, "type", "veth",
		"peer", "name", cableName, "mtu", size, "netns", b.nodes[1].Path})
	return errors.Join(err, bypassNetfilter(b), b.onNodes(func(node *lab.Node, _ int) error {
		return runAll(node, []string{"ip", "link", "set", "dev", cableName, "up"})
	}))
}

func joinByVXLAN(b *bed) error {
	if err := layCable(b, podMTU+vxlanOverhead); err != nil {
		return err
	}
	return b.onNodes(func(node *lab.Node, number int) error {
		return runAll(node,
			[]string{"ip", "address", "add", fmt.Sprintf("192.0.2.%d/24", number), "dev", cableName},
			[]string{"ip", "link", "add", "name", "tunnel", "mtu", strconv.Itoa(podMTU), "master", bridgeName, "up",
				"type", "vxlan", "id", "1", "dstport", "4789", "dev", cableName, "remote", fmt.Sprint("192.0.2.", 3-number)},
		)
	})
}

func joinByBigVXLAN(b *bed) error {
	faults := []error{joinByVXLAN(b)}
	for _, node := range b.nodes {
		faults = append(faults, node.Do(allowBigFrames))
	}
	for _, pod := range slices.Concat(b.clients[:], b.servers[:]) {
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
	if err := layCable(b, podMTU); err != nil {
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
