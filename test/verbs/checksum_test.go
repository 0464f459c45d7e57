//go:build verbs

package verbs

import (
	"net"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/offload"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// The guest's kernel, unlike newer ones, lets a pod aim a checksum at its source address.
func TestRoutedPodsChecksumIsGuarded(t *testing.T) {
	if !enterLab(t) {
		return
	}
	node := scene.Node(t, scene.Lab(t, lab.Config{Partitions: scene.Partitions}), "node", lab.NodeConfig{})
	rogue, target := scene.Pod(t, node, "rogue", scene.Red, `"attach": "routed"`), scene.Pod(t, node, "target", scene.Red, `"attach": "routed"`)
	scene.Talk(t, rogue, target)

	const ethernetLen, endOfSourceAt = 14, 14
	header := make([]byte, offload.HeaderLen)
	offload.Header{NeedsChecksum: true, ChecksumStart: endOfSourceAt}.Encode(header, ethernetLen)
	gateway, err := net.ParseMAC(rogue.Attachments[0].Result.Interfaces[0].Mac)
	check(t, err)
	frame := gopacket.NewSerializeBuffer()
	check(t, gopacket.SerializeLayers(frame, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true},
		&layers.Ethernet{SrcMAC: net.HardwareAddr{2, 5: 1}, DstMAC: gateway, EthernetType: layers.EthernetTypeIPv4},
		&layers.IPv4{Version: 4, TTL: 64, SrcIP: rogue.IPv4().AsSlice(), DstIP: target.IPv4().AsSlice(), Protocol: layers.IPProtocolUDP},
		gopacket.Payload(make([]byte, 100))))
	check(t, rogue.Do(func() error {
		link, err := net.InterfaceByName("eth0")
		check(t, err)
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, 0)
		check(t, err)
		defer unix.Close(fd)
		check(t, unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1))
		return unix.Sendto(fd, slices.Concat(header, frame.Bytes()), 0, &unix.SockaddrLinklayer{Ifindex: link.Index})
	}))
	eventually(t, "the packet to be dropped", func() bool { return scene.Partition(t, node, scene.Red).Filtered["malformed"] == 1 })
}
