package wire

import "sync"

// A Queue passes items to one reader without ever blocking a writer. Unlike a
// channel, it takes no memory while empty.
type Queue[T any] struct {
	mu      sync.Mutex
	changed sync.Cond
	items   []T
	closed  bool
}

// Push adds an item, unless the queue is closed or holds limit items already.
func (q *Queue[T]) Push(item T, limit int) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed || len(q.items) >= limit {
		return false
	}
	q.items = append(q.items, item)
	q.changed.Signal()
	return true
}

// Pop waits for an item. It returns false once the queue is closed and empty.
func (q *Queue[T]) Pop() (item T, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.changed.L = &q.mu
	for len(q.items) == 0 {
		if q.closed {
			return item, false
		}
		q.changed.Wait()
	}
	item, q.items[0] = q.items[0], item
	q.items = q.items[1:]
	return item, true
}

// Close refuses further items.
func (q *Queue[T]) Close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.changed.Broadcast()
}
