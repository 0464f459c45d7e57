package ipoib

import (
	"encoding/binary"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// Agents set up a connection with datagrams, since user space cannot listen for
// RFC 4755's. A connection carries one lane's frames in one direction, so two
// agents never race to open the same one.
//
//	sender                      receiver
//	request ──────────────────▶            datagrams flow
//	        ◀────────────────── accept     its queue pair and its limits
//	fence   ──────────────────▶            the sender's queue pair; frames wait
//	        ◀────────────────── ready      every earlier datagram is delivered
//	frames  ══════════════════▶
//
// The wait is what keeps a flow in order when it changes over.
type step uint8

const (
	stepRequest step = iota + 1
	stepAccept
	stepFence
	stepReady
	// stepRefuse is the receiver's no, at any time.
	stepRefuse
	// stepGoodbye is the sender's end of a connection.
	stepGoodbye
)

// handshakeMagic includes the version. An agent that does not know it stays
// silent, and gets datagrams as any standard host does.
const handshakeMagic = "ibc\x01"

// A handshake is one message. Later versions may append fields.
type handshake struct {
	step step
	lane uint8  // the sender's, of the connection
	id   uint64 // random, chosen by the connection's sender
	from LinkAddr

	// The queue pair of whoever sends the message, in accept and fence.
	qpn ib.QPN
	psn ib.PSN
	mtu ib.MTU
	// What the receiver's kernel takes, in accept.
	limits FrameLimits
}

// handshakeFields is the layout after the magic, big-endian.
type handshakeFields struct {
	Step, Lane, MTU uint8
	UDP             bool
	ID              uint64
	From            [linkAddrLen]byte
	QPN, PSN        uint32
	IPv4, IPv6      uint32
}

func (h handshake) marshal() []byte {
	b, _ := binary.Append([]byte(handshakeMagic), binary.BigEndian, handshakeFields{ // fixed sizes cannot fail
		Step: uint8(h.step), Lane: h.lane, MTU: uint8(h.mtu), UDP: h.limits.UDP, ID: h.id,
		From: [linkAddrLen]byte(h.from.appendTo(nil)), QPN: uint32(h.qpn), PSN: uint32(h.psn),
		IPv4: uint32(h.limits.IPv4), IPv6: uint32(h.limits.IPv6),
	})
	return b
}

func parseHandshake(b []byte) (handshake, bool) {
	var f handshakeFields
	if len(b) < len(handshakeMagic) || string(b[:len(handshakeMagic)]) != handshakeMagic {
		return handshake{}, false
	}
	if _, err := binary.Decode(b[len(handshakeMagic):], binary.BigEndian, &f); err != nil {
		return handshake{}, false
	}
	h := handshake{
		step: step(f.Step), lane: f.Lane, id: f.ID, from: parseLinkAddr(f.From[:]),
		qpn: ib.QPN(f.QPN), psn: ib.PSN(f.PSN), mtu: ib.MTU(f.MTU),
		limits: FrameLimits{IPv4: int(min(f.IPv4, MaxFrame)), IPv6: int(min(f.IPv6, MaxFrame)), UDP: f.UDP},
	}
	valid := h.step >= stepRequest && h.step <= stepGoodbye && h.lane < datapath.MaxWorkers && h.from.isUnicast()
	if h.step == stepAccept || h.step == stepFence {
		valid = valid && h.mtu.IsValid() && h.psn <= ib.MaxPSN && LinkAddr{QPN: h.qpn, GID: h.from.GID}.isUnicast()
	}
	if h.step == stepAccept {
		valid = valid && min(h.limits.IPv4, h.limits.IPv6) >= MaxMTU
	}
	return h, valid
}
