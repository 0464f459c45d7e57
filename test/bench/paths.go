package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
)

const (
	defaultMTU     = 2044
	ethernetMTU    = defaultMTU - 14 // what the same datagrams hold beside an Ethernet header
	largestMTU     = 4092
	crowdSize      = 249
	partitionCount = 16
	firstPKey      = 0x8010
)

// A path is one way to carry packets between pods.
type path struct {
	name   string
	fabric bool // whether it is ours, with a fabric and agents
	nodes  int
	// senders is how many client pods each node but the last has, if not two.
	senders int
	mtu     int  // if not defaultMTU
	gateway bool // whether the first node is an EoIB gateway
	// config returns the network config of the node with that number, from 1.
	config func(b *bed, node int) string
	// finish does what is left once the pods are attached.
	finish func(*bed) error
}

var (
	connected   = &path{name: "connected", fabric: true, nodes: 2, config: ourConfig("")}
	datagram    = &path{name: "datagram", fabric: true, nodes: 2, config: ourConfig(`"mode": "datagram",`)}
	ethernet    = &path{name: "eoib", fabric: true, nodes: 2, config: ourConfig(`"link": "eoib",`), mtu: ethernetMTU, gateway: true}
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

// A shape turns a path into a variant of it.
type shape func(path) *path

func withSenders(n int) shape { return func(p path) *path { p.senders = n; return &p } }
func withNodes(n int) shape   { return func(p path) *path { p.nodes, p.senders = n, 1; return &p } }
func withMTU(mtu int) shape   { return func(p path) *path { p.mtu = mtu; return &p } }

// A bed is a path, built in a lab of its own.
type bed struct {
	lab   *lab.Lab
	nodes []*lab.Node
	path  *path
	mtu   int
	// config is the first node's network.
	config string
	// The two servers are on the last node, and the clients on the others if there are any.
	clients, servers []*lab.Pod
}

func (p *path) build() (_ *bed, err error) {
	b := &bed{path: p, mtu: cmp.Or(p.mtu, defaultMTU)}
	if b.lab, err = lab.New(lab.Config{NoFabric: !p.fabric, Partitions: partitions(b.mtu)}); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, b.lab.Close())
		}
	}()
	b.config = p.config(b, 1)
	for number := 1; number <= p.nodes; number++ {
		config := lab.NodeConfig{NoAgent: !p.fabric}
		if p.gateway && number == 1 {
			config.Args = []string{"--eoib-gateway", ib.PKey(firstPKey).String()}
		}
		node, err := b.lab.AddNode(fmt.Sprint("node-", number), config)
		if err != nil {
			return nil, err
		}
		b.nodes = append(b.nodes, node)
		if number < p.nodes || number == 1 {
			err = b.addPods(&b.clients, "client", number, cmp.Or(p.senders, 2))
		}
		if err == nil && number == p.nodes {
			err = b.addPods(&b.servers, "server", number, 2)
		}
		if err != nil {
			return nil, err
		}
	}
	if p.finish != nil {
		err = p.finish(b)
	}
	return b, err
}

func (b *bed) addPods(list *[]*lab.Pod, name string, node, count int) error {
	for range count {
		pod, err := b.nodes[node-1].AddPod(fmt.Sprint(name, "-", len(*list)+1), b.path.config(b, node))
		if err != nil {
			return err
		}
		*list = append(*list, pod)
	}
	return nil
}

// warmUp resolves neighbours and lets handshakes happen before anything is timed.
func (b *bed) warmUp(family family) error {
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	server := b.servers[0]
	return b.clients[0].TransferTCP(ctx, server.Namespace, family(server), 4<<20)
}

func partitions(podMTU int) string {
	groupMTU := ib.MTU2048
	if podMTU > defaultMTU {
		groupMTU = ib.MTU4096
	}
	var text strings.Builder
	text.WriteString("Default=0x7fff, ipoib : ALL=full;\n")
	for i := range partitionCount {
		fmt.Fprintf(&text, "bench%d=%#x, ipoib, mtu=%d : ALL=full;\n", i, (firstPKey+i)&0x7fff, groupMTU)
	}
	return text.String()
}

func (b *bed) networkConfig(partition, node int, keys string) string {
	return fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "bench%[1]d", "type": "ib-cni", "pkey": "%#[2]x", "mtu": %[3]d, %[4]s
		"subnets": ["10.%[5]d.0.0/16", "fd%[5]d::/64"], "ranges": ["10.%[5]d.%[6]d.0/24", "fd%[5]d::%[6]d:0/112"]}`,
		partition, firstPKey+partition, b.mtu, keys, 60+partition, node)
}

func ourConfig(keys string) func(*bed, int) string {
	return func(b *bed, node int) string { return b.networkConfig(0, node, keys) }
}

func routedConfig(b *bed, node int) string {
	return b.networkConfig(0, node, fmt.Sprintf(`"attach": "routed", "routes": [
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
		if _, err := b.nodes[0].AddPod(fmt.Sprint("tenant-", i), b.networkConfig(i, 1, "")); err != nil {
			return err
		}
	}
	time.Sleep(25 * time.Second) // until new addresses have been announced for the last time
	return nil
}
