package subnet

import (
	"context"
	"math/rand/v2"
	"time"
)

// jitter varies d by a fifth either way, so that agents that started together do
// not ask together.
func jitter(d time.Duration) time.Duration { return d*4/5 + rand.N(d*2/5+1) }

// sleep waits for d or a signal on wake, which may be nil. It returns false if
// ctx ended first.
func sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-wake:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// offer sends unless the channel's buffer is full.
func offer[T any](c chan<- T, value T) {
	select {
	case c <- value:
	default:
	}
}

func signal(c chan<- struct{}) { offer(c, struct{}{}) }
