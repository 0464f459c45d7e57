package uplink

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"
)

// outletRoom is how many bytes of frames may be charged to one outlet.
const outletRoom = 16 << 20

// An outlet is the socket that writes to pods' ports. A frame is charged to it until an IP
// stack takes it, and a pod that shapes its input can keep any number for as long as it
// likes. So a full outlet is given up for a new one, and no other pod waits.
type outlet struct {
	fd      int
	isOpen  bool
	closing sync.WaitGroup
}

func (o *outlet) open(inside func(func() error) error) error {
	return inside(func() (err error) {
		if o.fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		o.isOpen = true
		err = errors.Join(
			unix.SetsockoptInt(o.fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1),
			unix.SetsockoptInt(o.fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, outletRoom/2), // the kernel doubles it
		)
		if err != nil {
			o.retire()
		}
		return err
	})
}

// retire does not wait, since closing takes an RCU grace period.
func (o *outlet) retire() {
	if fd := o.fd; o.isOpen {
		o.isOpen = false
		o.closing.Go(func() { _ = unix.Close(fd) }) // nothing can be done about it
	}
}
