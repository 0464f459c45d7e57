package rdmacore

import (
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A gidEntry is one row of a port's GID table.
type gidEntry struct {
	gid     ib.GID
	index   uint8
	v2      bool // RoCE v2, which travels in UDP
	ifindex int  // the Ethernet link behind a RoCE GID
}

// chooseGID picks the GID that a RoCE port's peers will pick too, with no set-up:
// a link-local one of RoCE v2, or failing that of v1. IPv4 GIDs cannot send to an
// MGID, and a VLAN's would reach only some peers.
//
// The table starts with GIDs made from the port's own MAC address. If the link's
// real link-local address differs, it comes later, and it wins, since RoCE v2
// peers find us by neighbour discovery.
func chooseGID(table []gidEntry) (chosen gidEntry) {
	for _, entry := range table {
		if entry.gid.SubnetPrefix() != ib.DefaultSubnetPrefix || entry.ifindex != table[0].ifindex {
			continue
		}
		if entry.v2 || chosen == (gidEntry{}) {
			chosen = entry
		}
	}
	return chosen
}

// listenOnLink has the host join a group on a RoCE port's Ethernet link, without
// which switches and the kernel drop its packets before the card's filter. Each
// membership has its own socket, as one socket holds only what fits optmem_max.
func listenOnLink(ifindex int, mgid ib.GID) (io.Closer, error) {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open an IPv6 socket, which multicast on RoCE needs: %w", err)
	}
	socket := os.NewFile(uintptr(fd), mgid.String())
	request := unix.IPv6Mreq{Multiaddr: mgid, Interface: uint32(ifindex)}
	if err := unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &request); err != nil {
		socket.Close()
		return nil, fmt.Errorf("join on the port's Ethernet link (index %d), which must have IPv6 and be in the agent's network namespace: %w", ifindex, err)
	}
	return socket, nil
}
