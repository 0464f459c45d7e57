package rdmacore

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/fstest"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

const (
	ourPort      = 0x0002c90300a1b2c1
	ourAddress   = "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:a1:b2:c1"
	otherAddress = "80:00:02:09:fe:80:00:00:00:00:00:00:00:02:c9:03:00:a1:b2:c2"
)

func TestReadInterfaces(t *testing.T) {
	type files = map[string]string
	root := t.TempDir()
	for name, attributes := range map[string]files{
		".":        {"bonding_masters": "bond0"},
		"bond0":    {"type": "32", "ifindex": "9", "address": ourAddress, "flags": "0x1403", "carrier": "1"},
		"ib0":      {"type": "32", "ifindex": "4", "address": ourAddress, "pkey": "0xffff", "flags": "0x1003", "carrier": "1"},
		"ib0.8010": {"type": "32", "ifindex": "5", "address": ourAddress, "pkey": "0x8010", "flags": "0x1003", "carrier": "0"},
		"ib0.8020": {"type": "32", "ifindex": "6", "address": ourAddress, "pkey": "0x8020", "flags": "0x1002"},
		"ib1":      {"type": "32", "ifindex": "7", "address": otherAddress, "pkey": "0xffff", "flags": "0x1003", "carrier": "1"},
		"vanished": {"type": "32", "pkey": "0xffff"},
		"veth0":    {"type": "1", "ifindex": "8", "address": "02:00:00:00:00:01", "flags": "0x1003", "carrier": "1"},
	} {
		dir := filepath.Join(root, name)
		if err := os.MkdirAll(dir, 0o755); err != nil {
			t.Fatal(err)
		}
		for file, text := range attributes {
			if err := os.WriteFile(filepath.Join(dir, file), []byte(text+"\n"), 0o644); err != nil {
				t.Fatal(err)
			}
		}
	}
	want := []hermon.KernelInterface{
		{Name: "ib0", Index: 4, PKey: 0xffff, Up: true},
		{Name: "ib0.8010", Index: 5, PKey: 0x8010},
		{Name: "ib0.8020", Index: 6, PKey: 0x8020, Off: true},
	}
	if got, err := readInterfaces(root, ourPort); !slices.Equal(got, want) || err != nil {
		t.Errorf("got %+v and error %v, want %+v", got, err, want)
	}
	if _, err := readInterfaces(filepath.Join(root, "unmounted"), ourPort); err == nil {
		t.Error("a missing sysfs passed for a host without interfaces")
	}
}

func TestCountersThatACardLacksAreLeftOut(t *testing.T) {
	port := t.TempDir()
	err := os.CopyFS(port, fstest.MapFS{
		"hw_counters/out_of_buffer":   {Data: []byte("4294967295\n")},
		"counters/port_xmit_discards": {Data: []byte("0\n")},
		"counters/port_rcv_errors":    {Data: []byte("N/A (no PMA)\n")},
	})
	want := map[hermon.DropReason]uint64{hermon.DropNoReceive: 4294967295, hermon.DropNotSent: 0}
	if got := readDrops(port); err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v and error %v, want %v", got, err, want)
	}
}

func TestParseMbps(t *testing.T) {
	for rate, want := range map[string]int{
		"2.5 Gb/sec (1X SDR)": 2500,
		"56 Gb/sec (4X FDR)":  56000,
		"800 Gb/sec (4X XDR)": 800000,
		"":                    0,
	} {
		if got := parseMbps(rate); got != want {
			t.Errorf("%q: got %d, want %d", rate, got, want)
		}
	}
}

func FuzzAttributes(f *testing.F) {
	for _, seed := range []string{ourAddress, "02:00:00:00:00:01", "400 Gb/sec (4X NDR)", "NaN", "-1e99"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if mbps := parseMbps(text); mbps < 0 {
			t.Errorf("%q is %d Mb/s", text, mbps)
		}
		if isOnPort(text, ourPort) && isOnPort(text, ourPort+1) {
			t.Errorf("%q is on two ports", text)
		}
	})
}
