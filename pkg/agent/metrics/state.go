package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A family is one metric with all its series.
type family struct {
	*prometheus.Desc
	kind prometheus.ValueType
}

func gauge(name, help string, labels ...string) family {
	return family{prometheus.NewDesc(name, help, labels, nil), prometheus.GaugeValue}
}

func counter(name, help string, labels ...string) family {
	return family{prometheus.NewDesc(name, help, labels, nil), prometheus.CounterValue}
}

func (f family) is(value float64, labels ...string) prometheus.Metric {
	return prometheus.MustNewConstMetric(f.Desc, f.kind, value, labels...)
}

var (
	buildInfo = gauge("ib_cni_build_info", "Always 1.", "version")
	ready     = gauge("ib_cni_ready", "Whether the agent can serve ADD.")

	portActive = gauge("ib_cni_port_active", "Whether the port is active.", "port")
	portRate   = gauge("ib_cni_port_rate_bytes_per_second", "The rate of the port's link.", "port")
	portDrops  = counter("ib_cni_port_dropped_packets_total", "Packets that the card let go, whichever program they were for.", "port", "reason")

	partitionUp = gauge("ib_cni_partition_up", "Whether the partition's pods can reach the fabric.", "port", "pkey")
	limited     = gauge("ib_cni_partition_limited", "Whether the port is a limited member.", "port", "pkey")
	pods        = gauge("ib_cni_pods", "Pods' interfaces on the partition.", "port", "pkey")
	mtu         = gauge("ib_cni_partition_mtu_bytes", "The largest IP packet in a datagram.", "port", "pkey")
	connections = gauge("ib_cni_connections", "Reliable connections to and from other agents.", "port", "pkey")
	conflicts   = gauge("ib_cni_address_conflicts", "Addresses of this node that another host uses too.", "port", "pkey")
	neighbours  = gauge("ib_cni_neighbours", "Remote next hops, by how they are reached.", "port", "pkey", "mode")
	groups      = gauge("ib_cni_multicast_groups", "Multicast groups that the partition wants to receive.", "port", "pkey", "state")

	packets = counter("ib_cni_packets_total", "Datagrams, and frames on connections, that crossed the fabric.", "port", "pkey", "transport", "direction")
	bytes   = counter("ib_cni_bytes_total", "Bytes that crossed the fabric, from the IP header on.", "port", "pkey", "transport", "direction")
	drops   = counter("ib_cni_dropped_packets_total", "Packets that went no further.", "port", "pkey", "reason")
)

// state turns a report into metrics at each scrape, so nothing is counted twice.
type state func() agent.Report

// Describe is silent, which has the registry check the series at each scrape.
func (state) Describe(chan<- *prometheus.Desc) {}

func (s state) Collect(out chan<- prometheus.Metric) {
	report := s()
	out <- buildInfo.is(1, report.Version)
	out <- ready.is(truth(report.Ready))
	for _, port := range report.Ports {
		out <- portActive.is(truth(port.Active), port.Name)
		out <- portRate.is(float64(port.Mbps)*1e6/8, port.Name)
		for reason, count := range port.Drops {
			out <- portDrops.is(float64(count), port.Name, string(reason))
		}
	}
	for _, p := range report.Partitions {
		collectPartition(out, p, report.PortName(p.GUID), p.PKey.String())
	}
}

func collectPartition(out chan<- prometheus.Metric, p partition.Status, port, pkey string) {
	out <- partitionUp.is(truth(p.Problem == ""), port, pkey)
	out <- limited.is(truth(p.Isolated), port, pkey)
	out <- pods.is(float64(p.Pods), port, pkey)
	for reason, count := range agent.Drops(p) {
		out <- drops.is(float64(count), port, pkey, reason)
	}
	for _, flow := range agent.Flows(p) {
		out <- packets.is(float64(flow.Packets), port, pkey, string(flow.Transport), flow.Direction)
		out <- bytes.is(float64(flow.Bytes), port, pkey, string(flow.Transport), flow.Direction)
	}
	in := p.Instance
	if in == nil {
		return
	}
	out <- mtu.is(float64(in.MTU), port, pkey)
	out <- connections.is(float64(in.Connections), port, pkey)
	out <- conflicts.is(float64(len(in.Conflicts)), port, pkey)

	byMode := map[ipoib.Reach]float64{ipoib.ReachUnresolved: 0, ipoib.ReachDatagram: 0, ipoib.ReachConnected: 0}
	for _, neighbour := range in.Neighbours {
		byMode[neighbour.Mode]++
	}
	for mode, count := range byMode {
		out <- neighbours.is(count, port, pkey, string(mode))
	}
	var failed float64
	for _, group := range in.Groups {
		failed += truth(group.Error != "")
	}
	out <- groups.is(float64(len(in.Groups))-failed, port, pkey, "joined")
	out <- groups.is(failed, port, pkey, "failed")
}

func truth(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}
