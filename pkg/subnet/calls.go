package subnet

import "sync"

// A callQueue runs users' callbacks in order, on a goroutine that holds no lock
// of ours or of theirs and exists only while there are any.
type callQueue struct {
	running sync.WaitGroup

	mu      sync.Mutex
	pending []func()
	busy    bool
	closed  bool
}

func (q *callQueue) add(call func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return
	}
	q.pending = append(q.pending, call)
	if !q.busy {
		q.busy = true
		q.running.Go(q.run)
	}
}

func (q *callQueue) run() {
	for {
		q.mu.Lock()
		calls := q.pending
		q.pending, q.busy = nil, len(calls) > 0
		q.mu.Unlock()
		if len(calls) == 0 {
			return
		}
		for _, call := range calls {
			call()
		}
	}
}

// close returns once the last callback has.
func (q *callQueue) close() {
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	q.running.Wait()
}
