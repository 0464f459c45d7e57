//go:build system

package eoib

import (
	"net"
	"net/netip"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func serveDHCP(t *testing.T, l *lab.Lab, in *lab.Namespace, pool string) {
	server, err := l.Start("dnsmasq", in.Command("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--leasefile-ro",
		"--no-ping", "--interface=eth0", "--dhcp-range="+pool+",255.255.0.0,1h"))
	must(t, err)
	must(t, server.AwaitLog("IP range"))
}

// sendFrom sends one datagram to the LAN's machine.
func sendFrom(t *testing.T, in *lab.Namespace, from netip.AddrPort, port uint16) {
	conn, err := in.ListenUDP(from)
	must(t, err)
	defer conn.Close()
	_, err = conn.WriteToUDPAddrPort([]byte("hello"), netip.AddrPortFrom(lanIPv4, port))
	must(t, err)
}

func TestFiltersFollowLeases(t *testing.T) {
	t.Parallel()
	l := scene.Lab(t, lab.Config{Partitions: partitions})
	lan := newLAN(t, l)
	gateway, node := gatewayNode(t, l, "gateway", lan), scene.Node(t, l, "node", lab.NodeConfig{})
	serveDHCP(t, l, lan, "10.60.201.10,10.60.201.200")
	awaitReport(t, gateway, "the gateway is active", isActive)
	config := scene.Config("lan", red, link, ethernetMTU, `"ipam": {}`, `"allowedMACs": ["52:54:00:00:00:00/24"]`)
	pod, beside := scene.PodWith(t, node, "pod", config), scene.PodWith(t, gateway, "beside", config)

	// A virtual machine, with a MAC of its own behind the pod's interface.
	guest, err := l.NewNamespace("guest")
	must(t, err)
	scene.IP(t, pod.Namespace, "link add link eth0 name vm address 52:54:00:00:00:01 netns %s type macvlan", guest.Path)
	scene.IP(t, guest, "link set vm up")
	leases := map[*lab.Namespace]netip.Addr{pod.Namespace: lease(t, pod.Namespace, "eth0"), beside.Namespace: lease(t, beside.Namespace, "eth0"), guest: lease(t, guest, "vm")}
	reach := func() {
		for in, addr := range leases {
			must(t, in.Ping(scene.Patient(t), lanIPv4, 56))
			must(t, lan.TransferTCP(scene.Patient(t), in, addr, 1<<20))
		}
	}
	reach()

	awaitFiltered(t, node, "dhcp_server", func() { sendFrom(t, pod.Namespace, netip.AddrPortFrom(leases[pod.Namespace], 0), 68) })
	unleased := netip.MustParseAddr("10.60.202.1")
	scene.IP(t, pod.Namespace, "address add %s/32 dev eth0", unleased)
	awaitFiltered(t, node, "spoofed_address", func() { sendFrom(t, pod.Namespace, netip.AddrPortFrom(unleased, 0), 9) })
	scene.IP(t, pod.Namespace, "link add link eth0 name other address 52:55:00:00:00:01 up type macvlan")
	awaitFiltered(t, node, "spoofed_mac", func() {
		_, _ = pod.Run("busybox", "udhcpc", "-f", "-n", "-t", "1", "-T", "0", "-i", "other", "-s", "/bin/true") // gets no lease
	})

	must(t, node.Agent.Kill())
	must(t, node.Start())
	reach()
	if lan.Ping(scene.Brief(t), unleased, 56) == nil {
		t.Error("an address without a lease answers")
	}
}

func TestANetworkMayAllowDHCPServers(t *testing.T) {
	t.Parallel()
	l := scene.Lab(t, lab.Config{Partitions: partitions})
	lan := newLAN(t, l)
	gateway := gatewayNode(t, l, "gateway", lan)
	awaitReport(t, gateway, "the gateway is active", isActive)
	server := scene.Pod(t, gateway, "server", red, link, ethernetMTU, `"allowDHCPServer": true`)
	serveDHCP(t, l, server.Namespace, "10.60.203.7,10.60.203.7")
	if got := lease(t, lan, "eth0"); got.String() != "10.60.203.7" {
		t.Errorf("the LAN's machine got %s", got)
	}
}

// dnsmasq grants two minutes at least, so the test plays the server.
func TestALeaseEndsEvenAcrossARestart(t *testing.T) {
	t.Parallel()
	l := scene.Lab(t, lab.Config{Partitions: partitions})
	lan := newLAN(t, l)
	gateway, node := gatewayNode(t, l, "gateway", lan), scene.Node(t, l, "node", lab.NodeConfig{})
	awaitReport(t, gateway, "the gateway is active", isActive)
	pod, addr := scene.PodWith(t, node, "pod", scene.Config("lan", red, link, `"ipam": {}`)), netip.MustParseAddr("10.60.204.1")
	scene.IP(t, pod.Namespace, "address add %s/16 dev eth0", addr)
	mac := openWire(t, pod.Namespace).mac
	scene.IP(t, lan, "neighbour add %s lladdr %s dev eth0", addr, mac)
	scene.IP(t, pod.Namespace, "neighbour add %s lladdr %s dev eth0", lanIPv4, openWire(t, lan).mac)
	ack := gopacket.NewSerializeBuffer()
	must(t, gopacket.SerializeLayers(ack, gopacket.SerializeOptions{FixLengths: true}, &layers.DHCPv4{
		Operation: layers.DHCPOpReply, YourClientIP: addr.AsSlice(), ClientHWAddr: mac, Options: layers.DHCPOptions{
			layers.NewDHCPOption(layers.DHCPOptMessageType, []byte{byte(layers.DHCPMsgTypeAck)}),
			layers.NewDHCPOption(layers.DHCPOptLeaseTime, []byte{0, 0, 0, 3}),
		},
	}))
	server, err := lan.ListenUDP(netip.AddrPortFrom(lanIPv4, 67))
	must(t, err)
	defer server.Close()
	must(t, lab.Eventually(func() error {
		_, err := server.WriteTo(ack.Bytes(), &net.UDPAddr{IP: addr.AsSlice(), Port: 68})
		must(t, err)
		return pod.Ping(scene.Brief(t), lanIPv4, 56)
	}))
	must(t, node.Restart())
	awaitFiltered(t, node, "spoofed_address", func() { sendFrom(t, pod.Namespace, netip.AddrPortFrom(addr, 0), 9) })
}
