package ipoib

import (
	"bytes"
	"encoding/hex"
	"net/netip"
	"reflect"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

var (
	sampleLink = LinkAddr{QPN: 0x00004f, GID: ib.NewGID(ib.DefaultSubnetPrefix, 0x0002c90300001234)}
	sampleARP  = arpMessage{arpRequest, sampleLink.appendTo(nil), netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")}
	sampleND   = newNeighbourMessage(neighbourSolicitation, 0, netip.MustParseAddr("fd00::1"), netip.MustParseAddr("ff02::1:ff00:2"),
		netip.MustParseAddr("fd00::2"), sampleLink.appendTo(nil))
	sampleHandshake = handshake{step: stepAccept, lane: 3, id: 77, from: sampleLink, qpn: 0x123, psn: 9, mtu: ib.MTU4096, limits: fullLimits}
)

const sampleLinkHex = "0000004f" + "fe800000000000000002c90300001234"

func TestWireLayouts(t *testing.T) {
	for name, test := range map[string]struct {
		got  []byte
		want string
	}{
		"ARP":       {ipoibARP.marshal(sampleARP), "0020080014040001" + sampleLinkHex + "0a000001" + hex.EncodeToString(make([]byte, 20)) + "0a000002"},
		"ND option": {ipoibND.marshal(sampleND)[ipv6HeaderLen+24:], "01030000" + sampleLinkHex},
		// Agents of different releases must go on understanding this.
		"handshake": {sampleHandshake.marshal(), "69626301" + "02030501" + "000000000000004d" + sampleLinkHex + "00000123" + "00000009" + "00078000" + "00078000"},
	} {
		if got := hex.EncodeToString(test.got); got != test.want {
			t.Errorf("%s is\n%s, want\n%s", name, got, test.want)
		}
	}
}

func TestLinkAddrFlagsAreIgnored(t *testing.T) {
	b := sampleLink.appendTo(nil)
	b[0] = 0xa0
	if got := parseLinkAddr(b); got != sampleLink {
		t.Errorf("got %v", got)
	}
}

func TestNeighbourMACsAreDistinctAndRemote(t *testing.T) {
	seen := make(map[MAC]netip.Addr)
	for node := range 300 {
		for pod := range 300 {
			addr := netip.AddrFrom16([16]byte{0xfd, 6: byte(node >> 8), 7: byte(node), 14: byte(pod >> 8), 15: byte(pod)})
			mac := neighbourMAC(addr)
			if other, taken := seen[mac]; taken || !IsRemote(mac) || mac.IsGroup() || IsRemote(RandomMAC()) {
				t.Fatalf("%s has MAC %s, as has %s", addr, mac, other)
			}
			seen[mac] = addr
		}
	}
}

func TestQueriesAreWellFormed(t *testing.T) {
	igmp, mld := generalQueries(answerTime)
	for first, packet := range map[gopacket.LayerType][]byte{layers.LayerTypeIPv4: igmp, layers.LayerTypeIPv6: mld} {
		decoded := gopacket.NewPacket(packet, first, gopacket.Default)
		if decoded.ErrorLayer() != nil || decoded.Layer(layers.LayerTypeIGMP) == nil && decoded.Layer(layers.LayerTypeMLDv2MulticastListenerQuery) == nil {
			t.Errorf("got %v", decoded)
		}
	}
}

func FuzzARP(f *testing.F) {
	f.Add(ipoibARP.marshal(sampleARP))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, form := range []arpForm{ipoibARP, ethernetARP} {
			if m, ok := form.parse(b); ok {
				if again, ok := form.parse(form.marshal(m)); !ok || !reflect.DeepEqual(again, m) {
					t.Errorf("%v became %v", m, again)
				}
			}
		}
	})
}

// FuzzND gets its checksums right, or it would hardly ever reach the options.
func FuzzND(f *testing.F) {
	f.Add(ipoibND.marshal(sampleND)[ipv6HeaderLen:])
	f.Fuzz(func(t *testing.T, icmp []byte) {
		if len(icmp) < 4 {
			return
		}
		ip := icmpv6Packet(sampleND.source, sampleND.destination, ndHopLimit, nil, bytes.Clone(icmp))
		if !isND(ip) {
			return
		}
		for _, form := range []ndForm{ipoibND, ethernetND} {
			if m, ok := form.parse(ip); ok {
				again, ok := form.parse(form.marshal(m))
				if !ok || again.resolution() != m.resolution() || !bytes.Equal(again.hardware, m.hardware) {
					t.Errorf("%v became %v", m, again)
				}
			}
		}
	})
}

func FuzzHandshake(f *testing.F) {
	f.Add(sampleHandshake.marshal())
	f.Fuzz(func(t *testing.T, b []byte) {
		if h, ok := parseHandshake(b); ok {
			if again, ok := parseHandshake(h.marshal()); !ok || again != h || h.limits.IPv4 > MaxFrame {
				t.Errorf("%v became %v", h, again)
			}
		}
	})
}

func FuzzReport(f *testing.F) {
	header := ipHeader(sampleARP.sender, allRouters4, layers.IPProtocolIGMP)
	f.Add(serialize(f, header, gopacket.Payload{igmpV3Report, 0, 0, 0, 0, 0, 0, 1, recordToExclude, 0, 0, 0, 239, 1, 1, 1}))
	_, mld := generalQueries(answerTime)
	f.Add(mld)
	f.Fuzz(func(t *testing.T, ip []byte) {
		if !isIP(typeIPv4, ip) && !isIP(typeIPv6, ip) {
			return
		}
		groups := 0
		parseReport(ip, func(group netip.Addr, _ interest) {
			if groups++; !group.IsValid() || groups*8 > len(ip) {
				t.Fatalf("group %d is %v", groups, group)
			}
		})
	})
}
