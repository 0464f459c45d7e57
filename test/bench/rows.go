package main

import "time"

// A row is one workload, run on one of our paths and on every path that it names.
type row struct {
	name, title string
	work        workload
	ours        *path
	goals       []goal
}

// A goal bounds our median of a metric, as a multiple of a peer's or, with no peer,
// outright. With no bound it only shows the ratio.
type goal struct {
	metric          metric
	peer            *path
	atLeast, atMost float64
}

func atLeast(m metric, factor float64, peer *path) goal {
	return goal{metric: m, peer: peer, atLeast: factor}
}

func atMost(m metric, factor float64, peer *path) goal {
	return goal{metric: m, peer: peer, atMost: factor}
}

func beside(m metric, peer *path) goal { return goal{metric: m, peer: peer} }

var streamGoals = []goal{
	atLeast(gbps, 2, vxlan), atLeast(gbps, 4, ovs), atLeast(gbps, 1, limit),
	atMost(cpuPerGB, 1, vxlan),
}

var routedGoals = []goal{atLeast(gbps, 1.7, vxlan), beside(gbps, limit)}

var rows = []row{
	{"tcp", "TCP, 1 stream, IPv4", stream(ipv4), connected, streamGoals},
	{"tcp-8", "TCP, 8 streams, IPv4", stream(ipv4, "--parallel=8"), connected, streamGoals},
	{"tcp6", "TCP, 1 stream, IPv6", stream(ipv6), connected, streamGoals},
	{"tcp6-8", "TCP, 8 streams, IPv6", stream(ipv6, "--parallel=8"), connected, streamGoals},
	{"routed", "TCP between routed pods", stream(ipv4), routed, routedGoals},
	{"routed-8", "TCP between routed pods, 8 streams", stream(ipv4, "--parallel=8"), routed, routedGoals},
	{"routed6", "TCP between routed pods, IPv6", stream(ipv6), routed, routedGoals},
	{"routed6-8", "TCP between routed pods, 8 streams, IPv6", stream(ipv6, "--parallel=8"), routed, routedGoals},
	{"datagram", "TCP in datagram mode", stream(ipv4), datagram,
		[]goal{atLeast(gbps, 1.5, ovs), atLeast(gbps, 1, segmenting), beside(gbps, limit)}},
	{"eoib", "TCP over EoIB", stream(ipv4), ethernet,
		[]goal{atLeast(gbps, 0.9, datagram)}},
	{"rr", "Small request and response", roundTrips(0), connected,
		[]goal{atMost(medianTrip, 0.5, vxlan), atMost(p99Trip, 1, vxlan), beside(medianTrip, limit)}},
	{"rr-paced", "One request a millisecond", roundTrips(time.Millisecond), connected,
		[]goal{atMost(medianTrip, 2, vxlan), atMost(cores, 0.5, nil), beside(medianTrip, limit)}},
	{"rr-bulk", "Round trips beside another pod's bulk stream", besideBulk(roundTrips(0)), connected,
		[]goal{atMost(medianTrip, 1, vxlan), beside(p99Trip, vxlan), beside(gbps, vxlan), beside(medianTrip, limit)}},
	{"udp", "64-byte UDP packets delivered", packetRate(64, 1), connected,
		[]goal{atLeast(kpps, 2, ovs), atLeast(kpps, 1, vxlan), beside(kpps, limit)}},
	{"connect", "New TCP connections", connectionRate, connected,
		[]goal{atLeast(connections, 1, vxlan), beside(connections, limit)}},
	{"local", "TCP on one node", stream(ipv4), local,
		[]goal{atLeast(gbps, 1.2, bridge)}},
	{"cni", "ADD and DEL on a running partition", addAndDelete, local,
		[]goal{atMost(addTime, 0.5, bridge), atMost(delTime, 0.5, bridge)}},
	{"cni-250", "ADD and DEL of the 250th pod", addAndDelete, crowded,
		[]goal{atMost(addTime, 1.2, local), atMost(delTime, 1.2, local)}},
	{"idle", "An idle agent with 16 partitions", idle, partitioned,
		[]goal{atMost(agentCPU, 0.5, nil)}},

	{"write-1", "TCP, writes of 1 byte", stream(ipv4, "--length=1", "--no-delay"), connected, []goal{beside(gbps, vxlan)}},
	{"write-1k", "TCP, writes of 1 KiB", stream(ipv4, "--length=1K"), connected, []goal{beside(gbps, vxlan)}},
	{"write-1m", "TCP, writes of 1 MiB", stream(ipv4, "--length=1M"), connected, []goal{beside(gbps, vxlan), beside(gbps, limit)}},
	{"udp-1400", "1,400-byte UDP packets delivered", packetRate(1400, 1), connected, []goal{beside(kpps, vxlan)}},
	{"udp-gso", "The same, 44 to a write by UDP GSO", packetRate(1400, 44), connected, []goal{beside(kpps, vxlan)}},
	{"both-ways", "TCP in both directions at once", bothWays, connected, []goal{beside(gbps, vxlan), beside(gbps, limit)}},
	shaped(withSenders(crowdSize+1), row{"udp-250", "64-byte UDP packets delivered from a node with 250 pods", packetRate(64, 1), connected, []goal{beside(kpps, vxlan)}}),
	shaped(withSenders(100), row{"pods-100", "TCP from 100 pods of one node", fromAllClients, connected, []goal{beside(gbps, vxlan)}}),
	shaped(withNodes(9), row{"incast", "TCP from 8 nodes to one", fromAllClients, connected, []goal{beside(gbps, vxlan)}}),
	shaped(withNodes(5), row{"multicast", "1,400-byte multicast delivered to 4 nodes", fanOut, connected, []goal{beside(kpps, vxlan)}}),
	shaped(withMTU(largestMTU), row{"mtu-4092", "TCP in datagram mode at MTU 4092", stream(ipv4), datagram, []goal{beside(gbps, segmenting)}}),
	{"first-packet", "The first connection to a new node", firstConnection, connected, []goal{beside(firstTime, nil)}},
	{"first-pod", "ADD of a partition's first pod on an idle node", firstPod, local, []goal{beside(firstTime, bridge)}},
}

// shaped gives all the paths of a row the same shape.
func shaped(change shape, r row) row {
	r.ours = change(*r.ours)
	for i := range r.goals {
		r.goals[i].peer = change(*r.goals[i].peer)
	}
	return r
}
