// Package erf writes InfiniBand datagrams as Wireshark reads them: a pcap file of
// link type 197 whose ERF records, of type 21, start at the local route header.
package erf

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	linkTypeERF       = 197
	typeInfiniBand    = 21
	flagVaryingLength = 0x04
	recordHeaderLen   = 16
	snapLen           = 65535

	lrhLen, bthLen, dethLen, icrcLen, vcrcLen = 8, 12, 8, 4, 2

	nextIsBTH, nextIsGRH = 2, 3 // in the local route header
	grhNextIsBTH         = 0x1b
	opcodeUDSendOnly     = 0x64
)

// A GRH is a global route header.
type GRH struct {
	SGID, DGID   ib.GID
	TrafficClass uint8
	FlowLabel    uint32
	HopLimit     uint8
}

// Marshal returns the header as it precedes a datagram with that much payload.
func (g *GRH) Marshal(payloadLen int) (header [ib.GRHLen]byte) {
	binary.BigEndian.PutUint32(header[0:], 6<<28|uint32(g.TrafficClass)<<20|g.FlowLabel&0xfffff)
	binary.BigEndian.PutUint16(header[4:], uint16(transportLen(payloadLen)))
	header[6], header[7] = grhNextIsBTH, g.HopLimit
	copy(header[8:], g.SGID[:])
	copy(header[24:], g.DGID[:])
	return header
}

// A Datagram is one packet of the unreliable datagram service.
type Datagram struct {
	SLID, DLID         ib.LID
	SL                 ib.SL
	GRH                *GRH // nil for a packet without one
	PKey               ib.PKey
	SourceQPN, DestQPN ib.QPN
	QKey               ib.QKey
	PSN                ib.PSN
	Payload            []byte
}

func padding(payloadLen int) int { return -payloadLen & 3 }

func transportLen(payloadLen int) int {
	return bthLen + dethLen + payloadLen + padding(payloadLen) + icrcLen
}

// appendTo leaves both CRCs zero: verbs never shows them and Wireshark checks neither.
func (d *Datagram) appendTo(b []byte) []byte {
	next, length, pad := byte(nextIsBTH), lrhLen+transportLen(len(d.Payload)), padding(len(d.Payload))
	if d.GRH != nil {
		next, length = nextIsGRH, length+ib.GRHLen
	}
	b = append(b, 0, byte(d.SL)<<4|next)
	b = binary.BigEndian.AppendUint16(b, uint16(d.DLID))
	b = binary.BigEndian.AppendUint16(b, uint16(length/4))
	b = binary.BigEndian.AppendUint16(b, uint16(d.SLID))
	if d.GRH != nil {
		header := d.GRH.Marshal(len(d.Payload))
		b = append(b, header[:]...)
	}
	b = append(b, opcodeUDSendOnly, byte(pad)<<4)
	b = binary.BigEndian.AppendUint16(b, uint16(d.PKey))
	b = binary.BigEndian.AppendUint32(b, uint32(d.DestQPN&ib.MulticastQPN))
	b = binary.BigEndian.AppendUint32(b, uint32(d.PSN&ib.MaxPSN))
	b = binary.BigEndian.AppendUint32(b, uint32(d.QKey))
	b = binary.BigEndian.AppendUint32(b, uint32(d.SourceQPN&ib.MulticastQPN))
	b = append(b, d.Payload...)
	return append(b, make([]byte, pad+icrcLen+vcrcLen)...)
}

// A Writer writes a capture file. One goroutine at a time may use it.
type Writer struct {
	buffered *bufio.Writer
	pcap     *pcapgo.Writer
	record   []byte
}

// NewWriter writes the file's header to w.
func NewWriter(w io.Writer) (*Writer, error) {
	buffered := bufio.NewWriterSize(w, 2*ib.MTU4096.Bytes())
	pcap := pcapgo.NewWriter(buffered)
	if err := pcap.WriteFileHeader(snapLen, linkTypeERF); err != nil {
		return nil, err
	}
	return &Writer{buffered: buffered, pcap: pcap, record: make([]byte, recordHeaderLen)}, buffered.Flush()
}

// Write adds one packet in one write, so the file can be read while it grows.
func (w *Writer) Write(at time.Time, d *Datagram) error {
	if len(d.Payload) > ib.MTU4096.Bytes() {
		return fmt.Errorf("a datagram of %d bytes is above the largest MTU", len(d.Payload))
	}
	w.record = d.appendTo(w.record[:recordHeaderLen])
	fraction := uint64(at.Nanosecond()) << 32 / uint64(time.Second)
	binary.LittleEndian.PutUint64(w.record[0:], uint64(at.Unix())<<32|fraction)
	w.record[8], w.record[9] = typeInfiniBand, flagVaryingLength
	binary.BigEndian.PutUint16(w.record[10:], uint16(len(w.record)))
	binary.BigEndian.PutUint16(w.record[14:], uint16(len(w.record)-recordHeaderLen))
	info := gopacket.CaptureInfo{Timestamp: at, CaptureLength: len(w.record), Length: len(w.record)}
	if err := w.pcap.WritePacket(info, w.record); err != nil {
		return err
	}
	return w.buffered.Flush()
}
