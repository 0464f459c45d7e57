package offload

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"pgregory.net/rapid"
)

func fragment(packet []byte, mtu int) [][]byte {
	var f Fragmenter
	must(f.Fragment(packet, mtu))
	return drain(f.Next)
}

func TestFragmentsOfFragmentsReassemble(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		s := spec{udp: true, options: rapid.Bool().Draw(t, "options"), payload: noise(rapid.IntRange(0, 65000).Draw(t, "size"))}
		packet, mtu := s.wire(), rapid.IntRange(68, 3000).Draw(t, "second MTU")
		var whole []byte
		more := true
		for _, first := range fragment(packet, rapid.IntRange(68, 9000).Draw(t, "first MTU")) {
			for _, piece := range fragment(first, mtu) {
				var ip layers.IPv4
				must(ip.DecodeFromBytes(piece, gopacket.NilDecodeFeedback))
				if !more || len(piece) > mtu || int(ip.Length) != len(piece) || int(ip.FragOffset)*8 != len(whole) ||
					referenceSum(ip.Contents, 0) != 0xffff {
					t.Fatalf("after %d bytes came %x", len(whole), ip.Contents)
				}
				want := packet[ipv4Len:len(ip.Contents)]
				if s.options && len(whole) > 0 {
					want = []byte{0x94, 4, 0, 0, 1, 1, 1, 1}
				}
				if got := ip.Contents[ipv4Len:]; !bytes.Equal(got, want) {
					t.Fatalf("after %d bytes the options are %x, want %x", len(whole), got, want)
				}
				whole, more = append(whole, ip.Payload...), ip.Flags&layers.IPv4MoreFragments != 0
			}
		}
		if more || !bytes.Equal(whole, packet[ipHeaderLen(packet):]) {
			t.Fatal("the fragments do not add up to the packet")
		}
	})
}

func TestFragmentRefuses(t *testing.T) {
	var f Fragmenter
	for _, c := range []struct {
		packet []byte
		mtu    int
		want   error
	}{
		{spec{df: true}.wire(), 1500, errMayNotFragment},
		{spec{v6: true}.wire(), 1500, errMayNotFragment},
		{spec{}.wire()[:30], 1500, errLength},
		{spec{}.wire(), 27, errTinyMTU},
	} {
		if err := f.Fragment(c.packet, c.mtu); !errors.Is(err, c.want) || drain(f.Next) != nil {
			t.Errorf("%x: got %v, want %v", c.packet, err, c.want)
		}
	}
}

func between(src, dst netip.Addr) []byte {
	packet := spec{v6: src.Is6(), udp: true, df: true, payload: noise(3000)}.wire()
	copy(addresses(packet), slices.Concat(src.AsSlice(), dst.AsSlice()))
	return packet
}

// tooBigByGopacket builds the error that packet should earn.
func tooBigByGopacket(packet []byte, from, to netip.Addr) []byte {
	stack := []gopacket.SerializableLayer{
		&layers.IPv4{Version: 4, TTL: 64, Protocol: layers.IPProtocolICMPv4, SrcIP: from.AsSlice(), DstIP: to.AsSlice()},
		&layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(3, 4), Seq: 2044},
		gopacket.Payload(packet[:576-28]),
	}
	if from.Is6() {
		ip := &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: layers.IPProtocolICMPv6, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
		icmp := &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(2, 0)}
		must(icmp.SetNetworkLayerForChecksum(ip))
		stack = []gopacket.SerializableLayer{ip, icmp, gopacket.Payload(append(be.AppendUint32(nil, 2044), packet[:1280-48]...))}
	}
	buf := gopacket.NewSerializeBuffer()
	must(gopacket.SerializeLayers(buf, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...))
	return buf.Bytes()
}

func TestTooBig(t *testing.T) {
	for _, c := range []struct{ src, dst, from netip.Addr }{
		{client4, server4, server4},
		{client4, netip.MustParseAddr("239.1.1.1"), dummySource4},
		{client4, netip.MustParseAddr("255.255.255.255"), dummySource4},
		{client6, server6, server6},
		{client6, netip.MustParseAddr("ff02::1"), dummySource6},
	} {
		packet, out := between(c.src, c.dst), noise(1280)
		expectPackets(t, [][]byte{out[:TooBig(out, packet, 2044)]}, [][]byte{tooBigByGopacket(packet, c.from, c.src)})
	}
}

func TestTooBigKeepsQuiet(t *testing.T) {
	for name, packet := range map[string][]byte{
		"no source":        between(netip.IPv4Unspecified(), server4),
		"a group's source": between(netip.MustParseAddr("ff02::1"), server6),
		"a later fragment": fragment(spec{payload: noise(200)}.wire(), 100)[1],
		"an ICMP error":    tooBigByGopacket(between(client4, server4), server4, client4),
		"an ICMPv6 error":  tooBigByGopacket(between(client6, server6), server6, client6),
	} {
		if TooBig(make([]byte, 1280), packet, 1280) != 0 {
			t.Errorf("%s earned an error", name)
		}
	}
}
