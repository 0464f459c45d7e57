package wire

import (
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	// RingSize is how many packets a link holds.
	RingSize = 512
	// PortMTU is every port's MTU.
	PortMTU = ib.MTU4096
	// MaxDatagram is PortMTU in bytes.
	MaxDatagram = 4096
)

// A Link carries packets one way between two stations. It holds their headers;
// the receiver copies each payload straight out of the sender's Memory.
type Link struct {
	spill [RingSize * MaxDatagram]byte // first, so that it is aligned for ReleaseSpill

	produced atomic.Uint32
	_        [line - 4]byte
	consumed atomic.Uint32
	_        [line - 4]byte
	entries  [RingSize]Entry
	grhs     [RingSize][ib.GRHLen]byte
}

// A Sequence counts a link's packets, and wraps.
type Sequence uint32

// Produce hands the packets before end to the receiver.
func (l *Link) Produce(end Sequence) {
	showOrder()
	l.produced.Store(uint32(end))
}

// Produced returns what the sender last gave to Produce.
func (l *Link) Produced() Sequence {
	end := l.produced.Load()
	showOrder()
	return Sequence(end)
}

// Consume hands the entries before end back to the sender.
func (l *Link) Consume(end Sequence) {
	showOrder()
	l.consumed.Store(uint32(end))
}

// Consumed returns what the receiver last gave to Consume.
func (l *Link) Consumed() Sequence {
	end := l.consumed.Load()
	showOrder()
	return Sequence(end)
}

// Entry returns a packet's place in the ring.
func (l *Link) Entry(at Sequence) *Entry { return &l.entries[at%RingSize] }

// GRH returns the global route header of a packet with the Global flag.
func (l *Link) GRH(at Sequence) *[ib.GRHLen]byte { return &l.grhs[at%RingSize] }

// Spill returns the room for the payload of a Spilled packet.
func (l *Link) Spill(at Sequence) []byte { return l.spill[at%RingSize*MaxDatagram:][:MaxDatagram] }

// ReleaseSpill gives back the memory of spilled packets, once all are consumed.
func (l *Link) ReleaseSpill() {
	_ = unix.Madvise(l.spill[:], unix.MADV_REMOVE) // at worst the pages stay until the link goes
}

// Flags describe a packet.
type Flags uint8

// The flags.
const (
	Reliable Flags = 1 << iota
	Global
)

// A Packet is a datagram, or a whole message of a reliable connection.
type Packet struct {
	SLID, DLID         ib.LID
	PKey               ib.PKey
	Flags              Flags
	PathMTU            ib.MTU
	SourceQPN, DestQPN ib.QPN
	QKey               ib.QKey
	PSN                ib.PSN
	Parts              [2]Extent
}

// Length returns the size of the payload.
func (p *Packet) Length() int { return int(p.Parts[0].Length) + int(p.Parts[1].Length) }

// An Entry fills one cache line. Both ends change its state by compare-and-swap:
// the receiver after copying the payload, the sender before reusing its buffer.
// Whoever comes second loses, so a reused buffer is never delivered.
type Entry struct {
	state  atomic.Uint64
	Packet Packet
	_      [16]byte
}

// A Stage says what has become of a packet.
type Stage uint8

// The sender sets the first three stages and the receiver the others. A packet
// that the receiver drops without an answer stays as it was.
const (
	Posted    Stage = iota
	Spilled         // the payload has moved to Link.Spill
	Withdrawn       // never to be delivered
	Accepted
	NotReady // no receive was posted
	OutOfSequence
	InvalidRequest
	OperationFailed
)

// A State is a stage and, on a reliable connection, the rest of the answer.
type State struct {
	Stage    Stage
	RNRTimer uint8
	Expected ib.PSN // acknowledges everything before it
}

func (s State) word() uint64 { return uint64(s.Stage) | uint64(s.RNRTimer)<<8 | uint64(s.Expected)<<32 }

// Post makes a free entry stand for its Packet.
func (e *Entry) Post() { e.state.Store(uint64(Posted)) }

// State returns the entry's state.
func (e *Entry) State() State {
	word := e.state.Load()
	return State{Stage: Stage(word), RNRTimer: uint8(word >> 8), Expected: ib.PSN(word>>32) & ib.MaxPSN}
}

// Move changes the state, unless the other end has moved it on from that stage.
func (e *Entry) Move(from Stage, to State) bool {
	return e.state.CompareAndSwap(uint64(from), to.word())
}
