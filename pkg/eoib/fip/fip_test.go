package fip

import (
	"encoding/hex"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

var (
	mac     = ether.MAC{0x0a, 1, 2, 3, 4, 5}
	address = Address{QPN: 0x123456, SL: 3, PortID: 0xabc, LID: 7, GUID: 0x100001}
	entry   = Entry{Valid: true, Type: EntryGateway, MAC: mac, QPN: 0x48, SL: 2, LID: 9}
)

// The bytes follow the structs of illumos's fip.h. M stands for the vendor's name,
// and Z for eight zero bytes.
const addressHex = "f0070000 M 00123456 3abc 0007 0000000000100001"

var examples = []struct {
	message Message
	hex     string
}{
	{Message{Kind: Solicit, Address: address}, "00000000 fff90001 000b0000 0d030000 M" + addressHex},
	{
		Message{Kind: Advertise, Available: true, Solicited: true, Address: address, Gateway: Gateway{
			HostVNICs: true, VNICs: 0x123, SystemGUID: 5, SystemName: "gw", PortName: "12345678",
			AdvertisePeriod: 8 * time.Second, HeartbeatPeriod: time.Second, KeepalivePeriod: time.Millisecond,
		}},
		"00000000 fff90002 00240006 0d030000 M" + addressHex + "f1040000 M 80000123" +
			"f80f0000 M 0000000000000005 6777000000000000 ZZZ 3132333435363738 f9060000 M 00001f40 000003e8 00000001",
	},
	{
		Message{Kind: Login, Address: address, VNIC: VNIC{ID: 0x8001, OwnMAC: true, MAC: mac, ControlQPN: 0x49, Name: "a"}},
		"00000000 fff90003 00180000 0d030000 M" + addressHex + "f20d0000 M 0000 8001 5000 0a0102030405 Z 00000049 6100000000000000 Z",
	},
	{
		Message{Kind: LoginAck, Address: address, PKey: 0x8010, VNIC: VNIC{MTU: 1500, VLAN: 5, Prefix: Prefix{1, 2, 3, 4, 5}, MACBits: 6, Syndrome: UnknownHost}},
		"00000000 fff90004 001c0000 0d030000 M" + addressHex + "f20d0000 M 05dc 0000 0005 000000000000 0102030405 000006 04000000 ZZ f6040000 M 00008010",
	},
	{
		Message{Kind: Logout, Hub: 0xabc005, VNIC: VNIC{ID: 1, MAC: mac}, Address: Address{GUID: 2}},
		"00000000 fff90005 00110000 0d030000 M f50d0000 M 00abc005 00000000 0001 0a0102030405 0000000000000002 ZZ",
	},
	{
		Message{Kind: Keepalive, Periodic: true, WantsTable: true, TUSN: 9},
		"00000000 fff90008 00110000 0d030000 M f50d0000 M c0000000 00000009 ZZZZ",
	},
	{
		Message{Kind: Update, EthernetUp: true, Hub: 1, TUSN: 2, Entries: []Entry{entry}},
		"00000000 fff90006 000d0000 0d030000 M f3090000 M 10000001 00000002 8100 0a0102030405 00000048 00020009",
	},
	{
		Message{Kind: Table, Hub: 1, TUSN: 2, Last: true, Total: 61, Entries: []Entry{entry}, Checksum: 3},
		"00000000 fff90007 000f0000 0d030000 M f40b0000 M 00000001 00000002 8000003d 8100 0a0102030405 00000048 00020009 00000003",
	},
}

func TestMessagesHaveTheirBytes(t *testing.T) {
	expand := strings.NewReplacer(" ", "", "M", hex.EncodeToString([]byte("Mellanox")), "Z", "0000000000000000")
	for _, example := range examples {
		b := example.message.Marshal()
		if got, want := hex.EncodeToString(b), expand.Replace(example.hex); got != want {
			t.Errorf("kind %d is\n%s, not\n%s", example.message.Kind, got, want)
		}
		if got, err := Parse(b); err != nil || !reflect.DeepEqual(got, example.message) {
			t.Errorf("read %+v as %+v, %v", example.message, got, err)
		}
		for length := range b {
			if _, err := Parse(b[:length]); err == nil {
				t.Errorf("kind %d was read from %d of its %d bytes", example.message.Kind, length, len(b))
			}
		}
	}
}

func TestFragmentsFitTheLeastMTU(t *testing.T) {
	for _, total := range []int{1, fragmentEntries, fragmentEntries + 1, 4096} {
		entries, got := slices.Repeat([]Entry{entry}, total), 0
		for i, fragment := range Fragments(1, 2, entries) {
			b := fragment.Marshal()
			m, err := Parse(b)
			if got += len(m.Entries); err != nil || len(b) > 1024 || m.First != (i == 0) || m.Last != (got == total) || m.Total != total {
				t.Fatalf("fragment %d of %d entries has %d bytes: %+v, %v", i, total, len(b), m, err)
			}
		}
		if got != total {
			t.Errorf("%d of %d entries arrived", got, total)
		}
	}
}

func TestMGID(t *testing.T) {
	want := ib.GID{0xff, 0x12, 0xe0, 0x1b, 1, 2, 0, 0, 0, 0, 0x03, 0xff, 0, 0xab, 0xc0, 0x05}
	if got := (Prefix{0xff, 0x12, 0xe0, 0x1b, 1}).MGID(UpdateGroup, 10, NewHubID(0xabc, 5)); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func FuzzParse(f *testing.F) {
	for _, example := range examples {
		f.Add(example.message.Marshal())
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := Parse(b)
		if err != nil {
			return
		}
		if again, err := Parse(m.Marshal()); err != nil || !reflect.DeepEqual(m, again) {
			t.Errorf("%+v came back as %+v, %v", m, again, err)
		}
	})
}
