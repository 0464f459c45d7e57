package uplink

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// OpenPromiscuous is Open, for one worker, on a link that leads to other machines. The
// link is promiscuous until Close.
func OpenPromiscuous(ifindex int) (_ *Group, err error) {
	g, err := Open(ifindex, 1)
	if err != nil {
		return nil, err
	}
	defer g.closeOnError(&err)
	membership := unix.PacketMreq{Ifindex: int32(ifindex), Type: unix.PACKET_MR_PROMISC}
	return g, unix.SetsockoptPacketMreq(g.fds[sinkSocket], unix.SOL_PACKET, unix.PACKET_ADD_MEMBERSHIP, &membership)
}

// Err reports, once, that the link has been down or has gone. The group is then of no
// more use: a read that failed leaves a queue out of step with its ring.
func (g *Group) Err() error {
	code, err := unix.GetsockoptInt(g.fds[sinkSocket], unix.SOL_SOCKET, unix.SO_ERROR)
	if err == nil && code != 0 {
		err = fmt.Errorf("the link was interrupted: %w", unix.Errno(code))
	}
	return err
}
