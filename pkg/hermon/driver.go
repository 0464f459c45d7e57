// Package hermon is the host channel adapter: devices, ports, events and the
// verbs objects, with posting and polling in batches.
//
// The rules live here, once: which transitions a queue pair may make, which
// sizes a card takes, and what may be freed when. A [Provider] only carries out
// calls that have passed them, so the layers above cannot tell a card from the
// model of one.
//
// Every method may be called from any goroutine, with two exceptions: one
// goroutine at a time posts to a queue or polls a CQ, and nobody uses an object
// while it is being closed.
package hermon

import (
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A Provider finds and opens cards. Its errors wrap the errno that libibverbs
// would give, from which this package names the remedy.
type Provider interface {
	// Devices names the cards present now. Having none is not an error.
	Devices() ([]DeviceName, error)
	Open(DeviceName) (DeviceDriver, error)
}

// A DeviceDriver is an open card.
type DeviceDriver interface {
	Query() (DeviceInfo, error)
	QueryPort(PortNumber) (PortInfo, error)
	// QueryDrops leaves out the reasons that the card does not count.
	QueryDrops(PortNumber) map[DropReason]uint64
	// NextEvent blocks for an asynchronous event and acknowledges it. Close
	// interrupts it with an error.
	NextEvent() (Event, error)
	AllocPD() (PDDriver, error)
	CreateChannel() (ChannelDriver, error)
	// CreateCQ returns the queue and the size granted. channel may be nil.
	CreateCQ(size int, channel ChannelDriver) (CQDriver, int, error)
	OpenSA(PortNumber) (SAChannel, error)
	// OpenKernelGroups gives access to the kernel's count of memberships.
	OpenKernelGroups(PortNumber) (KernelGroups, error)
	Close() error
}

// A PDDriver is a protection domain.
type PDDriver interface {
	// AllocMR returns zeroed, page-aligned, pinned memory outside the Go heap,
	// registered for local writes only.
	AllocMR(size int) (MRDriver, error)
	// CreateSRQ returns the queue and the depth granted.
	CreateSRQ(depth int) (SRQDriver, int, error)
	// CreateAH may block: on RoCE the kernel resolves a MAC address.
	CreateAH(Route) (AHDriver, error)
	// CreateQP returns a queue pair in RESET and the depths granted. srq may be nil.
	CreateQP(kind QPType, depths Depths, send, receive CQDriver, srq SRQDriver) (QPDriver, Depths, error)
	Close() error
}

// An MRDriver is registered memory. Close unmaps it.
type MRDriver interface {
	Bytes() []byte
	LKey() LKey
	Close() error
}

// A ChannelDriver signals completions on armed CQs.
type ChannelDriver interface {
	// FD is readable while a signal is pending, and may be so without cause.
	FD() int
	// Drain acknowledges every pending signal without blocking.
	Drain() error
	Close() error
}

// A CQDriver is a completion queue.
type CQDriver interface {
	Poll([]Completion) (int, error)
	Arm() error
	Moderate(count int, period time.Duration) error
	Close() error
}

// An SRQDriver is a shared receive queue.
type SRQDriver interface {
	PostReceive([]Receive) (posted int, err error)
	Close() error
}

// An AHDriver is an address handle.
type AHDriver interface {
	Close() error
}

// A QPDriver is a queue pair. Posting to a full queue gives ENOMEM, with the
// number of requests that fitted.
type QPDriver interface {
	Number() ib.QPN
	// Modify moves to attr.State and sets the attributes in mask.
	Modify(attr QPAttr, mask QPMask) error
	Query() (QPAttr, error)
	PostSend([]Send) (posted int, err error)
	PostReceive([]Receive) (posted int, err error)
	Attach(mgid ib.GID, mlid ib.LID) error
	Detach(mgid ib.GID, mlid ib.LID) error
	Close() error
}
