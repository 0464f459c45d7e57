package wire

import (
	"encoding/json"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ib/erf"
)

// Version changes with any layout or message in this package.
const Version = 1

// A Kind says what a message means and which of its fields count.
type Kind string

// From a station to the switch.
const (
	// KindHello opens the conversation: Hello, and the station's files.
	KindHello Kind = "hello"
	// KindCapture has a Datagram that was sent.
	KindCapture Kind = "capture"
)

// From the switch to a station.
const (
	// KindWelcome answers a hello: Station, Context, Port and the Table's file.
	KindWelcome Kind = "welcome"
	// KindRefusal answers a hello or a command with an Error.
	KindRefusal Kind = "refusal"
	// KindPort has the Port as it is now, and Reregister.
	KindPort Kind = "port"
	// KindPeer introduces a Station with its files, before any link to or from it.
	KindPeer Kind = "peer"
	// KindGone says that a Station has left.
	KindGone Kind = "gone"
	// KindFault has a Fault to suffer.
	KindFault Kind = "fault"
)

// Both ways.
const (
	// KindLink has a Link's file and the Station at its other end.
	KindLink Kind = "link"
	// KindMAD has a Datagram for or from the subnet administrator.
	KindMAD Kind = "mad"
	// KindReports claims the port's Reports or gives them up; the answer says
	// whether the station has them.
	KindReports Kind = "reports"
	// KindCommand has an operator's command, or its result, in Body.
	KindCommand Kind = "command"
)

// A Fault is one that only the card itself can act out.
type Fault string

// The faults.
const (
	FaultSend       Fault = "send"
	FaultQueuePairs Fault = "queue pairs"
	FaultDevice     Fault = "device"
	FaultGroups     Fault = "groups"
)

// A Hello names a station's port and what it had from an earlier switch, if any.
type Hello struct {
	Version int
	GUID    ib.GUID
	Context Context
	LID     ib.LID
	PKeys   []ib.PKey
	Reports bool
}

// A Message is anything said on the switch's socket.
type Message struct {
	Kind       Kind
	Hello      *Hello           `json:",omitzero"`
	Station    StationID        `json:",omitzero"`
	Context    Context          `json:",omitzero"`
	Port       *hermon.PortInfo `json:",omitzero"`
	Reregister bool             `json:",omitzero"`
	Reports    bool             `json:",omitzero"`
	Datagram   *erf.Datagram    `json:",omitzero"`
	Fault      Fault            `json:",omitzero"`
	Error      string           `json:",omitzero"`
	Body       json.RawMessage  `json:",omitzero"`
	Files      []FD             `json:"-"`
}

// isComplete reports whether the message has all that its kind promises.
func (m *Message) isComplete() bool {
	switch m.Kind {
	case KindHello:
		return m.Hello != nil
	case KindWelcome:
		return m.Port != nil && len(m.Files) == 1
	case KindPort:
		return m.Port != nil
	case KindLink:
		return len(m.Files) == 1
	case KindMAD, KindCapture:
		return m.Datagram != nil
	}
	return true
}
