package hermon

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A MADAddress is the far end of a management datagram.
type MADAddress struct {
	Address
	QPN       ib.QPN
	QKey      ib.QKey
	PKeyIndex uint16
}

// An SAChannel carries subnet administration MADs through the kernel's QP1.
// The kernel owns the upper half of each transaction ID.
type SAChannel interface {
	// Send sends one MAD, once. A response is passed on only within timeout; zero
	// means that none is expected. Until then the kernel refuses another request
	// with the same transaction ID.
	Send(to MADAddress, mad []byte, timeout time.Duration) error
	// Receive blocks for a response or a Report. An RMPP transfer arrives whole:
	// one header, then all the records. Close interrupts it with an error.
	Receive() (mad []byte, from MADAddress, err error)
	// ReceivesReports is false if another process has claimed the port's Reports.
	ReceivesReports() bool
	Close() error
}

// OpenSA opens a channel to the subnet administrator. Close it before the
// device. RoCE ports have none.
func (p *Port) OpenSA() (SAChannel, error) {
	if p.Info().RoCE {
		return nil, fmt.Errorf("%w: %s is a RoCE port, which has no subnet administrator", ErrInvalid, p)
	}
	channel, err := p.device.driver.OpenSA(p.number)
	return channel, explainAccess("open the management channel of "+p.String(), "umad", err)
}

// A KernelInterface is one of the host's own IPoIB interfaces.
type KernelInterface struct {
	Name  string
	Index int
	PKey  ib.PKey
	// Up is set while the kernel can join through it: it is up and has carrier.
	Up bool
	// Off is set while it is administratively down, and so in no group.
	Off bool
}

// KernelGroups joins multicast groups through rdma_cm. The subnet administrator
// keeps one membership per port, and only the kernel counts its users, so this
// is the one way to share a group with the host.
type KernelGroups interface {
	// Interfaces lists the host's IPoIB interfaces on the port.
	Interfaces() ([]KernelInterface, error)
	// Join joins, and creates if need be, a group in the partition of via.
	Join(ctx context.Context, via KernelInterface, mgid ib.GID, sendOnly bool) (KernelMembership, error)
	Close() error
}

// A KernelMembership is one count on a group. It ends with the process.
type KernelMembership interface {
	// Group returns the address to send to, whose DLID is the MLID, and the Q_Key.
	Group() (Address, ib.QKey)
	// Lost is closed when a port event has voided the membership.
	Lost() <-chan struct{}
	Leave() error
}

// ErrNoRDMACM is KernelGroups.Join's answer on a host without rdma_cm.
var ErrNoRDMACM = errors.New("rdma_cm is not available: run `modprobe rdma_ucm` and give the agent /dev/infiniband/rdma_cm")

// OpenKernelGroups gives access to the kernel's memberships on the port. Close
// it before the device.
func (p *Port) OpenKernelGroups() (KernelGroups, error) {
	return p.device.driver.OpenKernelGroups(p.number)
}
