package soft

import (
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

// A receiveQueue belongs to one queue pair, or is shared.
type receiveQueue struct {
	domain     *domain
	shared     bool
	entries    []hermon.Receive
	head, tail int
	held       int // slots whose completion has not been polled
}

func (pd *domain) CreateSRQ(depth int) (hermon.SRQDriver, int, error) {
	d := pd.device
	if err := d.enter(); err != nil {
		return nil, 0, err
	}
	defer d.mu.Unlock()
	depth = roundUp(depth)
	if err := d.pin(depth * queueEntrySize); err != nil {
		return nil, 0, err
	}
	return &receiveQueue{domain: pd, shared: true, entries: make([]hermon.Receive, depth)}, depth, nil
}

func (rq *receiveQueue) isEmpty() bool { return rq.head == rq.tail }

func (rq *receiveQueue) take() hermon.Receive {
	rq.head++
	return rq.entries[(rq.head-1)&(len(rq.entries)-1)]
}

// putBack undoes the last take.
func (rq *receiveQueue) putBack() { rq.head-- }

func (rq *receiveQueue) post(batch []hermon.Receive) (int, error) {
	if rq.isEmpty() {
		rq.domain.device.catchUp()
	}
	n := min(len(batch), len(rq.entries)-rq.held)
	for i, request := range batch[:n] {
		rq.entries[(rq.tail+i)&(len(rq.entries)-1)] = request
	}
	rq.tail += n
	rq.held += n
	return n, overflow(n, len(batch))
}

func overflow(posted, offered int) error {
	if posted < offered {
		return unix.ENOMEM
	}
	return nil
}

func (rq *receiveQueue) PostReceive(batch []hermon.Receive) (int, error) {
	d := rq.domain.device
	if err := d.enter(); err != nil {
		return 0, err
	}
	defer d.mu.Unlock()
	return rq.post(batch)
}

func (rq *receiveQueue) Close() error {
	d := rq.domain.device
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unpin(len(rq.entries) * queueEntrySize)
	return nil
}

func (q *queuePair) PostReceive(batch []hermon.Receive) (int, error) {
	if err := q.device.enter(); err != nil {
		return 0, err
	}
	defer q.device.mu.Unlock()
	n, err := q.receives.post(batch)
	if q.attr.State == hermon.StateError {
		q.flushReceives()
	}
	return n, err
}

func (q *queuePair) flushReceives() {
	for !q.receives.isEmpty() {
		q.receiveCQ.push(completion{qp: q, ID: q.receives.take().ID, Status: hermon.StatusFlushed, QPN: q.number})
	}
}
