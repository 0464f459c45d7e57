package ib

import "encoding/binary"

// The sizes of a marshalled [InformInfo] and [Notice].
const (
	InformInfoLen = 36
	NoticeLen     = 80
)

// A Trap is the number of an event that the SA reports to subscribers.
type Trap uint16

// The traps whose subject is a GID, and the wildcard of a subscription.
const (
	TrapPortInService    Trap = 64
	TrapPortOutOfService Trap = 65
	TrapGroupCreated     Trap = 66
	TrapGroupDeleted     Trap = 67
	AnyTrap              Trap = 0xffff
)

// A NoticeType says how urgent a notice is, or what it concerns.
type NoticeType uint16

// The type of the traps above, and the wildcard of a subscription.
const (
	NoticeSubnetManagement NoticeType = 3
	AnyNoticeType          NoticeType = 0xffff
)

// A Producer is the 24-bit kind of node that issues a notice.
type Producer uint32

// The producer of the traps above, and the wildcard of a subscription.
const (
	ProducerClassManager Producer = 4
	AnyProducer          Producer = low24Bits
)

// AnyLID as a subscription's FirstLID matches every issuer.
const AnyLID LID = 0xffff

// An InformInfo starts or ends a subscription to notices.
type InformInfo struct {
	// GID, unless zero, takes the place of the range of LIDs.
	GID               GID
	FirstLID, LastLID LID
	Generic           bool
	Subscribe         bool
	Type              NoticeType
	Trap              Trap
	QPN               QPN
	// ResponseTime is coded like a [Lifetime].
	ResponseTime uint8
	Producer     Producer
}

// Marshal returns i as it is on the wire.
func (i InformInfo) Marshal() []byte {
	b := make([]byte, InformInfoLen)
	copy(b, i.GID[:])
	binary.BigEndian.PutUint16(b[16:], uint16(i.FirstLID))
	binary.BigEndian.PutUint16(b[18:], uint16(i.LastLID))
	b[22], b[23] = bitIf(i.Generic, 1), bitIf(i.Subscribe, 1)
	binary.BigEndian.PutUint16(b[24:], uint16(i.Type))
	binary.BigEndian.PutUint16(b[26:], uint16(i.Trap))
	binary.BigEndian.PutUint32(b[28:], uint32(i.QPN)<<8|uint32(i.ResponseTime&0x1f))
	binary.BigEndian.PutUint32(b[32:], uint32(i.Producer)&low24Bits)
	return b
}

// ParseInformInfo reads the record at the start of b.
func ParseInformInfo(b []byte) (InformInfo, error) {
	if err := checkLength("InformInfo", b, InformInfoLen); err != nil {
		return InformInfo{}, err
	}
	return InformInfo{
		GID:          GID(b),
		FirstLID:     LID(binary.BigEndian.Uint16(b[16:])),
		LastLID:      LID(binary.BigEndian.Uint16(b[18:])),
		Generic:      b[22] != 0,
		Subscribe:    b[23] != 0,
		Type:         NoticeType(binary.BigEndian.Uint16(b[24:])),
		Trap:         Trap(binary.BigEndian.Uint16(b[26:])),
		QPN:          QPN(binary.BigEndian.Uint32(b[28:]) >> 8),
		ResponseTime: b[31] & 0x1f,
		Producer:     Producer(binary.BigEndian.Uint32(b[32:]) & low24Bits),
	}, nil
}

// A Notice is what a Report carries.
type Notice struct {
	Generic   bool
	Type      NoticeType
	Producer  Producer
	Trap      Trap
	IssuerLID LID
	// GID is the port or group that traps 64 to 67 are about.
	GID       GID
	IssuerGID GID
}

// Marshal returns n as it is on the wire.
func (n Notice) Marshal() []byte {
	b := make([]byte, NoticeLen)
	binary.BigEndian.PutUint32(b, uint32(n.Producer))
	b[0] = bitIf(n.Generic, 0x80) | byte(n.Type)&0x7f
	binary.BigEndian.PutUint16(b[4:], uint16(n.Trap))
	binary.BigEndian.PutUint16(b[6:], uint16(n.IssuerLID))
	copy(b[16:], n.GID[:])
	copy(b[64:], n.IssuerGID[:])
	return b
}

// ParseNotice reads the record at the start of b.
func ParseNotice(b []byte) (Notice, error) {
	if err := checkLength("Notice", b, NoticeLen); err != nil {
		return Notice{}, err
	}
	return Notice{
		Generic:   b[0]&0x80 != 0,
		Type:      NoticeType(b[0] & 0x7f),
		Producer:  Producer(binary.BigEndian.Uint32(b) & low24Bits),
		Trap:      Trap(binary.BigEndian.Uint16(b[4:])),
		IssuerLID: LID(binary.BigEndian.Uint16(b[6:])),
		GID:       GID(b[16:]),
		IssuerGID: GID(b[64:]),
	}, nil
}
