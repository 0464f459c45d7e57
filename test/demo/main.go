// Demo runs two nodes on the software fabric and shows ping, throughput and isolation.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/ib-cni/ib-cni/test/lab"
)

const (
	partitions = `Default=0x7fff, ipoib : ALL=full;
storage=0x0010, ipoib : ALL=full;
compute=0x0020, ipoib : ALL=full;
`
	// Both partitions use one subnet, so only the P_Key keeps them apart.
	network = `{"cniVersion": "1.0.0", "name": %q, "type": "ib-cni", "pkey": %q,
		"subnets": ["10.60.0.0/16"], "ranges": [%q]}`

	transferSize = 1 << 30
	pingSize     = 56
	silence      = 2 * time.Second
)

func main() {
	lab.Isolate()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
	fmt.Println("\nAll cleaned up.")
}

func run() (err error) {
	l, err := lab.New(lab.Config{Partitions: partitions})
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			fmt.Fprint(os.Stderr, l.Logs())
		}
		err = errors.Join(err, l.Close())
	}()

	fmt.Print("Two nodes on a software InfiniBand fabric, with no card involved.\n\n")
	var nodes [2]*lab.Node
	for i := range nodes {
		if nodes[i], err = l.AddNode(fmt.Sprint("node-", i+1), lab.NodeConfig{}); err != nil {
			return err
		}
	}
	var pods []*lab.Pod
	for _, p := range []struct {
		name                 string
		node                 *lab.Node
		network, pkey, share string
	}{
		{"storage-1", nodes[0], "storage", "0x8010", "10.60.1.0/24"},
		{"storage-2", nodes[1], "storage", "0x8010", "10.60.2.0/24"},
		{"compute-1", nodes[0], "compute", "0x8020", "10.60.3.0/24"},
		{"compute-2", nodes[1], "compute", "0x8020", "10.60.4.0/24"},
	} {
		pod, err := p.node.AddPod(p.name, fmt.Sprintf(network, p.network, p.pkey, p.share))
		if err != nil {
			return err
		}
		fmt.Printf("  pod %s on %s, P_Key %s, %s\n", p.name, p.node.Name, p.pkey, pod.IPv4())
		pods = append(pods, pod)
	}
	fmt.Println()
	return errors.Join(
		showPing(pods[0], pods[1]),
		showPing(pods[2], pods[3]),
		showThroughput(pods[0], pods[1]),
		showIsolation(pods[0], pods[3]),
	)
}

func showPing(from, to *lab.Pod) error {
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	if err := from.Ping(ctx, to.IPv4(), pingSize); err != nil {
		return err
	}
	report("ping", from, to, "answered")
	return nil
}

func showThroughput(from, to *lab.Pod) error {
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	if err := from.TransferTCP(ctx, to.Namespace, to.IPv4(), transferSize); err != nil {
		return err
	}
	// Making and checking that data takes as long as moving it, so time plain data.
	stream, err := from.Node.Lab.Iperf(from.Namespace, to.Namespace, to.IPv4(), 2*time.Second)
	if err != nil {
		return err
	}
	report("TCP", from, to, fmt.Sprintf("1 GiB arrived intact; one stream runs at %.1f Gb/s", stream.BitsPerSecond/1e9))
	return nil
}

func showIsolation(from, to *lab.Pod) error {
	ctx, cancel := context.WithTimeout(context.Background(), silence)
	defer cancel()
	if from.Ping(ctx, to.IPv4(), pingSize) == nil {
		return fmt.Errorf("%s reached %s, which is in another partition", from.Name, to.Name)
	}
	report("isolation", from, to, "no answer: same subnet, different partition")
	return nil
}

func report(what string, from, to *lab.Pod, outcome string) {
	fmt.Printf("  %-9s  %s -> %s  %s\n", what, from.Name, to.Name, outcome)
}
