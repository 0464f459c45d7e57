package ipoib

import (
	"context"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

const (
	locateLimit = 10 * time.Second
	// locateRetry is below the second after which pods repeat an ARP or ND question.
	locateRetry = 300 * time.Millisecond
)

// A locator is what tells a peer from a group as a destination.
type locator interface {
	// locate runs off the worker, never twice at once.
	locate(ctx context.Context) (hermon.Address, error)
	// located tells the outcome, and whether the way has changed.
	located(err error, moved bool)
	// undeliverable takes a packet for which there is no way.
	undeliverable(*packet)
	// release runs off the worker, after the last send and the last locate.
	release()
}

// A destination is somewhere to send datagrams. While a doubtful way is looked up
// again it stays in use, so that flows do not depend on the subnet manager.
type destination struct {
	locator
	address  LinkAddr
	ah       *hermon.AH // nil until located
	route    hermon.Route
	held     holdQueue
	lastUsed time.Duration
	retryAt  time.Duration

	trusted, locating, retired bool
}

func (l *lane) sendTo(d *destination, p *packet) {
	d.lastUsed = l.worker.Now()
	l.checkWay(d)
	switch {
	case d.ah != nil:
		l.sendDatagrams(d, p)
	case d.locating && !d.retired:
		l.hold(&d.held, p, maxHeldUnresolved)
	default:
		d.undeliverable(p)
	}
}

// checkWay starts to look a destination up, if that is needed and due.
func (l *lane) checkWay(d *destination) {
	if !d.trusted && !d.locating && !d.retired && l.worker.Now() >= d.retryAt {
		l.startLocating(d)
	}
}

func (l *lane) startLocating(d *destination) {
	// Trusted from now on, so that a doubt raised meanwhile is not lost.
	d.locating, d.trusted = true, true
	known, engine := d.route, l.in.engine
	l.offWorker(func() func() {
		ctx, cancel := context.WithTimeout(l.in.ctx, locateLimit)
		defer cancel()
		address, err := d.locate(ctx)
		var ah *hermon.AH
		route := engine.Port.Route(address)
		if err == nil && route != known {
			ah, err = engine.PD.CreateAH(route)
		}
		return func() { l.finishLocating(d, route, ah, err) }
	})
}

func (l *lane) finishLocating(d *destination, route hermon.Route, ah *hermon.AH, err error) {
	d.locating = false
	if d.retired {
		l.free(ah, d.release)
		return
	}
	moved := ah != nil && d.ah != nil
	if ah != nil {
		l.setWay(d, route, ah)
	}
	if err != nil {
		d.trusted, d.retryAt = false, l.worker.Now()+locateRetry
	}
	d.located(err, moved)
	l.replay(&d.held, func(p *packet) { l.sendTo(d, p) })
}

func (l *lane) setWay(d *destination, route hermon.Route, ah *hermon.AH) {
	if old := d.ah; old != nil {
		l.free(old, nil)
	}
	d.ah, d.route = ah, route
}

// retire ends a destination. Its handle and membership outlast its pending sends.
func (l *lane) retire(d *destination) {
	l.discard(&d.held, dropNoPath)
	if d.retired = true; d.locating {
		l.setWay(d, hermon.Route{}, nil)
		return
	}
	l.free(d.ah, d.release)
	d.ah = nil
}

func (l *lane) free(ah *hermon.AH, then func()) {
	free := func() {
		l.in.tasks.Go(func() {
			if ah != nil {
				_ = ah.Close() // fails only on a dead card
			}
			if then != nil {
				then()
			}
		})
	}
	if l.datagrams.Outstanding() == 0 {
		free()
	} else {
		l.datagrams.AfterSends(free)
	}
}

func (d *destination) doubt() { d.trusted, d.retryAt = false, 0 }

func (l *lane) doubtDestinations() {
	for _, p := range l.peers {
		p.doubt()
	}
	for _, g := range l.groups {
		g.doubt()
	}
}
