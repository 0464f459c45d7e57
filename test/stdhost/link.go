package stdhost

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	encapsulationLen = 4
	// maxPathQueue is IPOIB_MAX_PATH_REC_QUEUE and IPOIB_MAX_MCAST_QUEUE.
	maxPathQueue = 3
)

type etherType uint16

const (
	typeIPv4 etherType = 0x0800
	typeARP  etherType = 0x0806
	typeIPv6 etherType = 0x86dd
)

func encapsulate(kind etherType, packet []byte) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(kind)<<16), packet...)
}

// A path leads to a port or a group, once the subnet administrator has answered.
type path struct {
	ah      *hermon.AH
	waiting []datagram
}

type datagram struct {
	to    ib.QPN
	frame []byte
}

// transmit needs h.mu.
func (h *Host) transmit(to LinkAddress, frame []byte) {
	p := h.paths[to.GID]
	if p == nil && h.ctx.Err() == nil {
		p = new(path)
		h.paths[to.GID] = p
		h.run(func() error { return h.completePath(to.GID, p) })
	}
	switch {
	case p == nil:
	case p.ah != nil:
		h.fault(h.card.send(p.ah, to.QPN, frame))
	case len(p.waiting) < maxPathQueue:
		p.waiting = append(p.waiting, datagram{to.QPN, frame})
	}
}

func (h *Host) completePath(to ib.GID, p *path) error {
	address, err := h.lookUp(to)
	h.mu.Lock()
	defer h.mu.Unlock()
	if err == nil {
		p.ah, err = h.card.pd.CreateAH(h.card.port.Route(address))
	}
	if err != nil {
		delete(h.paths, to)
		return err
	}
	for _, d := range p.waiting {
		h.fault(h.card.send(p.ah, d.to, d.frame))
	}
	p.waiting = nil
	return nil
}

func (h *Host) lookUp(to ib.GID) (_ hermon.Address, err error) {
	if !to.IsMulticast() {
		record, err := h.admin.findPath(to, h.broadcast.TrafficClass)
		return hermon.Address{DLID: record.DLID, SL: record.SL, Rate: record.Rate}, err
	}
	group := h.broadcast
	if to != group.MGID {
		group, err = h.admin.join(h.broadcast, to, ib.JoinSendOnlyFull)
	}
	return hermon.Address{
		DLID: group.MLID, SL: group.SL, Rate: group.Rate,
		Global: true, DGID: to, FlowLabel: group.FlowLabel, HopLimit: group.HopLimit, TrafficClass: group.TrafficClass,
	}, err
}

func (h *Host) closePaths() (err error) {
	for _, p := range h.paths {
		if p.ah != nil {
			err = errors.Join(err, p.ah.Close())
		}
	}
	return err
}

func (h *Host) fromFabric(from hermon.Completion, frame []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !from.HasGRH {
		h.senders[from.SourceQPN] = true
	}
	if err := h.accept(frame); err != nil {
		h.fault(fmt.Errorf("from LID %#x, QPN %s: %w: %x", from.SourceLID, from.SourceQPN, err, frame[:min(len(frame), 128)]))
	}
}

// accept passes over other protocols in silence, as Linux does.
func (h *Host) accept(frame []byte) error {
	if len(frame) < encapsulationLen || len(frame) > h.broadcast.MTU.Bytes() {
		return fmt.Errorf("%d bytes on a link of MTU %d", len(frame), h.broadcast.MTU.Bytes())
	}
	kind, packet := etherType(binary.BigEndian.Uint16(frame)), frame[encapsulationLen:]
	switch {
	case kind != typeARP && kind != typeIPv4 && kind != typeIPv6:
		return nil
	case frame[2] != 0 || frame[3] != 0:
		return errors.New("the reserved field is not zero")
	case kind == typeARP:
		return h.acceptARP(packet)
	case kind != typeOf(packet):
		return fmt.Errorf("the packet is not of EtherType %#04x", kind)
	case isND(packet):
		return h.acceptND(packet)
	}
	_, err := h.tun.Write(packet)
	return err
}

// typeOf returns zero for what is not an IP packet.
func typeOf(packet []byte) etherType {
	switch {
	case len(packet) >= 20 && packet[0]>>4 == 4:
		return typeIPv4
	case len(packet) >= ipv6HeaderLen && packet[0]>>4 == 6:
		return typeIPv6
	}
	return 0
}
