package datapath

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
)

const (
	// MaxSnapLen is the longest record that capture readers take.
	MaxSnapLen = 256 << 10
	// MaxCaptureBytes is how much may wait for a capture's writer.
	MaxCaptureBytes = 16 << 20

	maxCapturePackets = 1 << 14
)

// A TapPoint is where a capture may listen. Load returns nil while none does.
type TapPoint struct{ atomic.Pointer[Tap] }

// A Tap copies packets for a capture, and misses them rather than wait for it.
type Tap struct {
	snapLen int
	records chan captured
	bytes   atomic.Int64
	missed  atomic.Uint64
}

type captured struct {
	info gopacket.CaptureInfo
	data []byte
}

// Capture writes a pcap file to out, up to snapLen bytes of each packet, until ctx ends
// or closed is. It returns how many packets it missed because out was slow.
func (p *TapPoint) Capture(ctx context.Context, closed <-chan struct{}, out io.Writer, link layers.LinkType, snapLen int) (missed uint64, err error) {
	t := &Tap{snapLen: min(snapLen, MaxSnapLen), records: make(chan captured, maxCapturePackets)}
	if !p.CompareAndSwap(nil, t) {
		return 0, errors.New("the partition is being captured already: stop that capture first")
	}
	defer p.Store(nil)
	file := pcapgo.NewWriterNanos(out)
	for err = file.WriteFileHeader(uint32(t.snapLen), link); err == nil; {
		select {
		case record := <-t.records:
			t.bytes.Add(-int64(len(record.data)))
			err = file.WritePacket(record.info, record.data)
		case <-closed:
			err = errors.New("the partition has closed")
		case <-ctx.Done():
			return t.missed.Load() + uint64(len(t.records)), nil
		}
	}
	return t.missed.Load(), err
}

// Add notes a packet that is header, head and rest, one after the other.
func (t *Tap) Add(header, head []byte, rest ...[]byte) {
	length := len(header) + len(head)
	for _, part := range rest {
		length += len(part)
	}
	kept := min(length, t.snapLen)
	if len(t.records) == cap(t.records) || t.bytes.Load() > MaxCaptureBytes {
		t.missed.Add(1)
		return
	}
	data := make([]byte, kept)
	room := data[copy(data, header):]
	room = room[copy(room, head):]
	for _, part := range rest {
		room = room[copy(room, part):]
	}
	select {
	case t.records <- captured{gopacket.CaptureInfo{Timestamp: time.Now(), CaptureLength: kept, Length: length}, data}:
		t.bytes.Add(int64(kept))
	default:
		t.missed.Add(1)
	}
}
