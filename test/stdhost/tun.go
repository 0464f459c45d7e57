package stdhost

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// openTUN runs in the host's namespace.
func (h *Host) openTUN() error {
	link := &netlink.Tuntap{
		Name: Interface,
		Mode: netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI, Queues: 1, NonPersist: true,
	}
	if err := netlink.LinkAdd(link); err != nil {
		return err
	}
	h.tun = link.Fds[0]
	h.teardown.Push(h.tun.Close)
	// The kernel's own link-local address would be one that the host does not answer for.
	const noAddress = 1 // IN6_ADDR_GEN_MODE_NONE
	err := errors.Join(netlink.LinkSetIP6AddrGenMode(link, noAddress), netlink.LinkSetMTU(link, h.MTU()), netlink.LinkSetUp(link))
	for _, prefix := range h.config.Addresses {
		addr, bad := netlink.ParseAddr(prefix.String())
		if bad != nil {
			return bad
		}
		err = errors.Join(err, netlink.AddrAdd(link, addr))
	}
	return err
}

func (h *Host) readTUN() error {
	buffer := make([]byte, h.MTU())
	for {
		n, err := h.tun.Read(buffer)
		if err != nil {
			return err
		}
		h.fromKernel(buffer[:n])
	}
}

func (h *Host) fromKernel(packet []byte) {
	var source, destination netip.Addr
	var isReport bool
	kind := typeOf(packet)
	if kind == typeIPv4 {
		source, destination, isReport = addrAt(packet, 12, 4), addrAt(packet, 16, 4), packet[9] == unix.IPPROTO_IGMP
	} else {
		source, destination, isReport = addrAt(packet, 8, 16), addrAt(packet, 24, 16), packet[6] == unix.IPPROTO_HOPOPTS
	}
	if isReport {
		select {
		case h.groupsChanged <- struct{}{}:
		default:
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	switch frame := encapsulate(kind, packet); {
	case h.isBroadcast(destination):
		h.transmit(h.groupAddress(limitedBroadcast), frame)
	case destination.IsMulticast():
		h.transmit(h.groupAddress(destination), frame)
	default:
		h.sendUnicast(source, destination, frame)
	}
}

// checksumErrors asks the kernel, which checks all that a TUN device gives it.
func (h *Host) checksumErrors() error {
	counters, err := h.Run("nstat", "--ignore", "--noupdate")
	for line := range strings.Lines(counters) {
		if strings.Contains(line, "CsumErrors") || strings.Contains(line, "InHdrErrors") || strings.Contains(line, "InTruncatedPkts") {
			err = errors.Join(err, fmt.Errorf("the kernel has refused packets: %s", strings.Fields(line)[:2]))
		}
	}
	return err
}
