package netdev

import (
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func linkMessage(family int) []byte {
	return slices.Concat(linkHeader(family, 7).Serialize(), number(unix.IFLA_LINK, 9).Serialize(), number(unix.IFLA_MTU, 2044).Serialize(),
		nl.NewRtAttr(unix.IFLA_ADDRESS, []byte{2, 0, 0, 0, 0, 1}).Serialize())
}

func TestParseSighting(t *testing.T) {
	want := Sighting{Index: 7, Peer: 9, MTU: 2044, MAC: [6]byte{2, 0, 0, 0, 0, 1}}
	if got, ok := parseSighting(linkMessage(unix.AF_UNSPEC)); !ok || got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if got, ok := parseSighting(linkMessage(unix.AF_BRIDGE)); ok {
		t.Errorf("a bridge's message about its port gave %+v", got)
	}
}

func FuzzParseSighting(f *testing.F) {
	f.Add(linkMessage(unix.AF_UNSPEC))
	f.Add(linkMessage(unix.AF_UNSPEC)[:22])
	f.Fuzz(func(t *testing.T, data []byte) {
		if link, ok := parseSighting(data); ok && len(data) < unix.SizeofIfInfomsg {
			t.Errorf("%d bytes gave %+v", len(data), link)
		}
	})
}
