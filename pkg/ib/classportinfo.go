package ib

import "encoding/binary"

// ClassPortInfoLen is the size of a marshalled [ClassPortInfo].
const ClassPortInfoLen = 72

// CapabilityMulticast is set in CapabilityMask by an SA that manages groups.
const CapabilityMulticast uint16 = 1 << 9

// Capability2SendOnlyFull is set in CapabilityMask2 by an SA that takes
// [JoinSendOnlyFull].
const Capability2SendOnlyFull uint32 = 1 << 12

// A ClassPortInfo says what the SA can do and, beside [StatusRedirect], where it
// wants to be asked.
type ClassPortInfo struct {
	BaseVersion, ClassVersion uint8
	CapabilityMask            uint16
	CapabilityMask2           uint32
	// ResponseTime is coded like a [Lifetime].
	ResponseTime uint8

	RedirectGID          GID
	RedirectTrafficClass uint8
	RedirectSL           SL
	RedirectFlowLabel    uint32
	RedirectLID          LID
	RedirectPKey         PKey
	RedirectQPN          QPN
	RedirectQKey         QKey
}

// Marshal returns c as it is on the wire.
func (c ClassPortInfo) Marshal() []byte {
	b := make([]byte, ClassPortInfoLen)
	b[0], b[1] = c.BaseVersion, c.ClassVersion
	binary.BigEndian.PutUint16(b[2:], c.CapabilityMask)
	binary.BigEndian.PutUint32(b[4:], c.CapabilityMask2<<5|uint32(c.ResponseTime&0x1f))
	copy(b[8:], c.RedirectGID[:])
	binary.BigEndian.PutUint32(b[24:], uint32(c.RedirectTrafficClass)<<24|uint32(c.RedirectSL&0x0f)<<20|c.RedirectFlowLabel&flowLabelMask)
	binary.BigEndian.PutUint16(b[28:], uint16(c.RedirectLID))
	binary.BigEndian.PutUint16(b[30:], uint16(c.RedirectPKey))
	binary.BigEndian.PutUint32(b[32:], uint32(c.RedirectQPN)&low24Bits)
	binary.BigEndian.PutUint32(b[36:], uint32(c.RedirectQKey))
	return b
}

// ParseClassPortInfo reads the record at the start of b.
func ParseClassPortInfo(b []byte) (ClassPortInfo, error) {
	if err := checkLength("ClassPortInfo", b, ClassPortInfoLen); err != nil {
		return ClassPortInfo{}, err
	}
	return ClassPortInfo{
		BaseVersion:          b[0],
		ClassVersion:         b[1],
		CapabilityMask:       binary.BigEndian.Uint16(b[2:]),
		CapabilityMask2:      binary.BigEndian.Uint32(b[4:]) >> 5,
		ResponseTime:         b[7] & 0x1f,
		RedirectGID:          GID(b[8:]),
		RedirectTrafficClass: b[24],
		RedirectSL:           SL(b[25] >> 4),
		RedirectFlowLabel:    binary.BigEndian.Uint32(b[24:]) & flowLabelMask,
		RedirectLID:          LID(binary.BigEndian.Uint16(b[28:])),
		RedirectPKey:         PKey(binary.BigEndian.Uint16(b[30:])),
		RedirectQPN:          QPN(binary.BigEndian.Uint32(b[32:]) & low24Bits),
		RedirectQKey:         QKey(binary.BigEndian.Uint32(b[36:])),
	}, nil
}
