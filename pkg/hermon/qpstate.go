package hermon

import (
	"fmt"
	"math/bits"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A QPState is the state of a queue pair, numbered as enum ibv_qp_state.
type QPState uint8

// The states. The card enters the last two by itself.
const (
	StateReset QPState = 0
	StateInit  QPState = 1 // takes receive buffers
	StateRTR   QPState = 2 // receives
	StateRTS   QPState = 3 // sends too
	StateSQE   QPState = 5 // a datagram send failed; still receives
	StateError QPState = 6 // flushes every request
)

func (s QPState) String() string {
	if s > StateError {
		return fmt.Sprintf("state %d", uint8(s))
	}
	return [...]string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}[s]
}

// RetryForever is the RNRRetries that never gives up.
const RetryForever = 7

// QPAttr holds a queue pair's attributes. A [QPMask] says which are meant.
type QPAttr struct {
	State     QPState
	PKeyIndex uint16
	Port      PortNumber
	QKey      ib.QKey
	SendPSN   ib.PSN

	// The rest is for reliable connections.
	Route      Route
	PathMTU    ib.MTU
	RemoteQPN  ib.QPN
	ReceivePSN ib.PSN
	// RNRTimer is the code, to 31, for how long a sender waits when we have no
	// buffer: 1 is 0.01 ms, 12 is 0.64 ms, and 0 is the longest, 655 ms.
	RNRTimer uint8
	// AckTimeout stands for 4.096 µs << n, to 31. Zero waits for ever.
	AckTimeout uint8
	Retries    uint8 // to 7
	RNRRetries uint8 // to RetryForever
}

// A QPMask is a set of attributes.
type QPMask uint32

// The attributes. Access and the two read depths have no field: only sends are
// offered, so they are always zero, but the transitions demand that they be set.
const (
	AttrPKeyIndex QPMask = 1 << iota
	AttrPort
	AttrQKey
	AttrAccess
	AttrRoute
	AttrPathMTU
	AttrRemoteQPN
	AttrReceivePSN
	AttrResponderDepth
	AttrRNRTimer
	AttrSendPSN
	AttrAckTimeout
	AttrRetries
	AttrRNRRetries
	AttrInitiatorDepth
)

func (m QPMask) String() string {
	names := [32]string{
		"PKeyIndex", "Port", "QKey", "Access", "Route", "PathMTU", "RemoteQPN", "ReceivePSN",
		"ResponderDepth", "RNRTimer", "SendPSN", "AckTimeout", "Retries", "RNRRetries", "InitiatorDepth",
	}
	var set []string
	for ; m != 0; m &= m - 1 {
		set = append(set, names[bits.TrailingZeros32(uint32(m))])
	}
	return strings.Join(set, ", ")
}

type transition struct {
	kind     QPType
	from, to QPState
}

// transitions agrees with qp_state_table in Linux's core/verbs.c. Besides these,
// any state leads to RESET, and any but RESET to ERR, with no attributes.
var transitions = map[transition]struct{ required, optional QPMask }{
	{UD, StateReset, StateInit}: {required: AttrPKeyIndex | AttrPort | AttrQKey},
	{UD, StateInit, StateInit}:  {optional: AttrPKeyIndex | AttrPort | AttrQKey},
	{UD, StateInit, StateRTR}:   {optional: AttrPKeyIndex | AttrQKey},
	{UD, StateRTR, StateRTS}:    {required: AttrSendPSN, optional: AttrQKey},
	{UD, StateRTS, StateRTS}:    {optional: AttrQKey},
	{UD, StateSQE, StateRTS}:    {optional: AttrQKey},

	{RC, StateReset, StateInit}: {required: AttrPKeyIndex | AttrPort | AttrAccess},
	{RC, StateInit, StateInit}:  {optional: AttrPKeyIndex | AttrPort | AttrAccess},
	{RC, StateInit, StateRTR}: {
		required: AttrRoute | AttrPathMTU | AttrRemoteQPN | AttrReceivePSN | AttrResponderDepth | AttrRNRTimer,
		optional: AttrAccess | AttrPKeyIndex,
	},
	{RC, StateRTR, StateRTS}: {
		required: AttrSendPSN | AttrAckTimeout | AttrRetries | AttrRNRRetries | AttrInitiatorDepth,
		optional: AttrAccess | AttrRNRTimer,
	},
	{RC, StateRTS, StateRTS}: {optional: AttrAccess | AttrRNRTimer},
}

func (t transition) check(mask QPMask) error {
	rule, allowed := transitions[t]
	allowed = allowed || t.to == StateReset || t.to == StateError && t.from != StateReset
	if !allowed {
		return fmt.Errorf("%w: a %s queue pair cannot go from %s to %s", ErrInvalid, t.kind, t.from, t.to)
	}
	if missing := rule.required &^ mask; missing != 0 {
		return fmt.Errorf("%w: %s to %s needs %s", ErrInvalid, t.from, t.to, missing)
	}
	if extra := mask &^ (rule.required | rule.optional); extra != 0 {
		return fmt.Errorf("%w: %s to %s does not take %s", ErrInvalid, t.from, t.to, extra)
	}
	return nil
}

// checkAttributes refuses values that do not fit their field or the port. Drivers
// would cut most of them short without a word.
func checkAttributes(port *Port, attr QPAttr, mask QPMask) error {
	info := port.Info()
	for attribute, fits := range map[QPMask]bool{
		AttrPKeyIndex:  int(attr.PKeyIndex) < len(info.PKeys),
		AttrRoute:      attr.Route.Port == port.number,
		AttrPathMTU:    attr.PathMTU.IsValid() && attr.PathMTU <= info.MTU,
		AttrRemoteQPN:  attr.RemoteQPN > ib.ManagementQPN && attr.RemoteQPN < ib.MulticastQPN,
		AttrReceivePSN: attr.ReceivePSN <= ib.MaxPSN,
		AttrSendPSN:    attr.SendPSN <= ib.MaxPSN,
		AttrRNRTimer:   attr.RNRTimer <= 31,
		AttrAckTimeout: attr.AckTimeout <= 31,
		AttrRetries:    attr.Retries <= 7,
		AttrRNRRetries: attr.RNRRetries <= RetryForever,
	} {
		if mask&attribute != 0 && !fits {
			return fmt.Errorf("%w: %s is out of range for port %s", ErrInvalid, attribute, port)
		}
	}
	if mask&AttrRoute != 0 {
		return port.device.checkRoute(attr.Route)
	}
	return nil
}
