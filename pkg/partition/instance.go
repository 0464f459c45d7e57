package partition

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

const (
	// No event tells of a new card, so its return is polled for.
	firstRetry = 200 * time.Millisecond
	// With a card, whose events cut the pause short, each failure doubles it.
	lastRetry    = 4 * time.Second
	startTimeout = 30 * time.Second
)

// supervise keeps an instance running whenever the port allows one.
func (p *Partition) supervise() {
	pause := firstRetry
	var last string
	for {
		err := p.tendInTurn()
		if p.ctx.Err() != nil {
			return
		}
		var retry <-chan time.Time
		if err == nil || p.port == nil {
			pause = firstRetry
		}
		if err == nil {
			last = ""
		} else {
			retry, pause = time.After(pause), min(2*pause, lastRetry)
			if err.Error() != last {
				last = err.Error()
				p.log.WithError(err).Warn("The partition cannot reach the fabric")
			}
		}
		p.manager.config.OnChange(p.key)
		select {
		case <-p.ctx.Done():
			return
		case <-p.wake:
		case <-retry:
		}
	}
}

func (p *Partition) nudge() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// tend brings the instance and the pods' isolation in line with the port, and makes
// the node's link again if somebody has deleted it.
func (p *Partition) tend(ctx context.Context) error {
	if p.port != nil && p.port.Device().Failed() {
		reason := fmt.Errorf("%w: the card of port %s has failed or was removed", ErrTryLater, p.port)
		p.log.WithError(errors.Join(reason, p.stop(reason))).Warn("Closed the instance; pods keep their interfaces")
	}
	if len(p.running) == 0 {
		if err := p.start(ctx); err != nil {
			p.mu.Lock()
			p.problem = err
			p.noteOutage(true)
			p.mu.Unlock()
			return err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.router != nil && p.router.stale {
		return p.setRouter(p.router.Router)
	}
	if err := p.isolate(); err != nil {
		return err
	}
	// Not when adopting: a predecessor may be listening still, until it is quite dead.
	for _, pod := range p.pods {
		if err := p.watchClaims(pod); err != nil {
			return err
		}
	}
	return nil
}

// isolate needs p.mu. With no instance, the last word on membership stands.
func (p *Partition) isolate() error {
	limited := p.bridged.filter.IsIsolated()
	if p.instance != nil {
		limited = p.instance.Limited()
	}
	var faults []error
	for _, side := range p.sides() {
		faults = append(faults, side.filter.Isolate(limited))
	}
	return errors.Join(faults...)
}

func (p *Partition) holdPort() error {
	port, err := p.manager.holdPort(p.key)
	if err != nil {
		return err
	}
	p.port = port
	p.holding.Push(func() error { return p.manager.config.Registry.Release(port.Device()) })
	events := port.Subscribe(func(event hermon.Event) {
		if event.QPN == 0 {
			p.nudge()
		}
	})
	p.holding.Push(func() error { events.Close(); return nil })
	if port.Device().Failed() { // before we listened
		p.nudge()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.portName = port.String()
	return nil
}

func (p *Partition) start(ctx context.Context) (err error) {
	if p.port == nil {
		if err := p.holdPort(); err != nil {
			return err
		}
	}
	port := p.port
	if err := usable(port, p.key.PKey); err != nil {
		return err
	}
	defer p.running.UnwindOnError(&err)
	engine, err := p.manager.engines.acquire(port)
	if err != nil {
		return err
	}
	p.running.Push(func() error { return p.manager.engines.release(port) })

	uplinks, err := p.openSockets(len(engine.Workers))
	if err != nil {
		return err
	}
	p.running.Push(p.closeSockets)
	// A start that fails must not wake the supervisor into the next one.
	instance, err := p.startInstance(ctx, engine, uplinks, func() {
		if p.started.Load() {
			p.nudge()
		}
	})
	if err != nil {
		return err
	}
	p.running.Push(instance.Close)
	p.started.Store(true)
	p.running.Push(func() error { p.started.Store(false); return nil })

	p.mu.Lock()
	p.instance = instance
	p.noteOutage(false)
	p.restoreAddresses()
	in, promiscuous := p.asIPoIB(), p.promiscuous
	p.mu.Unlock()
	if promiscuous && in != nil {
		if err := in.SetPromiscuous(true); err != nil {
			p.log.WithError(err).Warn("The instance is not promiscuous")
		}
	}
	return nil
}

// stop closes the instance and lets go of the card. The namespace stays.
func (p *Partition) stop(reason error) error {
	p.mu.Lock()
	p.instance, p.problem, p.portName = nil, reason, ""
	p.noteOutage(true)
	p.mu.Unlock()
	p.port = nil
	return errors.Join(p.running.Unwind(), p.holding.Unwind())
}
