package doctor

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// sysfs is a host with one ConnectX and the kernel's IPoIB.
var sysfs = map[string]string{
	"sys/bus/pci/devices/0000:3b:00.0/class":         "0x020700",
	"sys/class/infiniband/mlx5_0/node_type":          "1: CA",
	"sys/class/infiniband/mlx5_0/ports/1/link_layer": "InfiniBand",
	"sys/class/infiniband/irdma0/node_type":          "4: RNIC",
	"sys/class/infiniband_verbs/uverbs0/ibdev":       "mlx5_0",
	"sys/class/infiniband_mad/umad0/ibdev":           "mlx5_0",
	"sys/class/infiniband_mad/issm0/ibdev":           "mlx5_0",
	"sys/class/net/ib0/type":                         "32",
	"dev/infiniband/uverbs0":                         "",
	"dev/infiniband/umad0":                           "",
	"dev/infiniband/rdma_cm":                         "",
}

func machineWithout(t *testing.T, missing ...string) machine {
	t.Helper()
	root := t.TempDir()
	for path, text := range sysfs {
		path = filepath.Join(root, path)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text+"\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for _, path := range missing {
		if err := os.RemoveAll(filepath.Join(root, path)); err != nil {
			t.Fatal(err)
		}
	}
	return machine(root)
}

func wantFirst(t *testing.T, findings Findings, words ...string) {
	t.Helper()
	var out strings.Builder
	if err := findings.sorted()[:min(1, len(findings))].Write(&out); err != nil {
		t.Fatal(err)
	}
	for _, word := range words {
		if !strings.Contains(out.String(), word) {
			t.Errorf("want %q first in %v", word, findings)
		}
	}
}

func TestWhatKeepsACardFromUserSpace(t *testing.T) {
	listed := []hermon.DeviceName{"mlx5_0"}
	if flaws := machineWithout(t).flaws(listed); len(flaws) > 0 {
		t.Errorf("a sound machine has %v", flaws)
	}
	wantFirst(t, machineWithout(t, "sys").flaws(nil), "FAULT", "no InfiniBand or RoCE card")
	wantFirst(t, machineWithout(t, "sys/class").flaws(nil), "FAULT", "0000:3b:00.0", "modprobe mlx5_ib")
	wantFirst(t, machineWithout(t, "sys/class/infiniband_verbs").flaws(nil), "FAULT", "modprobe ib_uverbs")
	wantFirst(t, machineWithout(t, "dev").flaws(nil), "FAULT", "uverbs0", "/dev/infiniband")
	wantFirst(t, machineWithout(t).flaws(nil), "FAULT", "mlx5_0", "ibverbs-providers")
	wantFirst(t, machineWithout(t, "sys/class/infiniband_mad").flaws(listed), "FAULT", "modprobe ib_umad")
	wantFirst(t, machineWithout(t, "dev/infiniband/rdma_cm").flaws(listed), "warning", "modprobe rdma_ucm")
}

func TestBroadcastGroupAgainstPort(t *testing.T) {
	group := subnet.Group{MTU: ib.MTU4096, Address: hermon.Address{Rate: 16}}
	judge := func(mtu ib.MTU, mbps int, exists bool) Findings {
		return Findings{judgeGroup("0x8010", hermon.PortInfo{MTU: mtu, Mbps: mbps}, group, exists)}
	}
	wantFirst(t, judge(ib.MTU4096, 100_000, true), "ok")
	wantFirst(t, judge(ib.MTU4096, 100_000, false), "warning", "ipoib")
	wantFirst(t, judge(ib.MTU2048, 100_000, true), "FAULT", "MTU 4096, above the port's 2048", "mtu=4 ")
	wantFirst(t, judge(ib.MTU4096, 56_000, true), "FAULT", "needs 100 Gb/s", "rate=12 ")
}

func TestKernel(t *testing.T) {
	var old, lacking examination
	old.checkKernel(ipoib.FrameLimits{IPv4: 65535, IPv6: 262129}, nil)
	wantFirst(t, old.findings, "warning", "64 KiB for IPv4 and 256 KiB", "Linux 6.3")
	lacking.checkKernel(ipoib.FrameLimits{}, &partition.FeatureError{Feature: "veth", Options: "CONFIG_VETH", Err: unix.EOPNOTSUPP})
	wantFirst(t, lacking.findings, "FAULT", "cannot use veth", "CONFIG_VETH")
}
