package stdhost

import (
	"net/netip"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

var (
	someLink = LinkAddress{Flags: flagRC, QPN: 0x48, GID: ib.NewGID(ib.DefaultSubnetPrefix, 7)}
	someARP  = arp{operation: arpRequest, senderLink: someLink, sender: netip.MustParseAddr("10.0.0.1"), target: netip.MustParseAddr("10.0.0.2")}
	someND   = nd{kind: solicitation, link: someLink, source: netip.MustParseAddr("fd00::1"), destination: netip.MustParseAddr("fd00::2"), target: netip.MustParseAddr("fd00::2")}
)

func TestMGID(t *testing.T) {
	for group, want := range map[string]string{
		"255.255.255.255": "ff12:401b:8010::ffff:ffff",
		"239.129.2.3":     "ff12:401b:8010::f81:203",
		"ff05::1:2:3:4:5": "ff12:601b:8010:1:2:3:4:5",
	} {
		if got := MGID(0x10, netip.MustParseAddr(group)).String(); got != want {
			t.Errorf("%s is %s, want %s", group, got, want)
		}
	}
}

func TestEthernetFormsAreRefused(t *testing.T) {
	request := someARP.frame()[encapsulationLen:]
	request[1] = 1
	if _, err := parseARP(request); err == nil {
		t.Error("hardware type 1 passed")
	}
	packet := someND.frame()[encapsulationLen:][:ipv6HeaderLen+ndLen+8]
	packet[5], packet[ipv6HeaderLen+ndLen+1], packet[ipv6HeaderLen+2], packet[ipv6HeaderLen+3] = ndLen+8, 1, 0, 0
	sum := icmpChecksum(packet)
	packet[ipv6HeaderLen+2], packet[ipv6HeaderLen+3] = byte(sum>>8), byte(sum)
	if _, err := parseND(packet); err == nil || err.Error() != "ND option 1 has 8 bytes" {
		t.Errorf("an option of 8 bytes gives %v", err)
	}
}

func FuzzResolution(f *testing.F) {
	f.Add(someARP.frame()[encapsulationLen:])
	f.Add(someND.frame()[encapsulationLen:])
	f.Fuzz(func(t *testing.T, packet []byte) {
		if a, err := parseARP(packet); err == nil {
			if again, err := parseARP(a.frame()[encapsulationLen:]); err != nil || again != a {
				t.Errorf("%+v comes back as %+v, %v", a, again, err)
			}
		}
		if !isND(packet) {
			return
		}
		if m, err := parseND(packet); err == nil && m.link != (LinkAddress{}) {
			if again, err := parseND(m.frame()[encapsulationLen:]); err != nil || again != m {
				t.Errorf("%+v comes back as %+v, %v", m, again, err)
			}
		}
	})
}
