package hermon

import (
	"fmt"
	"unsafe"
)

// A PD is a protection domain: queues may use only the memory of their own.
type PD struct {
	object
	device *Device
	driver PDDriver
}

// AllocPD makes a protection domain.
func (d *Device) AllocPD() (*PD, error) {
	pd := &PD{device: d}
	err := pd.create("protection domain", func() (err error) {
		pd.driver, err = d.driver.AllocPD()
		return explainPinning("allocate a protection domain", err)
	}, &d.object)
	if err != nil {
		return nil, err
	}
	return pd, nil
}

// Close frees the domain, unless objects made from it remain.
func (pd *PD) Close() error { return pd.destroy(pd.driver) }

// An LKey proves to the card that memory is registered.
type LKey uint32

// An MR is memory that the card may read and write, and no remote peer.
type MR struct {
	object
	driver MRDriver
	lkey   LKey
}

// AllocMR allocates, pins and registers size bytes.
func (pd *PD) AllocMR(size int) (*MR, error) {
	if err := checkSize("memory region", size, pd.device.info.MaxMRSize); err != nil {
		return nil, err
	}
	mr := &MR{}
	err := mr.create("memory region", func() (err error) {
		mr.driver, err = pd.driver.AllocMR(size)
		return explainPinning(fmt.Sprintf("pin %d KiB", size>>10), err)
	}, &pd.object)
	if err != nil {
		return nil, err
	}
	mr.lkey = mr.driver.LKey()
	return mr, nil
}

// Bytes returns the memory, which is valid until Close.
func (mr *MR) Bytes() []byte { return mr.driver.Bytes() }

// A Span is a piece of registered memory, as the card is told of it.
type Span struct {
	Addr   uint64
	Length uint32
	LKey   LKey
}

// Span describes part of mr.Bytes. The card refuses any other memory with
// [StatusLocalProtection], except in a message so short that it is sent inline.
func (mr *MR) Span(part []byte) Span {
	return Span{Addr: uint64(uintptr(unsafe.Pointer(unsafe.SliceData(part)))), Length: uint32(len(part)), LKey: mr.lkey}
}

// Close deregisters and frees the memory. No posted request may refer to it.
func (mr *MR) Close() error { return mr.destroy(mr.driver) }
