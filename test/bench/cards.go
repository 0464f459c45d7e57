package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"time"

	"github.com/ib-cni/ib-cni/test/bench/load"
	"github.com/ib-cni/ib-cni/test/lab"
)

// This file compares pods on two hosts with cards against the hosts' own kernel IPoIB.

var (
	cardsRole    = flag.String("cards", "", "run on this host's card, as the `server` or the client")
	cardsAddress = flag.String("ipoib", "", "with -cards: the server's `address` on its kernel IPoIB interface")
	cardsNetwork = flag.String("network", `"master": "ib0"`, "with -cards: the config `keys` that choose port, partition and mode")
	cardsServing = flag.Duration("serve-for", 15*time.Minute, "with -cards server: when to stop")
)

// The pods' addresses are from the range set aside for benchmarks (RFC 2544).
var serverPod, clientPod = netip.MustParseAddr("198.18.1.1"), netip.MustParseAddr("198.18.2.1")

var (
	onCards     = &path{name: "ib-cni"}
	kernelIPoIB = &path{name: "kernel-ipoib"}
)

// An end is a namespace, and the address by which its server is reached.
type end struct {
	*lab.Namespace
	server netip.Addr
	// The ports are the same on both hosts, since each lab counts them out alike.
	iperfPort, echoPort uint16
}

func runOnCards() (err error) {
	host, err := netip.ParseAddr(*cardsAddress)
	if err != nil || *cardsRole != "server" && *cardsRole != "client" {
		return errors.New("run `-cards server -ipoib ADDRESS` on one host, then `-cards client -ipoib ADDRESS` on the other, both with the server's IPoIB address")
	}
	l, err := lab.New(lab.Config{NoFabric: true})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.Close()) }()
	node, err := l.AddNode("host", lab.NodeConfig{HostNetwork: true})
	if err != nil {
		return err
	}
	own := clientPod
	if *cardsRole == "server" {
		own = serverPod
	}
	pod, err := node.AddPod("bench", fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "bench", "type": "ib-cni", %s,
		"ipam": {"type": "static", "addresses": [{"address": "%s/16"}]}}`, *cardsNetwork, own))
	if err != nil {
		return err
	}
	ends := []end{{Namespace: pod.Namespace, server: serverPod}, {Namespace: node.Namespace, server: host}}
	if *cardsRole == "server" {
		return serveOnCards(l, ends)
	}
	for i := range ends {
		ends[i].iperfPort, ends[i].echoPort = l.NextPort(), l.NextPort()
	}
	return measureOnCards(ends)
}

func serveOnCards(l *lab.Lab, ends []end) error {
	ctx, cancel := context.WithTimeout(context.Background(), *cardsServing)
	defer cancel()
	for _, e := range ends {
		if _, _, err := l.StartIperf(e.Namespace, "--bind", e.server.String()); err != nil {
			return err
		}
		if _, err := startServer(ctx, l, e.Namespace, load.Job{Program: load.Echo, Server: netip.AddrPortFrom(e.server, l.NextPort())}); err != nil {
			return err
		}
	}
	fmt.Printf("Serving for %s, or until Ctrl-C. Start the client now.\n", *cardsServing)
	<-ctx.Done()
	return nil
}

func measureOnCards(ends []end) error {
	fmt.Printf("Medians (and ranges) of %d interleaved runs of %s. CPU time is this host's.\n", *runs, *duration)
	for _, test := range []struct {
		row
		run func(end) (figures, error)
	}{
		{row{name: "tcp", title: "TCP, 1 stream", goals: []goal{beside(gbps, kernelIPoIB)}}, func(e end) (figures, error) { return e.stream() }},
		{row{name: "tcp-8", title: "TCP, 8 streams", goals: []goal{beside(gbps, kernelIPoIB)}}, func(e end) (figures, error) { return e.stream("--parallel=8") }},
		{row{name: "rr", title: "Small request and response", goals: []goal{beside(medianTrip, kernelIPoIB)}}, end.roundTrips},
	} {
		test.ours = onCards
		result := rowReport{Name: test.name, Title: test.title}
		if err := test.interleave(&result, func(path int) (figures, error) { return test.run(ends[path]) }); err != nil {
			return err
		}
		if err := result.print(); err != nil {
			return err
		}
	}
	return nil
}

func (e end) stream(args ...string) (figures, error) {
	time.Sleep(200 * time.Millisecond) // iperf3 closes its port between two tests
	return meterStream(func() (lab.Throughput, error) {
		return e.IperfTo(netip.AddrPortFrom(e.server, e.iperfPort), *duration, args...)
	})
}

func (e end) roundTrips() (figures, error) {
	ctx, cancel := context.WithTimeout(context.Background(), *duration+lab.Patience)
	defer cancel()
	got, used, err := runClient(ctx, e.Namespace, load.Job{Program: load.RoundTrips, Server: netip.AddrPortFrom(e.server, e.echoPort), Duration: *duration})
	return tripFigures(got, used), err
}
