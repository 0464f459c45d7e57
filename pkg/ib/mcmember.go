package ib

import (
	"encoding/binary"
	"strings"
)

// MCMemberRecordLen is the size of a marshalled [MCMemberRecord].
const MCMemberRecordLen = 52

// The components of an [MCMemberRecord].
const (
	MCMemberMGID ComponentMask = 1 << iota
	MCMemberPortGID
	MCMemberQKey
	MCMemberMLID
	MCMemberMTUSelector
	MCMemberMTU
	MCMemberTrafficClass
	MCMemberPKey
	MCMemberRateSelector
	MCMemberRate
	MCMemberLifetimeSelector
	MCMemberLifetime
	MCMemberSL
	MCMemberFlowLabel
	MCMemberHopLimit
	MCMemberScope
	MCMemberJoinState
	MCMemberProxyJoin
)

// A JoinState is the set of roles that a port has in a group. The SA keeps one
// for each port and group, and does not count who asked for it.
type JoinState uint8

// The roles that exist. Only the two full ones create a group or keep it alive,
// and only the first two receive.
const (
	JoinFull JoinState = 1 << iota
	JoinNonMember
	JoinSendOnly
	JoinSendOnlyFull
)

func (s JoinState) String() string {
	var roles []string
	for bit, role := range []string{"full", "non-member", "send-only", "send-only-full"} {
		if s&(1<<bit) != 0 {
			roles = append(roles, role)
		}
	}
	if len(roles) == 0 {
		return "none"
	}
	return strings.Join(roles, "+")
}

// An MCMemberRecord describes a multicast group and one port's part in it.
type MCMemberRecord struct {
	MGID, PortGID    GID
	QKey             QKey
	MLID             LID
	MTUSelector      Selector
	MTU              MTU
	TrafficClass     uint8
	PKey             PKey
	RateSelector     Selector
	Rate             Rate
	LifetimeSelector Selector
	Lifetime         Lifetime
	SL               SL
	FlowLabel        uint32
	HopLimit         uint8
	Scope            Scope
	JoinState        JoinState
	ProxyJoin        bool
}

// Marshal returns r as it is on the wire.
func (r MCMemberRecord) Marshal() []byte {
	b := make([]byte, MCMemberRecordLen)
	copy(b, r.MGID[:])
	copy(b[16:], r.PortGID[:])
	binary.BigEndian.PutUint32(b[32:], uint32(r.QKey))
	binary.BigEndian.PutUint16(b[36:], uint16(r.MLID))
	b[38] = packSelected(r.MTUSelector, r.MTU)
	b[39] = r.TrafficClass
	binary.BigEndian.PutUint16(b[40:], uint16(r.PKey))
	b[42] = packSelected(r.RateSelector, r.Rate)
	b[43] = packSelected(r.LifetimeSelector, r.Lifetime)
	binary.BigEndian.PutUint32(b[44:], uint32(r.SL)<<28|r.FlowLabel&flowLabelMask<<8|uint32(r.HopLimit))
	b[48] = byte(r.Scope)<<4 | byte(r.JoinState)&0x0f
	b[49] = bitIf(r.ProxyJoin, 0x80)
	return b
}

// ParseMCMemberRecord reads the record at the start of b.
func ParseMCMemberRecord(b []byte) (MCMemberRecord, error) {
	if err := checkLength("MCMemberRecord", b, MCMemberRecordLen); err != nil {
		return MCMemberRecord{}, err
	}
	r := MCMemberRecord{
		MGID:         GID(b),
		PortGID:      GID(b[16:]),
		QKey:         QKey(binary.BigEndian.Uint32(b[32:])),
		MLID:         LID(binary.BigEndian.Uint16(b[36:])),
		TrafficClass: b[39],
		PKey:         PKey(binary.BigEndian.Uint16(b[40:])),
		SL:           SL(b[44] >> 4),
		FlowLabel:    binary.BigEndian.Uint32(b[44:]) >> 8 & flowLabelMask,
		HopLimit:     b[47],
		Scope:        Scope(b[48] >> 4),
		JoinState:    JoinState(b[48] & 0x0f),
		ProxyJoin:    b[49]&0x80 != 0,
	}
	r.MTUSelector, r.MTU = unpackSelected[MTU](b[38])
	r.RateSelector, r.Rate = unpackSelected[Rate](b[42])
	r.LifetimeSelector, r.Lifetime = unpackSelected[Lifetime](b[43])
	return r, nil
}
