package eoib

import (
	"math"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// A view is what the lanes know of the vHub. It never changes; a new one replaces it.
type view struct {
	lid   ib.LID // the station's own
	mtu   int
	group datapath.Target
	ways  map[ether.MAC]way

	// A host's.
	local   map[ether.MAC]bool
	gateway endpoint
	miss    datapath.Target // for unknown unicast

	// A gateway's.
	active bool
}

// A way leads to one vNIC.
type way struct {
	datapath.Target
	lid ib.LID
}

func (s *station) wayTo(e fip.Entry) way {
	return way{s.target(endpoint{e.LID, e.QPN}, e.SL, fip.DataQKey), e.LID}
}

// An origin is what the card and the data header say of a frame's sender.
type origin struct {
	endpoint
	bridged bool
}

// A lane is a station's part on one worker, which alone touches it once started.
type lane struct {
	*station
	worker     *datapath.Worker
	uplink     datapath.Uplink // nil for a gateway without an Ethernet
	datagrams  *datapath.Datagrams
	dataHeader uint32
	stopped    bool

	segmenter offload.Segmenter
	coalescer *offload.Coalescer
	coalesced [][]byte // the frames whose packets the coalescer has
	outbox    datapath.Outbox
	shedder   datapath.Shedder

	sent, received datapath.Count
}

func (s *station) openLane(number int, dataHeader uint32) (err error) {
	l := &lane{station: s, worker: s.engine.Workers[number%len(s.engine.Workers)], dataHeader: dataHeader}
	if len(s.config.Uplinks) > 0 {
		l.uplink = s.config.Uplinks[number]
	}
	if l.datagrams, err = s.openQueuePair(l.worker, s.config.PKey, fip.DataQKey, number == 0); err != nil {
		return err
	}
	l.datagrams.Sent = l.noteSent
	if limits := s.config.Limits; number == 0 {
		l.coalescer = offload.NewCoalescer(datapath.BatchSize)
		l.coalescer.UDP, l.coalescer.MaxLen4, l.coalescer.MaxLen6 = limits.UDP, limits.IPv4, limits.IPv6
		if limits.JumboOption { // the Ethernet header is where the option would need room
			l.coalescer.MaxLen6 = min(limits.IPv6, math.MaxUint16)
		}
	}
	s.lanes = append(s.lanes, l)
	return nil
}

func (l *lane) start() error {
	l.worker.Listen(l.datagrams.QP.Number(), l)
	if l.uplink == nil {
		return nil
	}
	return l.worker.AddUplink(l.uplink, l)
}

func (l *lane) stop() {
	l.stopped = true
	l.worker.Unlisten(l.datagrams.QP.Number())
	if l.uplink != nil {
		l.worker.RemoveUplink(l.uplink)
	}
}

// Transmit implements [datapath.Transmitter].
func (l *lane) Transmit(frame []byte, buffer *datapath.Buffer) {
	if reason := l.send(frame, buffer); reason != notDropped {
		l.drop(reason)
	}
}

func (l *lane) send(raw []byte, buffer *datapath.Buffer) dropReason {
	const payloadAt = offload.HeaderLen + datapath.EthernetLen
	var h offload.Header
	if len(raw) < payloadAt || h.Decode(raw, datapath.EthernetLen) != nil || h.Check(raw[payloadAt:], len(raw)-payloadAt) != nil {
		return dropMalformedFromUplink
	}
	v, frame, payload := l.view.Load(), raw[offload.HeaderLen:], raw[payloadAt:]
	to, reason := l.role.route(v, destinationOf(frame), sourceOf(frame))
	switch {
	case reason != notDropped:
		return reason
	case v.mtu == 0:
		return dropNoHub
	case to.AH == nil:
		return dropNoPath
	case isTagged(frame):
		return dropTagged
	case h.LargestPacket(len(payload)) > v.mtu:
		return dropTooBig
	}
	// The data header takes the place of the end of the offload header.
	datagram := raw[offload.HeaderLen-dataHeaderLen:]
	be.PutUint32(datagram, l.dataHeader)
	if h.GSO != offload.GSONone {
		l.segmenter.Segment(h, payload)
		l.datagrams.SendPieces(to, datagram[:dataHeaderLen+datapath.EthernetLen], &l.segmenter, buffer)
	} else {
		offload.FinishChecksum(h, payload)
		l.datagrams.Send(to, datapath.Part{Bytes: datagram, Buffer: buffer}, datapath.Part{})
	}
	return notDropped
}

// Lost implements [datapath.Transmitter].
func (l *lane) Lost(frames int) { l.drops[dropNoBuffer].Add(uint64(frames)) }

func (l *lane) noteSent(head, body []byte) {
	l.sent.Add(len(head) + len(body) - dataHeaderLen - datapath.EthernetLen)
	if t := l.tap.Load(); t != nil {
		t.Add(head[dataHeaderLen:], body)
	}
}

// Receive implements [datapath.Receiver].
func (l *lane) Receive(completion *hermon.Completion, buffer *datapath.Buffer) {
	if datagram := l.payloadOf(completion, buffer, dataHeaderLen+datapath.EthernetLen); datagram != nil {
		if reason := l.receive(datagram, endpoint{completion.SourceLID, completion.SourceQPN}); reason != notDropped {
			l.drop(reason)
		}
	}
}

func (l *lane) receive(datagram []byte, from endpoint) dropReason {
	v, header, frame := l.view.Load(), be.Uint32(datagram), datagram[dataHeaderLen:]
	if header&hasFCS != 0 {
		frame = frame[:len(frame)-fcsLen]
	}
	switch {
	case header&signatureMask != plainData || len(frame) < datapath.EthernetLen:
		return dropMalformedFromFabric
	case header&segmentMask != 0:
		return dropSegmented
	case from.lid == v.lid && slices.ContainsFunc(l.lanes, func(own *lane) bool { return own.datagrams.QP.Number() == from.qpn }):
		return dropOwnMulticast
	case isTagged(frame):
		return dropTagged
	}
	if reason := l.role.admit(v, frame, origin{from, header == bridgedData}); reason != notDropped {
		return reason
	}
	payload := frame[datapath.EthernetLen:]
	if isIP(frame) && l.shedder.Sheds(l.worker, payload) {
		return dropFloodShed
	}
	l.received.Add(len(payload))
	if t := l.tap.Load(); t != nil {
		t.Add(frame, nil)
	}
	if isIP(frame) {
		l.coalescer.Add(payload)
		l.coalesced = append(l.coalesced, frame)
	} else {
		l.outbox.Add(offload.Header{}, [datapath.EthernetLen]byte(frame), payload, nil)
	}
	return notDropped
}

// Flush implements [datapath.Receiver].
func (l *lane) Flush() {
	for _, merged := range l.coalescer.Finish() {
		l.outbox.Add(merged.Header, [datapath.EthernetLen]byte(l.coalesced[merged.First]), merged.Parts[0], merged.Parts[1:])
	}
	l.coalesced = l.coalesced[:0]
	if refused := l.outbox.Flush(l.uplink); refused > 0 {
		l.drops[dropUplinkRefused].Add(uint64(refused))
	}
}

// tellUplink writes a frame of the station's own to the bridge or the Ethernet.
func (s *station) tellUplink(frame []byte) {
	l := s.lanes[0]
	s.tell(l.worker, func() {
		if !l.stopped && l.uplink != nil {
			l.outbox.Add(offload.Header{}, [datapath.EthernetLen]byte(frame), frame[datapath.EthernetLen:], nil)
			l.Flush()
		}
	})
}

// tellHub sends a frame of the station's own to a group. It needs the station's lock.
func (s *station) tellHub(g *group, frame []byte) {
	l := s.lanes[0]
	s.mail(l.worker, l.datagrams, s.groupTarget(g), append(be.AppendUint32(nil, l.dataHeader), frame...))
}
