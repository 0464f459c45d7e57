package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/ib-cni/ib-cni/test/lab"
)

const (
	podMTU         = 2044
	crowdSize      = 249
	partitionCount = 16
	firstPKey      = 0x8010
)

// A path is one way to carry packets between pods.
type path struct {
	name   string
	fabric bool // whether it is ours, with a fabric and agents
	nodes  int
	// config returns the network config of the node with that number, from 1.
	config func(l *lab.Lab, node int) string
	// finish does what is left once the pods are attached.
	finish func(*bed) error
}

var (
	connected   = &path{name: "connected", fabric: true, nodes: 2, config: ourConfig("")}
	datagram    = &path{name: "datagram", fabric: true, nodes: 2, config: ourConfig(`"mode": "datagram",`)}
	routed      = &path{name: "routed", fabric: true, nodes: 2, config: routedConfig}
	local       = &path{name: "local", fabric: true, nodes: 1, config: ourConfig("")}
	crowded     = &path{name: "crowded", fabric: true, nodes: 1, config: ourConfig(""), finish: addCrowd}
	partitioned = &path{name: "partitioned", fabric: true, nodes: 1, config: ourConfig(""), finish: addPartitions}

	bridge     = &path{name: "bridge", nodes: 1, config: bridgeConfig, finish: bypassNetfilter}
	vxlan      = &path{name: "vxlan", nodes: 2, config: bridgeConfig, finish: joinByVXLAN}
	limit      = &path{name: "limit", nodes: 2, config: bridgeConfig, finish: joinByBigVXLAN}
	segmenting = &path{name: "segmenting", nodes: 2, config: bridgeConfig, finish: joinBySegmentingLink}
	ovs        = &path{name: "ovs", nodes: 2, config: bridgeConfig, finish: joinByOVS}
)

// A bed is a path, built in a lab of its own.
type bed struct {
	lab   *lab.Lab
	nodes []*lab.Node
	// config is the first node's network.
	config string
	// Clients are on the first node and servers on the last. The second pair is for
	// traffic beside that which is measured.
	clients, servers [2]*lab.Pod
}

func (p *path) build() (_ *bed, err error) {
	l, err := lab.New(lab.Config{NoFabric: !p.fabric, Partitions: partitions()})
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, l.Close())
		}
	}()
	b := &bed{lab: l, config: p.config(l, 1)}
	for i := range p.nodes {
		node, err := l.AddNode(fmt.Sprint("node-", i+1), lab.NodeConfig{NoAgent: !p.fabric})
		if err != nil {
			return nil, err
		}
		b.nodes = append(b.nodes, node)
	}
	for i := range b.clients {
		if b.clients[i], err = b.nodes[0].AddPod(fmt.Sprint("client-", i+1), b.config); err != nil {
			return nil, err
		}
		if b.servers[i], err = b.nodes[p.nodes-1].AddPod(fmt.Sprint("server-", i+1), p.config(l, p.nodes)); err != nil {
			return nil, err
		}
	}
	if p.finish != nil {
		err = p.finish(b)
	}
	return b, err
}

// warmUp resolves neighbours and lets handshakes happen before anything is timed.
func (b *bed) warmUp(family family) error {
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	server := b.servers[0]
	return b.clients[0].TransferTCP(ctx, server.Namespace, family(server), 4<<20)
}

func partitions() string {
	var text strings.Builder
	text.WriteString("Default=0x7fff, ipoib : ALL=full;\n")
	for i := range partitionCount {
		fmt.Fprintf(&text, "bench%d=%#x, ipoib : ALL=full;\n", i, (firstPKey+i)&0x7fff)
	}
	return text.String()
}

func networkConfig(partition, node int, keys string) string {
	return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "bench%[1]d", "type": "ib-cni", "pkey": "%#[2]x", "mtu": %[3]d, %[4]s
		"subnets": ["10.%[5]d.0.0/16", "fd%[5]d::/64"], "ranges": ["10.%[5]d.%[6]d.0/24", "fd%[5]d::%[6]d:0/112"]}`,
		partition, firstPKey+partition, podMTU, keys, 60+partition, node)
}

func ourConfig(keys string) func(*lab.Lab, int) string {
	return func(_ *lab.Lab, node int) string { return networkConfig(0, node, keys) }
}

func routedConfig(_ *lab.Lab, node int) string {
	return networkConfig(0, node, fmt.Sprintf(`"attach": "routed", "routes": [
		{"dst": "10.60.%[1]d.0/24", "gw": "10.60.%[1]d.1"}, {"dst": "fd60::%[1]d:0/112", "gw": "fd60::%[1]d:1"}],`, 3-node))
}

func addCrowd(b *bed) error {
	for i := len(b.clients) + len(b.servers); i < crowdSize; i++ {
		if _, err := b.nodes[0].AddPod(fmt.Sprint("crowd-", i), b.config); err != nil {
			return err
		}
	}
	return nil
}

func addPartitions(b *bed) error {
	for i := 1; i < partitionCount; i++ {
		if _, err := b.nodes[0].AddPod(fmt.Sprint("tenant-", i), networkConfig(i, 1, "")); err != nil {
			return err
		}
	}
	return nil
}
