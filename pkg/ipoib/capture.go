package ipoib

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	// linkTypeIPoIB has 40 bytes laid out like a global route header, with the source
	// QPN in place of the length, and then the encapsulation header.
	linkTypeIPoIB = 242
	// MaxSnapLen is the longest record that capture readers take.
	MaxSnapLen = 256 << 10

	maxCapturePackets = 1 << 14
	maxCaptureBytes   = 16 << 20
)

// A tap copies packets for a capture, and misses them rather than wait for it.
type tap struct {
	snapLen int
	records chan captured
	bytes   atomic.Int64
	missed  atomic.Uint64
}

type captured struct {
	info gopacket.CaptureInfo
	data []byte
}

// Capture writes what crosses the fabric to out as a pcap file, up to snapLen bytes
// of each packet, until ctx ends. It returns how many packets it missed because out
// was slow. Frames on connections are as the pods' kernels made them: not cut into
// segments, and without checksums.
func (in *Instance) Capture(ctx context.Context, out io.Writer, snapLen int) (missed uint64, err error) {
	t := &tap{snapLen: min(max(snapLen, datagramPayloadAt), MaxSnapLen), records: make(chan captured, maxCapturePackets)}
	if !in.tap.CompareAndSwap(nil, t) {
		return 0, errors.New("the partition is being captured already: stop that capture first")
	}
	defer in.tap.Store(nil)
	file := pcapgo.NewWriterNanos(out)
	for err = file.WriteFileHeader(uint32(t.snapLen), linkTypeIPoIB); err == nil; {
		select {
		case record := <-t.records:
			t.bytes.Add(-int64(len(record.data)))
			err = file.WritePacket(record.info, record.data)
		case <-in.ctx.Done():
			err = errors.New("the partition has closed")
		case <-ctx.Done():
			return t.missed.Load() + uint64(len(t.records)), nil
		}
	}
	return t.missed.Load(), err
}

// add notes a packet that is head followed by rest. A unicast datagram does not
// tell its sender's GID, which then stays zero.
func (t *tap) add(from LinkAddr, to ib.GID, kind etherType, head []byte, rest ...[]byte) {
	length := datagramPayloadAt + len(head)
	for _, part := range rest {
		length += len(part)
	}
	kept := min(length, t.snapLen)
	if len(t.records) == cap(t.records) || t.bytes.Load() > maxCaptureBytes {
		t.missed.Add(1)
		return
	}
	data := make([]byte, kept)
	data[0] = 6 << 4
	binary.BigEndian.PutUint32(data[4:], uint32(from.QPN))
	copy(data[8:], from.GID[:])
	copy(data[24:], to[:])
	putEncapsulation(data[ib.GRHLen:], kind)
	room := data[datagramPayloadAt:]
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
