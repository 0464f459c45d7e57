package partition

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
	"github.com/ib-cni/ib-cni/pkg/subnet"
	"github.com/ib-cni/ib-cni/pkg/uplink"
)

// In an upgrade two managers, in two processes, have the same partitions open:
//
//	old                      new
//	Hold ──────────────────▶ Expect, Adopt, Prepare
//	Pause, one by one ─────▶ Resume
//	Abandon, Close ────────▶ Proceed
//
// Both are held meanwhile: they carry packets, but follow no change of a link, let
// no pod take an address and send the subnet manager no Delete. If the new one
// fails, it calls Close and the old one Recover.

// prepareLimit bounds the wait for paths and groups, some of which may never come.
const prepareLimit = 2 * time.Second

// awaitLimit keeps a partition whose subnet manager is silent from holding up the
// calls that do not need it.
const awaitLimit = 2 * time.Second

// A Legacy is what a running instance passes to its successor.
type Legacy struct {
	Key Key `json:"key"`
	// Healthy obliges the successor to reach the fabric too.
	Healthy     bool              `json:"healthy"`
	Inheritance ipoib.Inheritance `json:"inheritance"`
	// Sockets are the uplink's descriptors.
	Sockets []int `json:"-"`
}

// tenure is a partition's part in a handover.
type tenure struct {
	// turn is full while somebody may start or stop the instance.
	turn chan struct{}
	// tried is closed once there is an instance, or a reason why not.
	tried    chan struct{}
	markOnce sync.Once
	// These belong to whoever has the turn.
	sockets     *uplink.Group
	inheritance *ipoib.Inheritance
	paused      bool

	held bool // guarded by Partition.mu; the handover has the turn
}

func (t *tenure) begin(held bool) {
	t.turn, t.tried = make(chan struct{}, 1), make(chan struct{})
	if t.held = held; held {
		t.turn <- struct{}{}
	}
}

