package eoib

import (
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// A channel is a queue pair for control messages, on the first worker.
type channel struct {
	*datapath.Datagrams
	station *station
	worker  *datapath.Worker
}

// A letter is a control message with what the card knows of it. One that came by the
// control channel is from a member of the partition; by the admin channel, from anyone.
type letter struct {
	fip.Message
	from endpoint
	by   *channel
}

// findPath has the subnet administrator vouch that the port which a message names is in the
// partition, and is the one that sent it. It waits, so the station must not be locked.
func (s *station) findPath(guid ib.GUID, sender ib.LID) (path subnet.Path, err error) {
	gid := ib.NewGID(s.engine.Port.Info().GID.SubnetPrefix(), guid)
	for range 2 { // the first answer may be from before the port got a new LID
		if path, err = s.engine.Subnet.Path(s.ctx, s.config.PKey, gid); err != nil || path.Address.DLID == sender {
			return path, err
		}
		s.engine.Subnet.ForgetPath(s.config.PKey, gid)
	}
	return path, fmt.Errorf("%w to port %s at LID %d", subnet.ErrNoPath, guid, sender)
}

func (s *station) openChannel(pkey ib.PKey) (_ *channel, err error) {
	c := &channel{station: s, worker: s.engine.Workers[0]}
	if c.Datagrams, err = s.openQueuePair(c.worker, pkey, fip.ControlQKey, true); err != nil {
		return nil, err
	}
	c.worker.Call(func() { c.worker.Listen(c.QP.Number(), c) })
	return c, nil
}

// payloadOf returns a received datagram of at least some bytes, or nil.
func (s *station) payloadOf(completion *hermon.Completion, buffer *datapath.Buffer, atLeast int) []byte {
	switch {
	case completion.Status != hermon.StatusSuccess:
		s.drop(dropReceiveFailed)
		s.Review()
	case int(completion.Length) < ib.GRHLen+atLeast:
		s.drop(dropMalformedFromFabric)
	default:
		return buffer.Bytes[ib.GRHLen:completion.Length]
	}
	return nil
}

// Receive implements [datapath.Receiver].
func (c *channel) Receive(completion *hermon.Completion, buffer *datapath.Buffer) {
	s := c.station
	payload := s.payloadOf(completion, buffer, 1)
	if payload == nil {
		return
	}
	// The first worker is the only sender, so the room is still there below.
	if len(s.inbox) == cap(s.inbox) {
		s.drop(dropControlBehind)
		return
	}
	from := endpoint{completion.SourceLID, completion.SourceQPN}
	if message, err := fip.Parse(payload); err != nil || !from.isUsable() {
		s.drop(dropMalformedFromFabric)
	} else {
		s.inbox <- letter{message, from, c}
	}
}

// Flush implements [datapath.Receiver].
func (c *channel) Flush() {}

// sendTo sends a message to one queue pair. It needs the station's lock.
func (c *channel) sendTo(to endpoint, sl ib.SL, m fip.Message) {
	c.station.mail(c.worker, c.Datagrams, c.station.target(to, sl, fip.ControlQKey), m.Marshal())
}

// publish sends a message to a group. It needs the station's lock.
func (c *channel) publish(g *group, m fip.Message) {
	c.station.mail(c.worker, c.Datagrams, c.station.groupTarget(g), m.Marshal())
}

// mail has a worker send a datagram of the station's own.
func (s *station) mail(w *datapath.Worker, qp *datapath.Datagrams, to datapath.Target, datagram []byte) {
	if to.AH == nil {
		s.drop(dropNoPath)
		return
	}
	s.tell(w, func() {
		buffer := w.Allocate(len(datagram))
		if buffer == nil {
			s.drop(dropNoBuffer)
			return
		}
		qp.Send(to, datapath.Part{Bytes: buffer.Bytes[:copy(buffer.Bytes, datagram)], Buffer: buffer}, datapath.Part{})
		buffer.Release()
	})
}

func (s *station) tell(w *datapath.Worker, task func()) {
	if !w.TryDo(task) {
		s.drop(dropControlBehind)
	}
}
