package offload

import "bytes"

const (
	maxParts = 256
	// maxUDPParts is the most that every kernel with UDP GSO takes.
	maxUDPParts = 64
)

// A Coalescer merges a batch of wire packets into GSO packets by the rules of the
// kernel's GRO. It rewrites the headers of each run's first packet in place.
type Coalescer struct {
	// UDP allows datagrams to be merged too. Packet sockets take those from Linux 6.2.
	UDP bool
	// MaxLen4 and MaxLen6 bound a merged packet. Above 65535, TCP gets a zero length
	// field, and over IPv6 no jumbo option: see AddJumboOption.
	MaxLen4, MaxLen6 int

	packets []part
	runs    []run
	parts   [][]byte
	merged  []Merged
}

// Merged is one packet for the kernel, in parts.
type Merged struct {
	First  int      // the index of its first packet, in order of Add
	Header Header   // zero for a lone packet, which is unchanged and unverified
	Parts  [][]byte // the whole first packet, then the payloads of the others
}

// A part is what one packet gives to its run.
type part struct {
	data []byte
	next int
}

// A run is a chain of consecutive packets of one flow.
type run struct {
	wirePacket  // the first
	first, last int
	count       int
	totalLen    int
	lastFlags   uint8
	open        bool // whether another packet may follow
}

// NewCoalescer returns a Coalescer that does not allocate for up to batch packets.
func NewCoalescer(batch int) *Coalescer {
	return &Coalescer{
		MaxLen4: maxIPLen,
		MaxLen6: maxIPLen,
		packets: make([]part, 0, batch),
		runs:    make([]run, 0, batch),
		parts:   make([][]byte, 0, batch),
		merged:  make([]Merged, 0, batch),
	}
}

// Add takes the next packet of the batch, less any padding that the link added.
func (c *Coalescer) Add(packet []byte) {
	var p wirePacket
	p.parse(packet)
	index := len(c.packets)
	if r := c.openRun(&p); r != nil {
		if c.hasRoom(r, &p) && r.continuesWith(&p) && (r.count > 1 || r.intact()) && p.intact() {
			c.packets = append(c.packets, part{data: p.payload()})
			c.packets[r.last].next = index
			r.last, r.lastFlags = index, p.flags
			r.count++
			r.totalLen += len(p.payload())
			r.open = !p.endsRun() && len(p.payload()) == len(r.payload())
			return
		}
		r.open = false // or a later packet of the flow could overtake this one
	}
	c.packets = append(c.packets, part{data: p.data})
	c.runs = append(c.runs, run{
		wirePacket: p, first: index, last: index, count: 1, totalLen: len(p.data),
		open: p.mergeable && !p.endsRun() && (p.protocol == protoTCP || c.UDP),
	})
}

// Finish ends the batch and returns its packets, each flow in order. They are valid
// until the next Add.
func (c *Coalescer) Finish() []Merged {
	c.parts, c.merged = c.parts[:0], c.merged[:0]
	for i := range c.runs {
		r := &c.runs[i]
		start := len(c.parts)
		for n, at := 0, r.first; n < r.count; n, at = n+1, c.packets[at].next {
			c.parts = append(c.parts, c.packets[at].data)
		}
		end := len(c.parts)
		c.merged = append(c.merged, Merged{First: r.first, Header: r.seal(), Parts: c.parts[start:end:end]})
	}
	c.packets, c.runs = c.packets[:0], c.runs[:0]
	return c.merged
}

func (c *Coalescer) openRun(p *wirePacket) *run {
	if p.protocol == 0 {
		return nil
	}
	for i := len(c.runs) - 1; i >= 0; i-- {
		r := &c.runs[i]
		if r.ports == p.ports && r.protocol == p.protocol && bytes.Equal(addresses(r.data), addresses(p.data)) {
			if !r.open {
				return nil
			}
			return r
		}
	}
	return nil
}

func (c *Coalescer) hasRoom(r *run, p *wirePacket) bool {
	maxLen, parts := c.MaxLen6, maxParts
	if isIPv4(r.data) {
		maxLen = c.MaxLen4
	} else if r.transportAt != ipv6Len {
		maxLen = min(maxLen, maxIPLen) // a jumbo option cannot join other extension headers
	}
	if r.protocol == protoUDP {
		maxLen, parts = min(maxLen, maxIPLen), maxUDPParts
	}
	return r.count < parts && r.totalLen+len(p.payload()) <= maxLen
}

// continuesWith reports whether segmenting the longer run would give p back.
func (r *run) continuesWith(p *wirePacket) bool {
	if !p.mergeable || p.transportAt != r.transportAt || p.payloadAt != r.payloadAt ||
		len(p.payload()) > len(r.payload()) || !r.ipContinuesWith(p) {
		return false
	}
	if r.protocol == protoUDP {
		return true
	}
	a, b := r.data[r.transportAt:r.payloadAt], p.data[p.transportAt:p.payloadAt]
	return be.Uint32(b[tcpSeq:]) == be.Uint32(a[tcpSeq:])+uint32(r.totalLen-r.payloadAt) &&
		p.flags&^(tcpFIN|tcpPSH) == r.flags&^tcpCWR &&
		same(a, b, tcpAck, tcpFlags) && same(a, b, tcpWindow, tcpChecksum) && same(a, b, tcpUrgent, len(a))
}

func (r *run) ipContinuesWith(p *wirePacket) bool {
	a, b := r.data, p.data
	if !isIPv4(a) {
		return same(a, b, 0, ipv6Length) && same(a, b, ipv6Next, r.transportAt)
	}
	// The ID of a packet that is never fragmented means nothing, and some hosts fix it.
	step := be.Uint16(b[ipv4ID:]) - be.Uint16(a[ipv4ID:])
	return (step == uint16(r.count) || step == 0 && !MayFragment(a)) &&
		same(a, b, 0, ipv4Length) && same(a, b, ipv4Fragment, ipv4Checksum) && same(a, b, ipv4Len, r.transportAt)
}

func same(a, b []byte, from, to int) bool { return bytes.Equal(a[from:to], b[from:to]) }

// seal makes the first packet's headers those of the whole run.
func (r *run) seal() Header {
	if r.count == 1 {
		return Header{}
	}
	h := Header{
		NeedsChecksum: true,
		ECN:           r.flags&tcpCWR != 0,
		HeaderLen:     r.payloadAt,
		SegmentSize:   len(r.payload()),
		ChecksumStart: r.transportAt,
	}
	h.GSO, h.ChecksumOffset = gsoFor(r.data, r.protocol)
	sealIP(r.data, r.totalLen)
	transport, length := r.data[r.transportAt:], r.totalLen-r.transportAt
	if h.GSO == GSOUDP {
		be.PutUint16(transport[udpLength:], uint16(length))
	} else {
		transport[tcpFlags] |= r.lastFlags
	}
	be.PutUint16(transport[h.ChecksumOffset:], pseudoHeaderSum(addresses(r.data), r.protocol, length, 0))
	return h
}