func (t *tenure) takeTurn(ctx context.Context) error {
	select {
	case t.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t *tenure) markTried() { t.markOnce.Do(func() { close(t.tried) }) }

// tendInTurn is tend for the supervisor.
func (p *Partition) tendInTurn() error {
	defer p.markTried()
	if err := p.takeTurn(p.ctx); err != nil {
		return err
	}
	defer func() { <-p.turn }()
	ctx, cancel := context.WithTimeout(p.ctx, startTimeout)
	defer cancel()
	return p.tend(ctx)
}

// AwaitInstances returns when every partition has an instance or knows why not, or
// after awaitLimit.
func (m *Manager) AwaitInstances() {
	limit := time.After(awaitLimit)
	for _, p := range m.all() {
		select {
		case <-p.tried:
		case <-limit:
			return
		}
	}
}

// each visits all partitions at once, since most steps wait for the kernel.
func (m *Manager) each(visit func(*Partition) error) error {
	var group errgroup.Group
	for _, p := range m.all() {
		group.Go(func() error {
			if err := visit(p); err != nil {
				return fmt.Errorf("partition %s: %w", p.key, err)
			}
			return nil
		})
	}
	return group.Wait()
}

// Hold begins to hand over. The caller makes no other call that changes anything
// until Recover, which must follow an error too. The sockets stay the manager's.
func (m *Manager) Hold(ctx context.Context) (legacies []Legacy, err error) {
	m.switchGateways(func(g *gateways) { g.held = true })
	if err := m.each(func(p *Partition) error { return p.hold(ctx) }); err != nil {
		return nil, err
	}
	m.engines.share(true)
	for _, p := range m.all() {
		if in := p.currentInstance(); in != nil {
			legacies = append(legacies, Legacy{Key: p.key, Healthy: in.Health() == nil, Inheritance: in.Bequeath(), Sockets: p.sockets.FDs()})
		}
	}
	return legacies, nil
}

func (p *Partition) hold(ctx context.Context) error {
	if err := p.takeTurn(ctx); err != nil {
		return err
	}
	p.mu.Lock()
	p.held = true
	claims := p.bridged.claims
	p.bridged.claims = nil
	p.mu.Unlock()
	err := claims.Unwind() // the kernel reports to one listener only
	if p.ethernet {
		// A MAC logs in from one queue pair, so EoIB ends here and starts afresh at Proceed.
		err = errors.Join(err, p.stop(fmt.Errorf("%w: another agent is taking over", ErrTryLater)))
	}
	return err
}

func (p *Partition) currentInstance() *ipoib.Instance {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.asIPoIB()
}

// Expect has the partitions that are adopted from now on start out held.
func (m *Manager) Expect() { m.engines.share(true) }

// Prepare starts the instances, paused, and takes ownership of the sockets.
func (m *Manager) Prepare(ctx context.Context, legacies []Legacy) error {
	var group errgroup.Group
	for _, legacy := range legacies {
		group.Go(func() error {
			if err := m.prepare(ctx, legacy); err != nil && legacy.Healthy {
				return fmt.Errorf("partition %s: %w", legacy.Key, err)
			}
			return nil // the supervisor tries again
		})
	}
	return group.Wait()
}

func (m *Manager) prepare(ctx context.Context, legacy Legacy) error {
	sockets, err := uplink.Inherit(legacy.Sockets)
	if err != nil {
		return err
	}
	p := m.find(legacy.Key)
	if p == nil {
		return sockets.Close()
	}
	p.sockets, p.inheritance = sockets, &legacy.Inheritance
	err = p.start(ctx)
	if p.inheritance = nil; err != nil {
		return errors.Join(err, p.closeSockets())
	}
	ctx, cancel := context.WithTimeout(ctx, prepareLimit)
	defer cancel()
	p.currentInstance().Prepare(ctx)
	return nil
}

// openSockets gives the partition a socket for each worker, unless it has inherited
// some, however many.
func (p *Partition) openSockets(workers int) (uplinks []ipoib.Uplink, err error) {
	if p.sockets == nil {
		err = p.bridge.Do(func() (err error) {
			p.sockets, err = uplink.Open(p.bridge.fabric, workers)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	p.sockets.UsePorts(&p.ports, p.bridge.Do)
	for _, socket := range p.sockets.Sockets {
		uplinks = append(uplinks, socket)
	}
	return uplinks, nil
}

func (p *Partition) closeSockets() error {
	sockets := p.sockets
	if p.sockets = nil; sockets == nil {
		return nil
	}
	return sockets.Close()
}

// Pause leaves a held partition's frames to the other process.
func (m *Manager) Pause(key Key) {
	if p := m.find(key); p != nil && p.sockets != nil {
		p.currentInstance().Pause()
		p.paused = true
	}
}

// Resume has a prepared partition carry frames. The other process has paused it.
func (m *Manager) Resume(key Key) error {
	if p := m.find(key); p != nil && p.sockets != nil {
		return p.currentInstance().Resume()
	}
	return nil
}

// Abandon leaves the multicast memberships to the successor for good.
func (m *Manager) Abandon() { m.engines.each((*subnet.Subnet).Abandon) }

// Proceed ends the hold, and catches up with what happened during it.
func (m *Manager) Proceed() {
	m.engines.share(false)
	m.switchGateways(func(g *gateways) { g.held = false })
	for _, p := range m.all() {
		p.proceed()
	}
}

func (p *Partition) proceed() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.held {
		return
	}
	p.held = false
	<-p.turn
	p.nudge()
	for _, s := range p.sides() {
		if err := s.removeStrays(); err != nil {
			p.log.WithError(err).Warn("Cannot remove a link that has no record")
		}
	}
	for _, pod := range p.pods {
		p.reviewSoon(pod)
	}
}

// Recover takes back what a successor that failed had been given.
func (m *Manager) Recover() error {
	defer m.Proceed()
	return m.each((*Partition).recover)
}

func (p *Partition) recover() error {
	p.mu.Lock()
	held := p.held
	p.mu.Unlock()
	if !held {
		return nil
	}
	var faults []error
	if p.paused {
		p.paused = false
		if err := p.resumeAfresh(); err != nil {
			faults = append(faults, err, p.stop(tryLater(err))) // for the supervisor to start again
		}
	}
	// The successor has put its own release's rules in place.
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.sides() {
		ports := make(map[int]filter.Port)
		for _, pod := range s.pods {
			ports[pod.index()] = pod.permit()
		}
		faults = append(faults, s.filter.Install(ports))
	}
	return errors.Join(faults...)
}

// resumeAfresh does not go back to the sockets that the successor has had: it may
// have died half way through a read, or be stopped and read again.
func (p *Partition) resumeAfresh() error {
	shared := p.sockets
	p.sockets = nil
	uplinks, err := p.openSockets(len(shared.Sockets))
	if err != nil {
		p.sockets = shared
		return err
	}
	p.sockets.Supersede(shared)
	in := p.currentInstance()
	in.ReplaceUplinks(uplinks)
	return errors.Join(in.Resume(), shared.Close())
}

// share tells the subnet clients, and those to come, whether another process has
// the same memberships.
func (e *engines) share(shared bool) {
	e.mu.Lock()
	e.shared.Store(shared)
	e.mu.Unlock()
	e.each(func(s *subnet.Subnet) { s.Share(shared) })
}

func (e *engines) each(visit func(*subnet.Subnet)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, engine := range e.byPort {
		visit(engine.Subnet)
	}
}
