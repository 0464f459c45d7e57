package ib

import "encoding/binary"

// PathRecordLen is the size of a marshalled [PathRecord].
const PathRecordLen = 64

// The components of a [PathRecord].
const (
	PathServiceID ComponentMask = 3
	PathDGID      ComponentMask = 1 << (iota + 1)
	PathSGID
	PathDLID
	PathSLID
	PathRawTraffic
	_
	PathFlowLabel
	PathHopLimit
	PathTrafficClass
	PathReversible
	PathNumPaths
	PathPKey
	PathQoSClass
	PathSL
	PathMTUSelector
	PathMTU
	PathRateSelector
	PathRate
	PathLifetimeSelector
	PathLifetime
	PathPreference
)

// A PathRecord says how to get from one port to another, or to a group.
type PathRecord struct {
	ServiceID        uint64
	DGID, SGID       GID
	DLID, SLID       LID
	RawTraffic       bool
	FlowLabel        uint32
	HopLimit         uint8
	TrafficClass     uint8
	Reversible       bool
	NumPaths         uint8
	PKey             PKey
	QoSClass         uint16
	SL               SL
	MTUSelector      Selector
	MTU              MTU
	RateSelector     Selector
	Rate             Rate
	LifetimeSelector Selector
	Lifetime         Lifetime
	Preference       uint8
}

// Marshal returns r as it is on the wire.
func (r PathRecord) Marshal() []byte {
	b := make([]byte, PathRecordLen)
	binary.BigEndian.PutUint64(b, r.ServiceID)
	copy(b[8:], r.DGID[:])
	copy(b[24:], r.SGID[:])
	binary.BigEndian.PutUint16(b[40:], uint16(r.DLID))
	binary.BigEndian.PutUint16(b[42:], uint16(r.SLID))
	binary.BigEndian.PutUint32(b[44:], r.FlowLabel&flowLabelMask<<8|uint32(r.HopLimit))
	b[44] |= bitIf(r.RawTraffic, 0x80)
	b[48] = r.TrafficClass
	b[49] = bitIf(r.Reversible, 0x80) | r.NumPaths&0x7f
	binary.BigEndian.PutUint16(b[50:], uint16(r.PKey))
	binary.BigEndian.PutUint16(b[52:], r.QoSClass<<4|uint16(r.SL&0x0f))
	b[54] = packSelected(r.MTUSelector, r.MTU)
	b[55] = packSelected(r.RateSelector, r.Rate)
	b[56] = packSelected(r.LifetimeSelector, r.Lifetime)
	b[57] = r.Preference
	return b
}

// ParsePathRecord reads the record at the start of b.
func ParsePathRecord(b []byte) (PathRecord, error) {
	if err := checkLength("PathRecord", b, PathRecordLen); err != nil {
		return PathRecord{}, err
	}
	r := PathRecord{
		ServiceID:    binary.BigEndian.Uint64(b),
		DGID:         GID(b[8:]),
		SGID:         GID(b[24:]),
		DLID:         LID(binary.BigEndian.Uint16(b[40:])),
		SLID:         LID(binary.BigEndian.Uint16(b[42:])),
		RawTraffic:   b[44]&0x80 != 0,
		FlowLabel:    binary.BigEndian.Uint32(b[44:]) >> 8 & flowLabelMask,
		HopLimit:     b[47],
		TrafficClass: b[48],
		Reversible:   b[49]&0x80 != 0,
		NumPaths:     b[49] & 0x7f,
		PKey:         PKey(binary.BigEndian.Uint16(b[50:])),
		QoSClass:     binary.BigEndian.Uint16(b[52:]) >> 4,
		SL:           SL(b[53] & 0x0f),
		Preference:   b[57],
	}
	r.MTUSelector, r.MTU = unpackSelected[MTU](b[54])
	r.RateSelector, r.Rate = unpackSelected[Rate](b[55])
	r.LifetimeSelector, r.Lifetime = unpackSelected[Lifetime](b[56])
	return r, nil
}
