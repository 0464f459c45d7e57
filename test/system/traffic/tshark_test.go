//go:build system

package traffic

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// Wireshark shares no code with the project, so it judges what is on the wire.
func TestWiresharkAgrees(t *testing.T) {
	t.Parallel()
	capture := filepath.Join(t.TempDir(), "fabric.pcap")
	l := scene.Lab(t, lab.Config{Partitions: scene.Partitions, Capture: capture})
	left, right := scene.Node(t, l, "left", lab.NodeConfig{}), scene.Node(t, l, "right", lab.NodeConfig{})
	client, server := scene.Pod(t, left, "client", red, scene.Datagram.Key), scene.Pod(t, right, "server", red, scene.Datagram.Key)
	scene.Talk(t, client, server)
	must(t, scene.Multicast(scene.Patient(t), client, server, scene.Groups[0], 100))
	from, to := scene.Partition(t, left, red).Instance.Address, scene.Partition(t, right, red).Instance.Address
	status := scene.Fabric(t, l)
	fromLID, toLID := uint16(status.Port(left.GUID).LID), uint16(status.Port(right.GUID).LID)
	must(t, left.Agent.Stop())
	must(t, right.Agent.Stop())
	must(t, l.Fabric.Stop())

	const broadcast = "ff12:401b:8010::ffff:ffff"
	hardware := func(qpn uint32, gid [16]byte) string {
		return strings.ReplaceAll(fmt.Sprintf("% x % x", []byte{0, byte(qpn >> 16), byte(qpn >> 8), byte(qpn)}, gid[:]), " ", ":")
	}
	fromHardware, toHardware := hardware(uint32(from.QPN), from.GID), hardware(uint32(to.QPN), to.GID)
	datagram := "infiniband.bth.opcode == 100 && infiniband.bth.p_key == 0x8010 && infiniband.deth.q_key == 0x0b1b"
	unicast := fmt.Sprintf("%s && infiniband.lrh.slid == %d && infiniband.lrh.dlid == %d && infiniband.bth.destqp == %d && infiniband.deth.srcqp == %d",
		datagram, fromLID, toLID, uint32(to.QPN), uint32(from.QPN))
	multicast := datagram + " && infiniband.bth.destqp == 0xffffff && infiniband.lrh.dlid >= 0xc000 && infiniband.grh.dgid == "
	sa := "infiniband.mad.mgmtclass == 3 && infiniband.mad.classversion == 2 && infiniband.bth.destqp == 1 && infiniband.mad.status == 0"
	ipv4 := fmt.Sprintf("%s && ip.src == %s && ip.dst == %s && ip.checksum.status == 1", unicast, client.IPv4(), server.IPv4())
	ipv6 := fmt.Sprintf("%s && ipv6.src == %s && ipv6.dst == %s", unicast, client.IPv6(), server.IPv6())
	path := fmt.Sprintf("%s && infiniband.pathrecord.sgid == %s && infiniband.pathrecord.dgid == %s && infiniband.pathrecord.p_key == 0x8010", sa, from.GID, to.GID)
	member := fmt.Sprintf("%s && infiniband.mcmemberrecord.mgid == %s && infiniband.mcmemberrecord.portgid == %s && infiniband.mcmemberrecord.joinstate == 1", sa, broadcast, from.GID)
	wanted := map[string]string{
		"ARP request": fmt.Sprintf("%s%s && arp.opcode == 1 && arp.hw.type == 32 && arp.hw.size == 20 && arp.src.hw == %s && arp.src.proto_ipv4 == %s && arp.dst.proto_ipv4 == %s",
			multicast, broadcast, fromHardware, client.IPv4(), server.IPv4()),
		"ARP reply": fmt.Sprintf("%s && infiniband.lrh.dlid == %d && arp.opcode == 2 && arp.src.hw == %s && arp.dst.hw == %s && arp.src.proto_ipv4 == %s",
			datagram, fromLID, toHardware, fromHardware, server.IPv4()),
		"solicitation": fmt.Sprintf("%sff12:601b:8010::1:ff02:%x && icmpv6.nd.ns.target_address == %s && icmpv6.opt.type == 1 && icmpv6.opt.length == 3 && icmpv6 contains %s && icmpv6.checksum.status == 1",
			multicast, server.IPv6().As16()[15], server.IPv6(), fromHardware),
		"advertisement": fmt.Sprintf("%s && icmpv6.nd.na.target_address == %s && icmpv6.nd.na.flag.s == 1 && icmpv6.opt.type == 2 && icmpv6.opt.length == 3 && icmpv6 contains %s && ipv6.hlim == 255",
			datagram, server.IPv6(), toHardware),
		"ping":           ipv4 + " && icmp.type == 8 && icmp.checksum.status == 1",
		"ping6":          ipv6 + " && icmpv6.type == 128 && icmpv6.checksum.status == 1",
		"reassembled":    ipv4 + " && udp.length == 20009 && udp.checksum.status == 1",
		"reassembled6":   ipv6 + " && udp.length == 20009 && udp.checksum.status == 1",
		"full segment":   ipv4 + " && ip.len == 2044 && tcp.checksum.status == 1",
		"full segment6":  ipv6 + " && ipv6.plen == 2004 && tcp.checksum.status == 1",
		"IPv4 multicast": multicast + "ff12:401b:8010::f01:203 && ip.dst == 239.1.2.3 && udp.checksum.status == 1",
		"path query":     path + " && infiniband.mad.method == 0x01",
		"path":           fmt.Sprintf("%s && infiniband.mad.method == 0x81 && infiniband.pathrecord.slid == %d && infiniband.pathrecord.dlid == %d", path, fromLID, toLID),
		"join":           member + " && infiniband.mad.method == 0x02",
		"membership":     member + " && infiniband.mad.method == 0x81 && infiniband.mcmemberrecord.q_key == 0x0b1b && infiniband.mcmemberrecord.mtu == 4 && infiniband.mcmemberrecord.mlid >= 0xc000",
		"leave":          member + " && infiniband.mad.method == 0x15",
	}
	unwanted := map[string]string{
		"malformed":    "_ws.malformed || _ws.expert.severity == error",
		"unrecognised": "!(arp || ip || ipv6 || infiniband.mad)",
		"oversized":    "ip.len > 2044 || ipv6.plen > 2004",
		"bad checksum": "ip.checksum.status == 0 || tcp.checksum.status == 0 || udp.checksum.status == 0 || icmp.checksum.status == 0 || icmpv6.checksum.status == 0 || igmp.checksum.status == 0",
	}
	for name, count := range countMatches(t, capture, wanted) {
		if count == 0 {
			t.Errorf("no %s: nothing matches %s", name, wanted[name])
		}
	}
	for name, count := range countMatches(t, capture, unwanted) {
		if count > 0 {
			t.Errorf("%s: %d packets match %s", name, count, unwanted[name])
		}
	}
}

// countMatches counts the packets that match each display filter, in one run.
func countMatches(t *testing.T, capture string, filters map[string]string) map[string]int {
	var names []string
	statistic := "io,stat,0"
	for name, filter := range filters {
		names, statistic = append(names, name), statistic+","+filter
	}
	// Random payloads on random ports must not be taken for some other protocol.
	text, err := lab.Output(exec.Command("tshark", "-n", "-q", "-r", capture, "-z", statistic,
		"-d", "tcp.port==1-65535,data", "-d", "udp.port==1-65535,data",
		"-o", "ip.check_checksum:TRUE", "-o", "tcp.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE"))
	must(t, err)
	// The table's one row has the interval, then frames and bytes for each filter.
	_, row, _ := strings.Cut(text, "<>")
	cells := strings.Split(row, "|")
	if len(cells) < 2*len(names) {
		t.Fatalf("tshark printed:\n%s", text)
	}
	counts := make(map[string]int)
	for i, name := range names {
		var count int
		_, err := fmt.Sscan(cells[1+2*i], &count)
		must(t, err)
		counts[name] = count
	}
	return counts
}
