package ipoib

import (
	"encoding/binary"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// A connection carries records. A record is a frame as the uplink gave it, offload
// header and all, with its length in place of the MACs. A message holds any number
// of whole records, or a piece of a single one. So acknowledgements share a
// receive buffer, and the largest frame needs no larger one.
const (
	recordLengthAt = destinationAt

	// packLimit is the largest frame that is cheaper to copy than to post.
	packLimit = 2<<10 + payloadAt
	// connectionPatience is how long one peer may hold up the others, once. After
	// that its frames wait in a queue of its own.
	connectionPatience = 4 * time.Millisecond
	// catchUpPause bounds the time that a worker loses to peers that stay behind.
	catchUpPause = 10 * connectionPatience
)

func (c *connection) send(p *packet) {
	if !c.fits(p) {
		c.sendCut(p)
		return
	}
	c.catchUp()
	if !c.held.isEmpty() || !c.post(p, connectionPatience) {
		c.lane.hold(&c.held, p, maxHeldConnection)
	}
}

// catchUp sends two held frames for each new one. Pods that send as fast as the peer
// takes would otherwise keep the queue full for good, and there frames are copied twice
// more and nobody's go first. All its waits in one batch share one patience.
func (c *connection) catchUp() {
	w := c.lane.worker
	for range 2 {
		if c.held.isEmpty() || c.queue.IsStalled() || w.Now() < w.Usage.CatchUpAt {
			return
		}
		oldest, patience := &c.held.packets[0], max(connectionPatience-w.BatchAge(), 0)
		if !c.fits(oldest) {
			return
		}
		if !c.queue.AwaitRoom(messagesFor(oldest.frame), nil, patience) {
			if patience > 0 {
				w.Usage.CatchUpAt = w.Now() + w.BatchAge() + catchUpPause
			}
			return
		}
		// The batch itself may hold the last buffers, so no wait would bring one.
		if !w.HasBuffer(len(oldest.frame)) || !c.lane.shift(&c.held, func(p *packet) bool { return c.post(p, 0) }) {
			return
		}
	}
}

func (c *connection) sendHeld() {
	for c.phase == phaseOpen && !c.held.isEmpty() {
		if !c.fits(&c.held.packets[0]) { // held since before the limits were known
			c.lane.replay(&c.held, c.send)
		} else if !c.lane.shift(&c.held, func(p *packet) bool { return c.post(p, 0) }) {
			if c.queue.Outstanding() == 0 { // others have all the room; no completion will tell us
				c.lane.after(time.Millisecond, c.sendHeld)
			}
			return
		}
	}
}

// fits reports whether the peer's kernel takes a packet as it is.
func (c *connection) fits(p *packet) bool {
	switch p.offload.GSO {
	case offload.GSOTCPv4:
		return len(p.payload()) <= c.limits.IPv4
	case offload.GSOTCPv6:
		return len(p.payload()) <= c.limits.IPv6
	case offload.GSOUDP:
		return c.limits.UDP
	default:
		return true
	}
}

// sendCut serves a peer whose kernel is older than ours.
func (c *connection) sendCut(p *packet) {
	var segmenter offload.Segmenter
	h, ip := p.offload, p.payload()
	if h.GSO == offload.GSOUDP {
		segmenter.Segment(h, ip)
		h = offload.Header{}
	} else {
		ip = ip[offload.RemoveJumboOption(&h, ip, len(ip)):]
		segmenter.Split(h, ip, MaxMTU)
	}
	c.lane.eachPiece(p, h, &segmenter, func(piece *packet) {
		if c.fits(piece) {
			c.send(piece)
		} else {
			c.lane.drop(dropTooBig)
		}
	})
}

// post reports false, and leaves the packet as it was, if the queue has no room.
func (c *connection) post(p *packet, patience time.Duration) bool {
	record := p.frame
	if !c.queue.AwaitRoom(messagesFor(record), p.buffer, patience) {
		if c.queue.Outstanding() == 0 && patience > 0 {
			c.lane.after(time.Millisecond, c.sendHeld)
		}
		return false
	}
	c.lane.traffic.FramesSent.Add(len(p.payload()))
	if t := c.lane.in.tap.Load(); t != nil {
		capture(t, c.lane.link.address, c.peer.address.GID, p.etherType(), p.payload())
	}
	clear(record[recordLengthAt:etherTypeAt])
	binary.BigEndian.PutUint32(record[recordLengthAt:], uint32(len(record)))
	if len(record) <= packLimit && c.queue.Append(record, datapath.MessageSize) {
		return true
	}
	c.queue.AddSplit(datapath.Part{Bytes: record, Buffer: p.buffer})
	if len(record) > datapath.MessageSize {
		c.queue.Post() // nothing can be appended, so let the card begin
	}
	return true
}

func messagesFor(record []byte) int {
	return (len(record) + datapath.MessageSize - 1) / datapath.MessageSize
}

// recordLength reads the length of the record that message starts with.
func recordLength(message []byte) (length int, ok bool) {
	if len(message) < payloadAt {
		return 0, false
	}
	length = int(binary.BigEndian.Uint32(message[recordLengthAt:]))
	// A record that spans messages fills the first, so its headers are all there.
	return length, length >= payloadAt && length <= payloadAt+MaxFrame && (length <= len(message) || len(message) == datapath.MessageSize)
}
