package soft_test

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// ipoib returns layers behind the header of RFC 4391.
func ipoib(etherType layers.EthernetType, packet ...gopacket.SerializableLayer) string {
	buffer := gopacket.NewSerializeBuffer()
	must(0, gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, packet...))
	return string(append([]byte{byte(etherType >> 8), byte(etherType), 0, 0}, buffer.Bytes()...))
}

func TestTsharkReadsTheCapture(t *testing.T) {
	file := own(t, must(os.Create(filepath.Join(t.TempDir(), "fabric.pcap"))))
	var mlid ib.LID
	t.Run("traffic", func(t *testing.T) {
		f := fabrictest.StartWith(t, fabric.Config{Dir: t.TempDir(), Capture: file})
		a, b := newHost(t, f.Port(t, guidA)).ud(ib.DefaultPKey), newHost(t, f.Port(t, guidB)).ud(ib.DefaultPKey)
		sa := a.sa()
		group := sa.join(broadcast)
		mlid = group.DLID
		from, to := net.IP{10, 0, 0, 1}, net.IP{10, 0, 0, 2}
		a.send(group, ipoib(layers.EthernetTypeARP, &layers.ARP{
			AddrType: 32, Protocol: layers.EthernetTypeIPv4, Operation: layers.ARPRequest,
			SourceHwAddress: make([]byte, 20), SourceProtAddress: from, DstHwAddress: make([]byte, 20), DstProtAddress: to,
		}))
		a.send(b.address(), ipoib(layers.EthernetTypeIPv4,
			&layers.IPv4{Version: 4, TTL: 64, Protocol: layers.IPProtocolICMPv4, SrcIP: from, DstIP: to},
			&layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(layers.ICMPv4TypeEchoRequest, 0)}, gopacket.Payload("odd")))
		for i := range byte(4) {
			mgid := broadcast
			mgid[15] = i
			sa.join(mgid)
		}
		sa.call(ib.MAD{Method: ib.MethodGetTable, Attribute: ib.AttributeMCMemberRecord})
	})

	for _, test := range []struct{ filter, fields, want string }{
		{"_ws.malformed || _ws.expert.severity >= error", "frame.number", ""},
		{"arp", "infiniband.lrh.dlid infiniband.grh.dgid infiniband.bth.destqp arp.dst.proto_ipv4", fmt.Sprintf("%d %s 0xffffff 10.0.0.2", mlid, broadcast)},
		{"icmp", "infiniband.lrh.slid infiniband.lrh.dlid infiniband.bth.p_key infiniband.bth.padcnt ip.dst icmp.checksum.status", "17 18 65535 1 10.0.0.2 1"},
		{"frame.number <= 2", "infiniband.mad.method infiniband.mcmemberrecord.mgid", fmt.Sprintf("0x02 %s 0x81 %[1]s", broadcast)},
		{"infiniband.mad.method == 0x92", "infiniband.rmpp.segmentnumber infiniband.rmpp.rmppflags", "0x00000001 0x03 0x00000002 0x05"},
	} {
		args := []string{"-r", file.Name(), "-Y", test.filter, "-T", "fields"}
		for field := range strings.FieldsSeq(test.fields) {
			args = append(args, "-e", field)
		}
		out, err := exec.Command("tshark", args...).Output()
		if err != nil {
			t.Fatalf("tshark, from the Debian package of that name: %v", err)
		}
		if diff := cmp.Diff(test.want, strings.Join(strings.Fields(string(out)), " ")); diff != "" {
			t.Errorf("%s:\n%s", test.filter, diff)
		}
	}
}
