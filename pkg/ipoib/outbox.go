package ipoib

import "github.com/ib-cni/ib-cni/pkg/offload"

// An outbox gathers frames for one write to the uplink. It copies nothing but
// their headers, and keeps its slices from batch to batch.
type outbox struct {
	headers [][payloadAt]byte
	parts   [][]byte
	ends    []int // in parts, of each frame
	frames  [][][]byte
}

func (o *outbox) add(h offload.Header, destination, source MAC, kind etherType, head []byte, rest [][]byte) {
	o.headers = append(o.headers, [payloadAt]byte{})
	header := o.headers[len(o.headers)-1][:]
	putFrameHeader(header, h, destination, source, kind)
	o.parts = append(append(o.parts, header, head), rest...)
	o.ends = append(o.ends, len(o.parts))
}

func (o *outbox) flush(uplink Uplink) (refused int) {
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

// tellPods writes one frame of the instance's own to the bridge.
func (l *lane) tellPods(destination MAC, kind etherType, payload []byte) {
	l.outbox.add(offload.Header{}, destination, agentMAC, kind, payload, nil)
	l.Flush()
}
