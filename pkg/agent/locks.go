package agent

import (
	"context"
	"sync"
)

// locks is one mutex per key. A key that nobody holds takes no memory.
type locks[K comparable] struct {
	mu   sync.Mutex
	held map[K]chan struct{}
}

func (l *locks[K]) lock(ctx context.Context, key K) (unlock func(), err error) {
	for {
		released, taken := l.try(key)
		if taken {
			return func() { l.unlock(key) }, nil
		}
		select {
		case <-released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// wait is lock for cleaning up, which no deadline may cut short.
func (l *locks[K]) wait(key K) (unlock func()) {
	unlock, _ = l.lock(context.Background(), key)
	return unlock
}

func (l *locks[K]) try(key K) (released <-chan struct{}, taken bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if released, held := l.held[key]; held {
		return released, false
	}
	if l.held == nil {
		l.held = make(map[K]chan struct{})
	}
	l.held[key] = make(chan struct{})
	return nil, true
}

func (l *locks[K]) unlock(key K) {
	l.mu.Lock()
	defer l.mu.Unlock()
	close(l.held[key])
	delete(l.held, key)
}
