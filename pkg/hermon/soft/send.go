package soft

import (
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A request is a send that has been posted.
type request struct {
	id       hermon.WorkID
	route    *hermon.Route
	due      time.Duration // when the fabric's delay lets it go
	parts    [2]wire.Extent
	qpn      ib.QPN
	qkey     ib.QKey
	psn, end ib.PSN
	status   hermon.Status // what is wrong with it, reported when its turn comes
	copies   uint16        // of a datagram, that still point at its buffer
	signaled bool
}

// A sendQueue has sent the requests from head to next, and not yet those up to tail.
type sendQueue struct {
	entries          []request
	head, next, tail int
	held             int // slots that no polled completion has freed
	silent           int // requests that succeeded since the last completion
}

func (sq *sendQueue) at(index int) *request { return &sq.entries[index&(len(sq.entries)-1)] }

func (q *queuePair) PostSend(batch []hermon.Send) (int, error) {
	d, sq := q.device, &q.sends
	if err := d.enter(); err != nil {
		return 0, err
	}
	defer d.mu.Unlock()
	d.reap()
	var due time.Duration
	if d.table != nil && d.table.Delay() > 0 {
		due = now() + d.table.Delay()
	}
	n := min(len(batch), len(sq.entries)-sq.held)
	for i := range n {
		q.enqueue(&batch[i], due)
	}
	if q.attr.State != hermon.StateRTS {
		q.flushSends()
	}
	d.schedule(q)
	d.watch(q)
	d.transmit()
	q.sendCQ.listen()
	return n, overflow(n, len(batch))
}

func (q *queuePair) enqueue(send *hermon.Send, due time.Duration) {
	r := q.sends.at(q.sends.tail)
	q.sends.tail++
	q.sends.held++
	*r = request{id: send.ID, due: due, psn: q.attr.SendPSN, signaled: send.Signaled}
	if r.signaled {
		q.sendCQ.awaited++
	}
	length := 0
	for i, span := range send.Parts {
		_, offset, ok := q.domain.resolve(span)
		if !ok {
			r.status = hermon.StatusLocalProtection
		}
		r.parts[i] = wire.Extent{Offset: uint32(offset), Length: span.Length}
		length += int(span.Length)
	}
	limit, packets := wire.MaxDatagram, 1
	if q.kind == hermon.UD {
		r.route, r.qpn, r.qkey = &send.AH.Driver().(*addressHandle).route, send.QPN&ib.MulticastQPN, send.QKey
		if r.qkey.IsControlled() {
			r.qkey = q.attr.QKey
		}
	} else {
		r.route, r.qpn = &q.attr.Route, q.attr.RemoteQPN
		limit, packets = maxMessage, packetCount(length, q.attr.PathMTU)
	}
	if length > limit {
		r.status = hermon.StatusLocalLength
	}
	if q.failNextSend {
		r.status, q.failNextSend = hermon.StatusLocalOperation, false
	}
	r.end = (r.psn + ib.PSN(packets)) & ib.MaxPSN
	q.attr.SendPSN = r.end
}

// advance sends requests in order until one has to wait, and reports whether any does.
func (q *queuePair) advance() (waiting bool) {
	sq := &q.sends
	for sq.next < sq.tail {
		r := sq.at(sq.next)
		if r.status != hermon.StatusSuccess {
			if sq.head < sq.next {
				return true
			}
			q.failSend(r.status)
			break
		}
		if due := max(r.due, q.resumeAt); due != 0 && now() < due || !q.device.launch(q, sq.next) {
			return true
		}
		sq.next++
		q.resumeAt, q.furthest = 0, max(q.furthest, sq.next)
		if q.kind == hermon.UD {
			q.retireDatagrams()
		}
	}
	return false
}

// retireDatagrams completes, in order, the datagrams whose buffers nobody will read again.
func (q *queuePair) retireDatagrams() {
	for sq := &q.sends; sq.head < sq.next && sq.at(sq.head).copies == 0; {
		q.completeSend(hermon.StatusSuccess)
	}
}

// completeSend ends the oldest request.
func (q *queuePair) completeSend(status hermon.Status) {
	sq := &q.sends
	r := sq.at(sq.head)
	sq.head++
	sq.next = max(sq.next, sq.head)
	if r.signaled {
		q.sendCQ.awaited--
	} else if status == hermon.StatusSuccess {
		sq.silent++
		return
	}
	q.sendCQ.push(completion{qp: q, sends: sq.silent + 1, ID: r.id, Status: status, QPN: q.number})
	sq.silent = 0
}

// failSend ends the oldest request with an error, and the rest with it.
func (q *queuePair) failSend(status hermon.Status) {
	q.withdraw()
	q.completeSend(status)
	if q.kind == hermon.RC {
		q.enterError()
		return
	}
	q.attr.State = hermon.StateSQE
	q.flushSends()
}

func (q *queuePair) flushSends() {
	q.withdraw()
	for q.sends.head < q.sends.tail {
		q.completeSend(hermon.StatusFlushed)
	}
}
