package hermon

import (
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A WorkID is the caller's name for a request, returned in its completion.
type WorkID uint64

// A Send asks for one message to be sent. The card owns its memory until this
// request or a later one on the same queue completes.
type Send struct {
	ID WorkID
	// Parts are sent one after the other. An empty part is left out.
	Parts [2]Span
	// Signaled asks for a completion on success; failures always give one. A
	// slot in the queue is free again only once a completion has been polled.
	Signaled bool

	// The destination, on datagram queue pairs.
	AH   *AH
	QPN  ib.QPN
	QKey ib.QKey
}

// A Receive offers a buffer for one message. A datagram lands at [ib.GRHLen].
type Receive struct {
	ID     WorkID
	Buffer Span
}

// A Completion reports the end of a request. Unless Status is StatusSuccess,
// only ID and QPN mean anything, so sends and receives are told apart by their
// ID or their CQ.
type Completion struct {
	ID     WorkID
	Status Status
	QPN    ib.QPN
	// Length counts received bytes, with a datagram's ib.GRHLen.
	Length uint32

	// The sender of a datagram.
	SourceQPN ib.QPN
	SourceLID ib.LID // meaningless on RoCE
	HasGRH    bool
}

// A Status is the outcome of a request, numbered as enum ibv_wc_status.
type Status uint32

// The outcomes of sends and receives.
const (
	StatusSuccess          Status = 0
	StatusLocalLength      Status = 1
	StatusLocalOperation   Status = 2
	StatusLocalProtection  Status = 4
	StatusFlushed          Status = 5
	StatusRemoteInvalid    Status = 9
	StatusRemoteOperation  Status = 11
	StatusRetryExceeded    Status = 12
	StatusRNRRetryExceeded Status = 13
)

var statusNames = map[Status]string{
	StatusSuccess:          "success",
	StatusLocalLength:      "local length error",
	StatusLocalOperation:   "local operation error",
	StatusLocalProtection:  "local protection error",
	StatusFlushed:          "flushed",
	StatusRemoteInvalid:    "refused by the peer",
	StatusRemoteOperation:  "failed at the peer",
	StatusRetryExceeded:    "no answer from the peer",
	StatusRNRRetryExceeded: "the peer has no receive buffer",
}

func (s Status) String() string {
	if name, known := statusNames[s]; known {
		return name
	}
	return fmt.Sprintf("completion status %d", uint32(s))
}
