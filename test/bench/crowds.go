package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/test/bench/load"
	"github.com/ib-cni/ib-cni/test/lab"
)

// This file has the workloads with more than one pair of pods, and with new ones.

func bothWays(b *bed, duration time.Duration) (figures, error) {
	return b.streams(duration, [][2]*lab.Pod{{b.clients[0], b.servers[0]}, {b.servers[1], b.clients[1]}})
}

func fromAllClients(b *bed, duration time.Duration) (figures, error) {
	var pairs [][2]*lab.Pod
	for _, client := range b.clients {
		pairs = append(pairs, [2]*lab.Pod{client, b.servers[0]})
	}
	return b.streams(duration, pairs)
}

// streams divides all the bytes by the whole time, since streams that start at once on
// a small machine do not quite run at once.
func (b *bed) streams(duration time.Duration, pairs [][2]*lab.Pod) (figures, error) {
	var running errgroup.Group
	ports, got := make([]uint16, len(pairs)), make([]lab.Throughput, len(pairs))
	for i, pair := range pairs {
		var err error
		if _, ports[i], err = b.lab.StartIperf(pair[1].Namespace, "--one-off"); err != nil {
			return nil, err
		}
	}
	used, err := meter(func() error {
		for i, pair := range pairs {
			running.Go(func() (err error) {
				got[i], err = pair[0].IperfTo(netip.AddrPortFrom(pair[1].IPv4(), ports[i]), duration)
				return err
			})
		}
		return running.Wait()
	})
	var bytes float64
	for _, stream := range got {
		bytes += stream.Bytes
	}
	return figures{gbps: bytes * 8 / used.wall.Seconds() / 1e9, cores: used.cores()}, err
}

// fanOut floods a group from the last node, and adds up what the others receive.
func fanOut(b *bed, duration time.Duration) (figures, error) {
	ctx, cancel := context.WithTimeout(context.Background(), duration+lab.Patience)
	defer cancel()
	sender := b.servers[0]
	job := load.Job{Program: load.Sink, Server: netip.AddrPortFrom(netip.MustParseAddr("239.60.0.1"), b.lab.NextPort()), Duration: duration, Size: 1400}
	for _, pod := range append([]*lab.Pod{sender}, b.clients...) {
		if _, err := pod.Run("ip", "route", "replace", "224.0.0.0/4", "dev", "eth0"); err != nil {
			return nil, err
		}
	}
	var sinks []*lab.Process
	for _, pod := range b.clients {
		sink, err := startServer(ctx, b.lab, pod.Namespace, job)
		if err != nil {
			return nil, err
		}
		sinks = append(sinks, sink)
	}
	time.Sleep(500 * time.Millisecond) // for the reports and the joins
	job.Program = load.Flood
	_, _, err := runClient(ctx, sender.Namespace, job)
	delivered := figures{}
	for _, sink := range sinks {
		got, sinkErr := awaitSink(sink)
		delivered[kpps], err = delivered[kpps]+got.PerSecond/1e3, errors.Join(err, sinkErr)
	}
	return delivered, err
}

// addIdleNode returns a new node with a pod that is not attached yet.
func (b *bed) addIdleNode() (*lab.Pod, *lab.Attachment, error) {
	number := len(b.nodes) + 1
	node, err := b.lab.AddNode(fmt.Sprint("node-", number), lab.NodeConfig{NoAgent: !b.path.fabric})
	if err != nil {
		return nil, nil, err
	}
	b.nodes = append(b.nodes, node)
	pod, err := node.NewPod(fmt.Sprint("newcomer-", number))
	if err != nil {
		return nil, nil, err
	}
	attachment, err := pod.Prepare("eth0", b.path.config(b, number))
	return pod, attachment, err
}

func firstPod(b *bed, _ time.Duration) (figures, error) {
	_, attachment, err := b.addIdleNode()
	if err != nil {
		return nil, err
	}
	used, err := meter(attachment.Add)
	return figures{firstTime: used.wall.Seconds() * 1e3}, err
}

// firstConnection includes ARP and a path query on each side.
func firstConnection(b *bed, _ time.Duration) (figures, error) {
	pod, attachment, err := b.addIdleNode()
	if err != nil {
		return nil, err
	}
	if err := attachment.Add(); err != nil {
		return nil, err
	}
	address := netip.AddrPortFrom(pod.IPv4(), b.lab.NextPort())
	listener, err := pod.ListenTCP(address)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	start := time.Now()
	conn, err := b.clients[0].Dial(ctx, "tcp", address.String())
	if err != nil {
		return nil, err
	}
	return figures{firstTime: time.Since(start).Seconds() * 1e3}, conn.Close()
}
