package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/hermon"
)

// checkCards returns the cards that work, held, and notes their ports.
func (e *examination) checkCards(provider hermon.Provider, registry *hermon.Registry) []*hermon.Device {
	if e.Fabric != nil {
		if _, err := fabric.NewClient(e.Fabric.Dir).Status(); err != nil {
			e.fault("fabric", "no switch answers in "+e.Fabric.Dir, "start `ib-fabric run` with that --dir")
			return nil
		}
	}
	devices, leftOut := registry.Scan()
	for _, device := range devices {
		e.ports = append(e.ports, device.Ports()...)
		e.ok("card", "%s, firmware %s", device.Name(), device.Info().Firmware)
	}
	var flaws []Finding
	if e.Fabric == nil {
		listed, _ := provider.Devices() // Scan has the error
		flaws = machine("/").flaws(listed)
	} else if len(devices) < len(e.Fabric.GUIDs) {
		flaws = []Finding{{Fault, "card", "a software card is unplugged or refused", "put it back with `ib-fabric fault replug`, or read the switch's log"}}
	}
	if len(flaws) == 0 && leftOut != nil {
		flaws = []Finding{{Fault, "card", leftOut.Error(), "look for the card's messages in `dmesg`"}}
	}
	for _, flaw := range flaws {
		if len(devices) > 0 { // the network may well be on one that works
			flaw.Level = Warning
		}
		e.findings = append(e.findings, flaw)
	}
	return devices
}

// A machine is the root of /sys and /dev.
type machine string

// flaws says what keeps the kernel's cards from user space. listed are those that
// libibverbs has, which passes over the others without a word.
func (m machine) flaws(listed []hermon.DeviceName) (flaws []Finding) {
	const infiniBandController = "0x020700"
	cards := m.having("sys/class/infiniband", "node_type", "1: CA")
	if len(cards) == 0 {
		if slots := m.having("sys/bus/pci/devices", "class", infiniBandController); len(slots) > 0 {
			return []Finding{{Fault, "card", "the card at PCI " + slots[0] + " has no RDMA driver", "load it: `modprobe mlx5_ib` for ConnectX-4 and later"}}
		}
		return []Finding{{Fault, "card", "the kernel has no InfiniBand or RoCE card", "fit one and load its driver, or use --fabric and --guid for the software fabric"}}
	}
	for _, card := range cards {
		if flaw, found := m.fileFlaw(card, "infiniband_verbs", "uverbs"); found {
			flaws = append(flaws, flaw)
		} else if !slices.Contains(listed, hermon.DeviceName(card)) {
			flaws = append(flaws, Finding{Fault, "provider", "libibverbs has no provider for " + card, "install ibverbs-providers (Debian, Ubuntu) or libibverbs (RHEL, Fedora)"})
		} else if len(m.having("sys/class/infiniband/"+card+"/ports", "link_layer", "InfiniBand")) == 0 {
			continue // RoCE needs no more
		} else if flaw, found := m.fileFlaw(card, "infiniband_mad", "umad"); found {
			flaws = append(flaws, flaw)
		}
	}
	if hostIPoIB := m.having("sys/class/net", "type", "32"); len(hostIPoIB) > 0 && m.open("rdma_cm") != nil {
		flaws = append(flaws, Finding{
			Warning, "device files", "without /dev/infiniband/rdma_cm, multicast on the partition of " + hostIPoIB[0] + " may have gaps",
			"run `modprobe rdma_ucm`, and give a container all of /dev/infiniband",
		})
	}
	return flaws
}

func (m machine) fileFlaw(card, class, kind string) (_ Finding, found bool) {
	files := slices.DeleteFunc(m.having("sys/class/"+class, "ibdev", card), func(name string) bool { return !strings.HasPrefix(name, kind) })
	if len(files) == 0 {
		return Finding{Fault, "device files", fmt.Sprintf("%s has no %s device", card, kind), "run `modprobe ib_" + kind + "`"}, true
	}
	for _, file := range files {
		if err := m.open(file); err != nil {
			return Finding{Fault, "device files", fmt.Sprintf("%s: %v", card, err), "run as root, and give a container all of /dev/infiniband"}, true
		}
	}
	return Finding{}, false
}

// having lists the entries of a sysfs directory whose attribute has a value.
func (m machine) having(dir, attribute, value string) (names []string) {
	entries, _ := os.ReadDir(filepath.Join(string(m), dir)) // without its module, a class has no directory
	for _, entry := range entries {
		if text, _ := os.ReadFile(filepath.Join(string(m), dir, entry.Name(), attribute)); strings.TrimSpace(string(text)) == value {
			names = append(names, entry.Name())
		}
	}
	return names
}

func (m machine) open(device string) error {
	file, err := os.OpenFile(filepath.Join(string(m), "dev/infiniband", device), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return file.Close()
}
