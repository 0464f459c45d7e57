package datapath

import (
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A Ring is a shared receive queue with its buffers.
type Ring struct {
	*stock
	number int
	srq    *hermon.SRQ
	batch  []hermon.Receive
	kept   int

	// A queue hands out its buffers in turn, so all that are posted pass through the
	// cache. Where senders wait for a buffer, only a window of them is posted, which
	// follows the load.
	window, posted int
	taken          int // in this batch
	neededAt       time.Duration
}

const (
	smallestWindow = 32
	// windowMemory is how long a window stays open after it was last needed.
	windowMemory = 10 * time.Millisecond
)

// Ring returns the shared receive queue made from Sizes.Rings[number].
func (w *Worker) Ring(number int) *Ring { return w.rings[number] }

// Keep retains a received buffer beyond its batch. It refuses once half the ring
// is kept, since the messages that would free them need buffers too.
func (r *Ring) Keep(buffer *Buffer) bool {
	if r.kept >= len(r.all)/2 {
		return false
	}
	r.kept++
	buffer.Retain()
	return true
}

// Return undoes Keep.
func (r *Ring) Return(buffer *Buffer) {
	r.kept--
	buffer.Release()
}

func (r *Ring) adjustWindow(now time.Duration) {
	switch {
	case r.number == DatagramRing:
		r.window = len(r.all)
	case r.taken > r.window/2 || r.window == 0:
		r.window, r.neededAt = min(max(2*r.window, smallestWindow), len(r.all)), now
	case r.taken > r.window/4:
		r.neededAt = now
	case r.window > smallestWindow && now-r.neededAt > windowMemory:
		r.window, r.neededAt = r.window/2, now
	}
}

// shortfall ends a batch and returns how many buffers to post. Each connection has one
// beyond the window: a card takes a buffer at a message's first packet and tells of it
// after the last, so many senders could use up the window with no batch growing.
func (r *Ring) shortfall(connections int, now time.Duration) int {
	r.adjustWindow(now)
	r.posted, r.taken = r.posted-r.taken, 0
	return min(r.window+connections-r.posted, len(r.free))
}

func (r *Ring) refill(mr *hermon.MR, connections int, now time.Duration) error {
	wanted := r.shortfall(connections, now)
	if wanted <= 0 {
		return nil
	}
	r.batch = r.batch[:0]
	for _, buffer := range r.free[len(r.free)-wanted:] {
		r.batch = append(r.batch, hermon.Receive{ID: hermon.WorkID(r.number)<<32 | hermon.WorkID(buffer.index), Buffer: mr.Span(buffer.Bytes)})
	}
	r.free, r.posted = r.free[:len(r.free)-wanted], r.posted+wanted
	_, err := r.srq.PostReceive(r.batch)
	return err
}

// Listen passes a queue pair's messages to a receiver.
func (w *Worker) Listen(qpn ib.QPN, receiver Receiver) { w.receivers[qpn] = receiver }

// Unlisten discards a queue pair's messages from now on.
func (w *Worker) Unlisten(qpn ib.QPN) { delete(w.receivers, qpn) }

// Settle handles every completion that waits. Cards throw away those of a queue
// pair that is reset or destroyed, and its buffers would be lost with them.
func (w *Worker) Settle() {
	// The bound ends the loop under a flood; the CQ holds no more than this.
	for left := w.receiveCQ.Granted().Size; left > 0; {
		polled := w.pollReceives()
		if polled == 0 {
			return
		}
		left -= polled
	}
}

func (w *Worker) pollReceives() int {
	if w.fault != nil {
		return 0
	}
	n, err := w.receiveCQ.Poll(w.completions[:])
	w.check("poll", err)
	if w.streak += n; n < BatchSize/2 {
		w.streak = 0
	}
	var (
		qpn      ib.QPN
		receiver Receiver
	)
	for i := range w.completions[:n] {
		completion := &w.completions[i]
		buffer := w.receiveBuffer(completion.ID)
		buffer.Retain()
		w.rings[completion.ID>>32].taken++
		if completion.QPN != qpn {
			qpn, receiver = completion.QPN, w.receivers[completion.QPN]
			if receiver != nil && !slices.Contains(w.unflushed, receiver) {
				w.unflushed = append(w.unflushed, receiver)
			}
		}
		if receiver != nil {
			receiver.Receive(completion, buffer)
		}
	}
	for _, receiver := range w.unflushed {
		receiver.Flush()
	}
	clear(w.unflushed)
	w.unflushed = w.unflushed[:0]
	for i := range w.completions[:n] {
		w.receiveBuffer(w.completions[i].ID).Release()
	}
	for _, ring := range w.rings {
		w.check("refill", ring.refill(w.mr, w.Usage.Inbound, w.now))
	}
	return n
}

func (w *Worker) receiveBuffer(id hermon.WorkID) *Buffer { return &w.rings[id>>32].all[uint32(id)] }
