package ib

import (
	"encoding/json"
	"net/netip"
	"strings"
	"testing"
)

func TestParsePKey(t *testing.T) {
	for text, want := range map[string]PKey{"0x10": 0x8010, "0x8010": 0x8010, "0X7FFF": 0xffff, "\t0x000a\n": 0x800a} {
		if got, err := ParsePKey(text); err != nil || got != want {
			t.Errorf("%q: got %s, %v, want %s", text, got, err, want)
		}
	}
	for text, advice := range map[string]string{
		"8010":  `"0x8010" if it is hex, or "0x1f4a" if it is decimal`,
		"32784": `"0x8010" if it is decimal`,
		"800a":  "write hex with 0x", "": "write hex with 0x", "0x": "write hex with 0x", "0x10000": "write hex with 0x", "0x-1": "write hex with 0x",
		"0x0": "names no partition", "0x8000": "names no partition",
	} {
		if _, err := ParsePKey(text); err == nil || !strings.Contains(err.Error(), advice) {
			t.Errorf("%q: got %v, want %s", text, err, advice)
		}
	}
}

func TestAdmits(t *testing.T) {
	for pair, want := range map[[2]PKey]bool{
		{0x8010, 0x8010}: true, {0x8010, 0x0010}: true,
		{0x0010, 0x0010}: false, {0x8010, 0x8020}: false, {0x8000, 0x8000}: false, {0x8010, 0}: false,
	} {
		if pair[0].Admits(pair[1]) != want || pair[1].Admits(pair[0]) != want {
			t.Errorf("%v: want %t", pair, want)
		}
	}
}

func TestParseGUID(t *testing.T) {
	for text, want := range map[string]GUID{"0x100001": 0x100001, "0X0002C90300001234": 0x0002c90300001234} {
		if got, err := ParseGUID(text); err != nil || got != want {
			t.Errorf("%q: got %s, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "0x", "0x0", "100001", "0x10000000000000000", "0002:c903:0000:1234"} {
		if got, err := ParseGUID(text); err == nil {
			t.Errorf("%q: got %s", text, got)
		}
	}
}

func TestMGIDs(t *testing.T) {
	broadcast := BroadcastMGID(0x0010, ScopeSite)
	if got := broadcast.String(); got != "ff15:401b:8010::ffff:ffff" {
		t.Errorf("broadcast group %s", got)
	}
	for address, want := range map[string]string{
		"224.0.0.1":                 "ff15:401b:8010::1",
		"239.255.255.250":           "ff15:401b:8010::fff:fffa",
		"ff02::1:ff00:5":            "ff15:601b:8010::1:ff00:5",
		"ff3e:40:2001:db8:1:2:3:4a": "ff15:601b:8010:db8:1:2:3:4a",
	} {
		mgid := IPMulticastMGID(broadcast, netip.MustParseAddr(address))
		if pkey, isIP := mgid.IPoIBPartition(); mgid.String() != want || !isIP || pkey != 0x8010 || mgid.Scope() != ScopeSite {
			t.Errorf("%s: got %s in %s, want %s", address, mgid, pkey, want)
		}
	}
	for _, gid := range []GID{testPort, {0xff, 0x12, 0xe0, 0x1b}, {0xfe, 0x80, 0x40, 0x1b}} {
		if _, isIP := gid.IPoIBPartition(); isIP {
			t.Errorf("%s passes for an IPoIB group", gid)
		}
	}
}

func TestTextFormsRoundTrip(t *testing.T) {
	type identity struct {
		GUID GUID
		GID  GID
		PKey PKey
	}
	const text = `{"GUID":"0x0002c90300001234","GID":"fe80::2:c903:0:1234","PKey":"0x0010"}`
	want := identity{testPort.GUID(), testPort, 0x0010}
	var got identity
	if err := json.Unmarshal([]byte(text), &got); err != nil || got != want {
		t.Errorf("read %+v, %v", got, err)
	}
	if written, err := json.Marshal(want); err != nil || string(written) != text {
		t.Errorf("wrote %s, %v", written, err)
	}
	if got.GID.UnmarshalText([]byte("10.0.0.1")) == nil {
		t.Error("took an IPv4 address for a GID")
	}
}

func TestCodes(t *testing.T) {
	for rate, want := range map[Rate]int{0: 0, 2: 2_500, Rate10Gbps: 10_000, 12: 56_000, 16: 100_000, 21: 400_000, 63: 0} {
		if got := rate.Mbps(); got != want {
			t.Errorf("rate %d is %d Mb/s, want %d", rate, got, want)
		}
	}
	if MTU256.Bytes() != 256 || MTU4096.Bytes() != 4096 || MTU(0).IsValid() || MTU(6).IsValid() {
		t.Error("the MTU codes are not 1 to 5 for 256 to 4096")
	}
}

func FuzzParseText(f *testing.F) {
	for _, seed := range []string{"0x8010", "8010", "0x0002c90300001234"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if pkey, err := ParsePKey(text); err == nil {
			if again, err := ParsePKey(pkey.String()); err != nil || again != pkey || !pkey.IsValid() || !pkey.IsFull() {
				t.Fatalf("%q gave %s, then %s, %v", text, pkey, again, err)
			}
		}
		if guid, err := ParseGUID(text); err == nil {
			if again, err := ParseGUID(guid.String()); err != nil || again != guid {
				t.Fatalf("%q gave %s, then %s, %v", text, guid, again, err)
			}
		}
	})
}
