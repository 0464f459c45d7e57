package ib

import (
	"encoding/binary"
	"fmt"
	"slices"
)

// Sizes of a management datagram of the subnet administration class.
const (
	MADLen       = 256
	MADHeaderLen = 56 // the common, RMPP and SA headers
)

const (
	madBaseVersion = 1
	saClass        = 0x03
	saClassVersion = 2

	rmppVersion         = 1
	rmppData            = 1
	rmppActiveFirstLast = 0x07
	rmppHeaderEnd       = 36

	strideUnit = 8
)

// A Method says what a MAD asks for, or which request it answers.
type Method uint8

// The methods of subnet administration.
const (
	MethodGet              Method = 0x01
	MethodSet              Method = 0x02
	MethodReport           Method = 0x06
	MethodGetTable         Method = 0x12
	MethodDelete           Method = 0x15
	MethodGetResponse             = MethodGet | responseBit
	MethodReportResponse          = MethodReport | responseBit
	MethodGetTableResponse        = MethodGetTable | responseBit
	MethodDeleteResponse          = MethodDelete | responseBit

	responseBit Method = 0x80
)

var methodNames = map[Method]string{
	MethodGet: "Get", MethodSet: "Set", MethodReport: "Report", MethodGetTable: "GetTable", MethodDelete: "Delete",
	MethodGetResponse: "GetResp", MethodReportResponse: "ReportResp",
	MethodGetTableResponse: "GetTableResp", MethodDeleteResponse: "DeleteResp",
}

// IsResponse reports whether m answers a request.
func (m Method) IsResponse() bool { return m&responseBit != 0 }

// Response returns the method that answers m. Set has none of its own.
func (m Method) Response() Method {
	if m == MethodSet {
		return MethodGetResponse
	}
	return m | responseBit
}

func (m Method) String() string {
	if name, known := methodNames[m]; known {
		return name
	}
	return fmt.Sprintf("method 0x%02x", uint8(m))
}

// An Attribute says which kind of record a MAD carries.
type Attribute uint16

// The attributes that this package has records for.
const (
	AttributeClassPortInfo  Attribute = 0x01
	AttributeNotice         Attribute = 0x02
	AttributeInformInfo     Attribute = 0x03
	AttributePathRecord     Attribute = 0x35
	AttributeMCMemberRecord Attribute = 0x38
)

var attributeNames = map[Attribute]string{
	AttributeClassPortInfo: "ClassPortInfo", AttributeNotice: "Notice", AttributeInformInfo: "InformInfo",
	AttributePathRecord: "PathRecord", AttributeMCMemberRecord: "MCMemberRecord",
}

func (a Attribute) String() string {
	if name, known := attributeNames[a]; known {
		return name
	}
	return fmt.Sprintf("attribute 0x%04x", uint16(a))
}

// A ComponentMask says which fields of a request's record count.
type ComponentMask uint64

// Has reports whether m includes all of components.
func (m ComponentMask) Has(components ComponentMask) bool { return m&components == components }

// A MAD is a request to the subnet administrator (SA), or its answer.
type MAD struct {
	Method Method
	Status MADStatus
	// TID pairs an answer with its request. The kernel overwrites the top half.
	TID           uint64
	Attribute     Attribute
	ComponentMask ComponentMask
	// Stride is the distance in bytes between the records of a table.
	Stride int
	Data   []byte
}

// RecordStride returns the room that a record of that length takes in a table.
func RecordStride(length int) int { return (length + strideUnit - 1) / strideUnit * strideUnit }

// Marshal returns m as libibumad carries it. A table is one header and all its
// records, however many packets they would need; any other MAD is padded to
// [MADLen].
func (m MAD) Marshal() []byte {
	length := MADHeaderLen + len(m.Data)
	isTable := m.Method == MethodGetTableResponse && m.Status == StatusOK
	if !isTable {
		length = max(length, MADLen)
	}
	b := make([]byte, length)
	b[0], b[1], b[2], b[3] = madBaseVersion, saClass, saClassVersion, byte(m.Method)
	binary.BigEndian.PutUint16(b[4:], uint16(m.Status))
	binary.BigEndian.PutUint64(b[8:], m.TID)
	binary.BigEndian.PutUint16(b[16:], uint16(m.Attribute))
	if isTable {
		b[24], b[25], b[26] = rmppVersion, rmppData, rmppActiveFirstLast
		binary.BigEndian.PutUint32(b[28:], 1)
		binary.BigEndian.PutUint32(b[32:], uint32(length-rmppHeaderEnd))
	}
	binary.BigEndian.PutUint16(b[44:], uint16(m.Stride/strideUnit))
	binary.BigEndian.PutUint64(b[48:], uint64(m.ComponentMask))
	copy(b[MADHeaderLen:], m.Data)
	return b
}

// ParseMAD reads a MAD of the SA's class. Data shares b's memory.
func ParseMAD(b []byte) (MAD, error) {
	if err := checkLength("MAD header", b, MADHeaderLen); err != nil {
		return MAD{}, err
	}
	if b[0] != madBaseVersion || b[1] != saClass || b[2] != saClassVersion {
		return MAD{}, fmt.Errorf("not a subnet administration MAD: base version %d, class 0x%02x, class version %d", b[0], b[1], b[2])
	}
	return MAD{
		Method:        Method(b[3]),
		Status:        MADStatus(binary.BigEndian.Uint16(b[4:])),
		TID:           binary.BigEndian.Uint64(b[8:]),
		Attribute:     Attribute(binary.BigEndian.Uint16(b[16:])),
		Stride:        int(binary.BigEndian.Uint16(b[44:])) * strideUnit,
		ComponentMask: ComponentMask(binary.BigEndian.Uint64(b[48:])),
		Data:          b[MADHeaderLen:],
	}, nil
}

// Records splits a GetTable answer. It leaves out a last record that is cut short.
func (m MAD) Records() [][]byte {
	if m.Stride <= 0 || m.Status != StatusOK {
		return nil
	}
	return slices.Collect(slices.Chunk(m.Data[:len(m.Data)-len(m.Data)%m.Stride], m.Stride))
}

func checkLength(what string, b []byte, want int) error {
	if len(b) < want {
		return fmt.Errorf("%s cut short: %d bytes of %d", what, len(b), want)
	}
	return nil
}
