package wire

import (
	"errors"
	"fmt"
)

// MaxStations is how many stations one switch takes.
const MaxStations = 64 * 64

// A Slot is a station's place in bitmaps, below MaxStations.
type Slot uint32

// A StationID is a slot and its incarnation. It is never zero.
type StationID uint32

// Slot returns the station's slot.
func (id StationID) Slot() Slot { return Slot(id % MaxStations) }

// A Header is the page of a station that its peers write to.
type Header struct {
	Packets  Inbox // links to the station with new packets
	Acks     Inbox // links from the station whose packets were consumed
	Counters Counters
}

// Memory holds all of a station's memory regions.
type Memory [1 << 32]byte

// An Extent is a part of a Memory.
type Extent struct{ Offset, Length uint32 }

// Bytes returns a part, and false if it runs past the end.
func (m *Memory) Bytes(e Extent) ([]byte, bool) {
	end := int(e.Offset) + int(e.Length)
	if end > len(m) {
		return nil, false
	}
	return m[e.Offset:end], true
}

// The descriptors that make a station, in the order in which they are passed.
const (
	HeaderFile = iota
	MemoryFile
	DoorbellFile
	NudgeFile
	StationFiles
)

// A Station is the shared part of an open card, as its owner or a peer holds it.
type Station struct {
	Header *Header
	Memory *Memory
	// Doorbell wakes those who sleep on the station's completion channels.
	Doorbell FD
	// Nudge makes the card run although nobody polls it.
	Nudge FD
}

// NewStationFiles makes the files of a new station.
func NewStationFiles() (files []FD, err error) {
	for _, create := range [StationFiles]func() (FD, error){
		HeaderFile: createFile[Header], MemoryFile: createFile[Memory], DoorbellFile: NewEvent, NudgeFile: NewEvent,
	} {
		fd, err := create()
		if err != nil {
			CloseAll(files)
			return nil, err
		}
		files = append(files, fd)
	}
	return files, nil
}

func createFile[T Shared]() (FD, error) {
	shared, fd, err := Create[T]()
	Unmap(shared)
	return fd, err
}

// OpenStation maps a station. The files remain the caller's, who keeps the two
// eventfds open for as long as they may be rung.
func OpenStation(files []FD) (*Station, error) {
	if len(files) != StationFiles {
		return nil, fmt.Errorf("a station has %d files, not %d", StationFiles, len(files))
	}
	header, headerErr := Map[Header](files[HeaderFile], ReadWrite)
	memory, memoryErr := Map[Memory](files[MemoryFile], ReadOnly)
	s := &Station{Header: header, Memory: memory, Doorbell: files[DoorbellFile], Nudge: files[NudgeFile]}
	if err := errors.Join(headerErr, memoryErr); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Close undoes OpenStation.
func (s *Station) Close() {
	Unmap(s.Header)
	Unmap(s.Memory)
}

// Bells is a set of ways to wake a station.
type Bells uint32

// The bells, after the fields of Station.
const (
	Doorbell Bells = 1 << iota
	Nudge
)

// Notify marks a link in one of the station's inboxes, and rings if it asked for that.
func (s *Station) Notify(inbox *Inbox, from Slot) {
	inbox.Mark(from)
	if inbox.bells.Load() != 0 {
		s.ring(inbox)
	}
}

// Listen asks for one ring at the inbox's next news, or now if it has some.
func (s *Station) Listen(inbox *Inbox, bells Bells) {
	if Bells(inbox.bells.Load())&bells == bells {
		return
	}
	inbox.bells.Or(uint32(bells))
	if inbox.HasNews() {
		s.ring(inbox)
	}
}

func (s *Station) ring(inbox *Inbox) {
	bells := Bells(inbox.bells.Swap(0))
	if bells&Doorbell != 0 {
		s.Doorbell.Signal()
	}
	if bells&Nudge != 0 {
		s.Nudge.Signal()
	}
}
