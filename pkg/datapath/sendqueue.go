package datapath

import (
	"errors"
	"math/bits"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// postBatch is how many requests go to the card in one call, and share one
// completion.
const postBatch = 64

// A Part is some of a message, and the send buffer in which it lies.
type Part struct {
	Bytes  []byte
	Buffer *Buffer
}

// A Target is where a datagram goes. Connections use the zero value.
type Target struct {
	AH   *hermon.AH
	QPN  ib.QPN
	QKey ib.QKey
}

// A SendQueue batches the sends of a queue pair and keeps their buffers until
// the card is done with them.
type SendQueue struct {
	// Failed is told, by mail, of the first failure.
	Failed func(error)
	// Resumed is told, by mail, when sends complete after AwaitRoom gave up.
	Resumed func()
	// Lost counts the packets whose requests failed or were never completed.
	Lost uint64
	// Proven is set once a request has succeeded.
	Proven bool

	worker *Worker
	qp     *hermon.QP
	serial uint32 // unlike a QPN, never reused while its completions may be about
	depth  int

	// Requests are numbered as they are added; those below done are over.
	added, done uint32
	batch       []hermon.Send
	lent        []loan
	afterwards  []afterward

	// Room was refused, or waited for in vain, and no request has completed since.
	refused, stalled bool
	failing          bool
}

// A loan is what a request holds until it is over.
type loan struct {
	buffers [2]*Buffer
	packets uint64 // those that end in it
}

type afterward struct {
	request uint32
	task    func()
}

// NewSendQueue starts sending on a queue pair made from [Worker.QPConfig].
func (w *Worker) NewSendQueue(qp *hermon.QP, depth int) *SendQueue {
	w.lastQueue++
	q := &SendQueue{worker: w, qp: qp, serial: w.lastQueue, depth: depth, lent: make([]loan, 1<<bits.Len(uint(depth-1)))}
	w.queues[q.serial] = q
	return q
}

// Outstanding returns the number of requests that have not completed.
func (q *SendQueue) Outstanding() int { return int(q.added - q.done) }

// Completed returns a number that changes whenever requests complete.
func (q *SendQueue) Completed() uint32 { return q.done }

// IsStalled reports whether a wait for room was in vain, and nothing has completed since.
func (q *SendQueue) IsStalled() bool { return q.stalled }

// AwaitRoom reports whether n requests may be added. It waits for that at most
// once, for patience, until the queue has moved again. While buffers like
// greedyFor are scarce, only an empty queue has room.
func (q *SendQueue) AwaitRoom(n int, greedyFor *Buffer, patience time.Duration) bool {
	hasRoom := func() bool {
		held := q.Outstanding()
		return held+n <= q.depth && q.worker.outstanding+n <= maxSends && (held == 0 || greedyFor == nil || !greedyFor.Scarce())
	}
	if hasRoom() {
		return true
	}
	if !q.stalled && patience > 0 && q.worker.await(patience, hasRoom) {
		return true
	}
	q.refused, q.stalled = true, q.stalled || patience > 0
	return false
}

// Add queues a message, for which there must be room, and retains its buffers.
// The worker posts it at the end of the batch at the latest.
func (q *SendQueue) Add(to Target, head, body Part) {
	w := q.worker
	if len(q.batch) == postBatch {
		q.Post()
	} else if len(q.batch) == 0 {
		w.unposted = append(w.unposted, q)
	}
	q.batch = append(q.batch, hermon.Send{
		ID:    hermon.WorkID(q.serial)<<32 | hermon.WorkID(q.added),
		Parts: [2]hermon.Span{w.mr.Span(head.Bytes), w.mr.Span(body.Bytes)},
		AH:    to.AH, QPN: to.QPN, QKey: to.QKey,
	})
	*q.loan(q.added) = loan{[2]*Buffer{head.Buffer, body.Buffer}, 1}
	head.Buffer.Retain()
	if body.Buffer != nil {
		body.Buffer.Retain()
	}
	q.added++
	w.outstanding++
}

// AddSplit is Add for a packet that takes as many messages of a connection as it needs.
func (q *SendQueue) AddSplit(packet Part) {
	for ; len(packet.Bytes) > MessageSize; packet.Bytes = packet.Bytes[MessageSize:] {
		q.Add(Target{}, Part{packet.Bytes[:MessageSize], packet.Buffer}, Part{})
		q.loan(q.added - 1).packets = 0
	}
	q.Add(Target{}, packet, Part{})
}

// Append copies a packet to the end of the last message, and reports whether it
// could: that message must be unposted, in one part that starts its buffer, and
// stay within limit.
func (q *SendQueue) Append(data []byte, limit int) bool {
	if len(q.batch) == 0 {
		return false
	}
	last, buffer := &q.batch[len(q.batch)-1], q.loan(q.added - 1).buffers[0]
	length := int(last.Parts[0].Length)
	if last.Parts[1].Length != 0 || last.Parts[0].Addr != q.worker.mr.Span(buffer.Bytes).Addr || length+len(data) > min(limit, len(buffer.Bytes)) {
		return false
	}
	last.Parts[0].Length += uint32(copy(buffer.Bytes[length:], data))
	q.loan(q.added-1).packets++
	return true
}

// AfterSends mails task once everything added so far is over.
func (q *SendQueue) AfterSends(task func()) {
	q.afterwards = append(q.afterwards, afterward{q.added, task})
	q.complete(q.done)
}

// abandon forgets what is outstanding. The queue pair must be in RESET or gone.
func (q *SendQueue) abandon() {
	q.batch, q.failing = q.batch[:0], false
	for request := q.done; request != q.added; request++ {
		q.Lost += q.loan(request).packets
	}
	q.complete(q.added)
}

// Close abandons the queue for good.
func (q *SendQueue) Close() {
	q.abandon()
	delete(q.worker.queues, q.serial)
}

func (q *SendQueue) loan(request uint32) *loan { return &q.lent[int(request)&(len(q.lent)-1)] }

// Post hands the card what has been added, ahead of the end of the batch.
func (q *SendQueue) Post() {
	if len(q.batch) == 0 {
		return
	}
	q.batch[len(q.batch)-1].Signaled = true
	posted, err := q.qp.PostSend(q.batch)
	for range q.batch[posted:] {
		q.added--
		q.Lost += q.loan(q.added).packets
		q.repay(q.added)
	}
	q.batch = q.batch[:0]
	if err != nil {
		q.fail(err)
	}
}

func (q *SendQueue) repay(request uint32) {
	for _, buffer := range q.loan(request).buffers {
		if buffer != nil {
			buffer.Release()
		}
	}
	q.worker.outstanding--
}

// complete ends the requests below upTo. A queue completes in order.
func (q *SendQueue) complete(upTo uint32) {
	if q.refused && upTo != q.done {
		q.refused, q.stalled = false, false
		if q.Resumed != nil {
			q.worker.Do(q.Resumed)
		}
	}
	for ; q.done != upTo; q.done++ {
		q.repay(q.done)
	}
	for len(q.afterwards) > 0 && (int32(q.afterwards[0].request-q.done) <= 0 || q.done == q.added) {
		q.worker.Do(q.afterwards[0].task)
		q.afterwards = q.afterwards[1:]
	}
}

func (q *SendQueue) fail(err error) {
	if !q.failing {
		q.failing = true
		q.worker.Do(func() { q.Failed(err) })
	}
}

func (w *Worker) postSends() {
	for _, q := range w.unposted {
		q.Post()
	}
	clear(w.unposted)
	w.unposted = w.unposted[:0]
}

func (w *Worker) pollSends() int {
	if w.outstanding == 0 || w.fault != nil {
		return 0
	}
	n, err := w.sendCQ.Poll(w.completions[:])
	w.check("poll", err)
	for _, completion := range w.completions[:n] {
		q, request := w.queues[uint32(completion.ID>>32)], uint32(completion.ID)
		if q == nil || request-q.done >= q.added-q.done {
			continue // abandoned already
		}
		if completion.Status != hermon.StatusSuccess {
			q.Lost += q.loan(request).packets
			q.fail(errors.New(completion.Status.String()))
		} else {
			q.Proven = true
		}
		q.complete(request + 1)
	}
	return n
}
