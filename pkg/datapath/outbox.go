package datapath

import "github.com/ib-cni/ib-cni/pkg/offload"

// EthernetLen is the length of an Ethernet header.
const EthernetLen = 14

// An Outbox gathers frames for one write to an uplink. It copies nothing but their
// headers, and keeps its slices from batch to batch. The zero value is empty.
type Outbox struct {
	headers [][offload.HeaderLen + EthernetLen]byte
	parts   [][]byte
	ends    []int // in parts, of each frame
	frames  [][][]byte
}

// Add queues a frame whose payload is head followed by rest, which must stay as
// they are until Flush.
func (o *Outbox) Add(h offload.Header, ethernet [EthernetLen]byte, head []byte, rest [][]byte) {
	o.headers = append(o.headers, [offload.HeaderLen + EthernetLen]byte{})
	header := o.headers[len(o.headers)-1][:]
	h.Encode(header, EthernetLen)
	copy(header[offload.HeaderLen:], ethernet[:])
	o.parts = append(append(o.parts, header, head), rest...)
	o.ends = append(o.ends, len(o.parts))
}

// Flush writes the frames and returns how many the uplink refused.
func (o *Outbox) Flush(uplink Uplink) (refused int) {
	if len(o.ends) == 0 {
		return 0
	}
	start := 0
	for _, end := range o.ends {
		o.frames, start = append(o.frames, o.parts[start:end]), end
	}
	refused = uplink.Write(o.frames)
	o.headers, o.parts, o.ends, o.frames = o.headers[:0], o.parts[:0], o.ends[:0], o.frames[:0]
	return refused
}
