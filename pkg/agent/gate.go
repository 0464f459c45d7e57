package agent

import (
	"context"
	"sync"
)

// A gate lets any number of changes through, until a handover shuts it. The zero
// value is open.
type gate struct {
	mu      sync.Mutex
	inside  int
	opened  chan struct{} // nil unless the gate is shut
	emptied chan struct{}
}

// enter waits while the gate is shut. It returns nil if ctx ends first.
func (g *gate) enter(ctx context.Context) (leave func()) {
	for ctx.Err() == nil {
		g.mu.Lock()
		opened := g.opened
		if opened == nil {
			g.inside++
			g.mu.Unlock()
			return sync.OnceFunc(g.leave)
		}
		g.mu.Unlock()
		select {
		case <-opened:
		case <-ctx.Done():
		}
	}
	return nil
}

func (g *gate) leave() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.inside--; g.inside == 0 && g.opened != nil {
		close(g.emptied)
	}
}

// shut returns a channel that is closed once everybody has left.
func (g *gate) shut() <-chan struct{} {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.opened, g.emptied = make(chan struct{}), make(chan struct{})
	if g.inside == 0 {
		close(g.emptied)
	}
	return g.emptied
}

func (g *gate) open() {
	g.mu.Lock()
	defer g.mu.Unlock()
	close(g.opened)
	g.opened = nil
}

// change is background for work on records or links. It waits out a handover, and
// is dropped if that succeeds: the successor has seen the same cause.
func (a *Agent) change(work func()) {
	a.background(func() {
		if leave := a.gate.enter(a.ctx); leave != nil {
			defer leave()
			work()
		}
	})
}
