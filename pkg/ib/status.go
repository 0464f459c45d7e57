package ib

import "fmt"

// A MADStatus is the SA's verdict on a request. All but [StatusOK] are errors.
type MADStatus uint16

// The low byte is common to all management classes; the high byte is the SA's own.
const (
	StatusOK                     MADStatus = 0
	StatusBusy                   MADStatus = 0x0001
	StatusRedirect               MADStatus = 0x0002
	StatusBadVersion             MADStatus = 0x0004
	StatusUnsupportedMethod      MADStatus = 0x0008
	StatusUnsupportedAttribute   MADStatus = 0x000c
	StatusInvalidValue           MADStatus = 0x001c
	StatusNoResources            MADStatus = 0x0100
	StatusInvalidRequest         MADStatus = 0x0200
	StatusNoRecords              MADStatus = 0x0300
	StatusTooManyRecords         MADStatus = 0x0400
	StatusInvalidGID             MADStatus = 0x0500
	StatusInsufficientComponents MADStatus = 0x0600
	StatusDenied                 MADStatus = 0x0700
)

var statusTexts = map[MADStatus]string{
	StatusOK:                     "success",
	StatusBusy:                   "busy",
	StatusRedirect:               "ask at another address",
	StatusBadVersion:             "unsupported version",
	StatusUnsupportedMethod:      "unsupported method",
	StatusUnsupportedAttribute:   "unsupported method for this attribute",
	StatusInvalidValue:           "invalid value",
	StatusNoResources:            "no resources",
	StatusInvalidRequest:         "invalid request",
	StatusNoRecords:              "no records",
	StatusTooManyRecords:         "too many records",
	StatusInvalidGID:             "invalid GID",
	StatusInsufficientComponents: "insufficient components",
	StatusDenied:                 "request denied",
}

func (s MADStatus) Error() string {
	text, known := statusTexts[s]
	if !known {
		text = "unknown refusal"
	}
	return fmt.Sprintf("%s (SA status 0x%04x)", text, uint16(s))
}

// Err returns s as an error, or nil for [StatusOK].
func (s MADStatus) Err() error {
	if s == StatusOK {
		return nil
	}
	return s
}
