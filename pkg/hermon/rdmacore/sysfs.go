package rdmacore

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// attribute is empty for a file that cannot be read. That is routine: links
// vanish, and one that is down has no carrier and no rate to show.
func attribute(dir, name string) string {
	text, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(text))
}

// readMbps reads a port's rate, such as "800 Gb/sec (4X XDR)". The kernel knows
// speeds that the libibverbs we were built with may not.
func readMbps(portDir string) int { return parseMbps(attribute(portDir, "rate")) }

func parseMbps(rate string) int {
	number, _, _ := strings.Cut(rate, " Gb/sec")
	if gbps, err := strconv.ParseFloat(number, 64); err == nil && gbps > 0 && gbps < 1e6 {
		return int(gbps * 1000)
	}
	return 0
}

// dropCounters are files of a port. The first is ConnectX's own, and the others are
// InfiniBand's PortCounters.
var dropCounters = map[hermon.DropReason]string{
	hermon.DropNoReceive: "hw_counters/out_of_buffer",
	hermon.DropMalformed: "counters/port_rcv_errors",
	hermon.DropDamaged:   "counters/port_rcv_remote_physical_errors",
	hermon.DropNotSent:   "counters/port_xmit_discards",
}

func readDrops(portDir string) map[hermon.DropReason]uint64 {
	drops := make(map[hermon.DropReason]uint64)
	for reason, name := range dropCounters {
		if count, err := strconv.ParseUint(attribute(portDir, name), 10, 64); err == nil {
			drops[reason] = count
		}
	}
	return drops
}

// readInterfaces lists the IPoIB interfaces of one port, given /sys/class/net.
func readInterfaces(netDir string, port ib.GUID) ([]hermon.KernelInterface, error) {
	entries, err := os.ReadDir(netDir)
	if err != nil {
		return nil, fmt.Errorf("list the host's interfaces: %w", err)
	}
	var found []hermon.KernelInterface
	for _, entry := range entries {
		dir := filepath.Join(netDir, entry.Name())
		// Only IPoIB has this file, so a veth costs one failed open.
		var pkey ib.PKey
		if pkey.UnmarshalText([]byte(attribute(dir, "pkey"))) != nil || attribute(dir, "type") != strconv.Itoa(unix.ARPHRD_INFINIBAND) {
			continue
		}
		index, err := strconv.Atoi(attribute(dir, "ifindex"))
		if err != nil || !isOnPort(attribute(dir, "address"), port) {
			continue
		}
		flags, err := strconv.ParseUint(attribute(dir, "flags"), 0, 32)
		off := err == nil && flags&unix.IFF_UP == 0
		up := flags&unix.IFF_UP != 0 && attribute(dir, "carrier") == "1"
		found = append(found, hermon.KernelInterface{Name: entry.Name(), Index: index, PKey: pkey, Up: up, Off: off})
	}
	return found, nil
}

// isOnPort compares GUIDs alone: an interface's address keeps the old subnet
// prefix for a while after the subnet manager changes it.
func isOnPort(linkAddress string, port ib.GUID) bool {
	const gidOffset = 4 // after the flags and the QPN
	address, err := net.ParseMAC(linkAddress)
	return err == nil && len(address) == gidOffset+len(ib.GID{}) && ib.GID(address[gidOffset:]).GUID() == port
}
