package rdmacore

import (
	"net/netip"
	"testing"
)

func TestChooseGID(t *testing.T) {
	const port, vlan = 4, 9
	entry := func(index uint8, address string, v2 bool, ifindex int) gidEntry {
		return gidEntry{gid: netip.MustParseAddr(address).As16(), index: index, v2: v2, ifindex: ifindex}
	}
	defaultV1, defaultV2 := entry(0, "fe80::1", false, port), entry(1, "fe80::1", true, port)
	private := entry(5, "fe80::77", true, port)
	for name, test := range map[string]struct {
		table []gidEntry
		want  gidEntry
	}{
		"empty":      {},
		"ConnectX-3": {[]gidEntry{defaultV1, entry(1, "fe80::77", false, port)}, defaultV1},
		"ConnectX-5 with addresses and a VLAN": {[]gidEntry{
			defaultV1, defaultV2, entry(3, "::ffff:10.0.0.1", true, port), entry(5, "fd00::1", true, port), entry(7, "fe80::1", true, vlan),
		}, defaultV2},
		"a link-local address not made from the MAC": {[]gidEntry{defaultV1, defaultV2, private, entry(6, "fe80::77", false, port)}, private},
	} {
		if got := chooseGID(test.table); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}
