package filter

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func report(etherType uint16, parts ...[]byte) []byte {
	return slices.Concat(make([]byte, 4),
		nl.NewRtAttr(attrHeader, append(binary.BigEndian.AppendUint16(nil, etherType), 0, 0)).Serialize(),
		nl.NewRtAttr(attrPort, []byte{0, 0, 0, 7}).Serialize(),
		nl.NewRtAttr(attrPayload, slices.Concat(parts...)).Serialize())
}

func ip(text string) []byte { return netip.MustParseAddr(text).AsSlice() }

func arpReport(sender, target string) []byte {
	return report(unix.ETH_P_ARP, make([]byte, 14), ip(sender), make([]byte, 6), ip(target))
}

func ndReport(kind byte, source, target string) []byte {
	return report(unix.ETH_P_IPV6, []byte{6: unix.IPPROTO_ICMPV6, 7: 255}, ip(source), ip("ff02::1"), []byte{0: kind, 7: 0}, ip(target))
}

var reports = []struct {
	data []byte
	want string
}{
	{report(unix.ETH_P_IP, make([]byte, 12), ip("10.0.0.1")), "[10.0.0.1]"},
	{report(unix.ETH_P_IP, make([]byte, 12), ip("224.0.0.1")), "[]"},
	{report(unix.ETH_P_IP, make([]byte, 15)), "[]"},
	{arpReport("10.0.0.1", "10.0.0.2"), "[10.0.0.1]"},
	{arpReport("0.0.0.0", "10.0.0.2"), "[10.0.0.2]"},
	{arpReport("127.0.0.1", "10.0.0.2"), "[]"},
	{ndReport(ndSolicitation, "fd00::1", "fd00::2"), "[fd00::1]"},
	{ndReport(ndSolicitation, "::", "fe80::2"), "[fe80::2]"},
	{ndReport(ndAdvertisement, "fe80::1", "fd00::2"), "[fe80::1 fd00::2]"},
	{ndReport(ndSolicitation, "::ffff:10.0.0.1", "fd00::2"), "[]"},
}

func TestParseReport(t *testing.T) {
	for _, test := range reports {
		if got := parseReport(test.data); got.Port != 7 || fmt.Sprint(got.Addresses) != test.want {
			t.Errorf("%x gives port %d and %v, want %s", test.data, got.Port, got.Addresses, test.want)
		}
	}
}

func FuzzParseReport(f *testing.F) {
	for _, test := range reports {
		f.Add(test.data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, addr := range parseReport(data).Addresses {
			if !addr.IsValid() || addr.IsMulticast() || addr.IsUnspecified() || addr.IsLoopback() {
				t.Errorf("a pod could claim %s", addr)
			}
		}
	})
}
