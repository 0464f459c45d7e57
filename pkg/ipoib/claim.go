package ipoib

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"
)

const (
	// A rival is asked this often whether it is still there, and forgotten after
	// conflictMemory without an answer.
	conflictInterval = time.Second
	conflictMemory   = 5 * conflictInterval / 2
)

// A ConflictError says that another host of the partition uses an address.
type ConflictError struct {
	Addr netip.Addr `json:"ip"`
	// Holder is zero in the GID if the host has not named its port.
	Holder LinkAddr `json:"holder"`
}

func (e *ConflictError) Error() string {
	return fmt.Sprintf("%s is in use on the partition by %s: give each node and host addresses of its own", e.Addr, e.Holder)
}

// Claim makes sure that no other host uses addr, by probing for window, and
// defends it from then on. If it fails, the instance does not hold addr.
func (in *Instance) Claim(ctx context.Context, addr netip.Addr, window time.Duration) (err error) {
	if err := in.Health(); err != nil && window > 0 {
		return fmt.Errorf("cannot check that %s is free: %w", addr, err)
	}
	h := &holding{tenure: tenureProbing, contested: make(chan struct{})}
	if held := in.addresses.holdUnlessHeld(addr, h); held != nil {
		if held.tenure == tenureLearned {
			return &ConflictError{Addr: addr, Holder: in.link.Load().address}
		}
		return in.Conflict(addr)
	}
	in.pinSolicitedNode(addr, +1)
	defer func() {
		if err != nil {
			in.Release(addr)
		}
	}()
	if window > 0 {
		if err := in.probe(ctx, addr, window, h.contested); err != nil {
			return err
		}
	}
	in.addresses.mu.Lock()
	defer in.addresses.mu.Unlock()
	if !h.rivalSeen.IsZero() {
		return &ConflictError{Addr: addr, Holder: h.rival}
	}
	h.tenure = max(h.tenure, tenureReserved)
	return nil
}

// probe asks twice, in case one is lost, and returns early if there is a rival.
func (in *Instance) probe(ctx context.Context, addr netip.Addr, window time.Duration, contested <-chan struct{}) error {
	if addr.Is6() { // a holder answers to all nodes, and a rival probes the address's group
		if err := in.awaitJoined(ctx, allNodes, solicitedNode(addr)); err != nil {
			return err
		}
	}
	for _, wait := range []time.Duration{window / 4, window - window/4} {
		in.sendProbe(addr)
		select {
		case <-contested:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(wait):
		}
	}
	return nil
}

func (in *Instance) sendProbe(addr netip.Addr) {
	l := in.lanes[0]
	l.do(func() {
		if addr.Is6() { // we have joined the group, whatever an earlier look-up found
			l.doubtAbsentGroup(in.mgidOf(solicitedNode(addr)))
		}
		l.ask(addr, unspecifiedLike(addr))
	})
}

// Defend holds an address without probing for it.
func (in *Instance) Defend(addr netip.Addr) {
	if in.addresses.holdUnlessHeld(addr, &holding{tenure: tenureReserved}) == nil {
		in.pinSolicitedNode(addr, +1)
	}
}

// Assign delivers packets for addr to a port of the bridge, and announces it.
func (in *Instance) Assign(addr netip.Addr, pod MAC) { in.assign(addr, pod, tenureAssigned) }

// AssignRouted delivers packets for addr to the router, and answers ARP and ND for it.
func (in *Instance) AssignRouted(addr netip.Addr, router MAC) { in.assign(addr, router, tenureRouted) }

func (in *Instance) assign(addr netip.Addr, pod MAC, tenure tenure) {
	t := &in.addresses
	t.mu.Lock()
	h := t.held[addr]
	// An address that comes unclaimed is an adopted one, which the pods know already.
	isNews := h != nil && h.pod != pod
	delays := announceDelays[:]
	if h == nil {
		delays = moveDelays
	}
	isNew := h == nil || h.tenure == tenureLearned
	if isNew {
		t.remove(addr)
		h = &holding{}
		t.held[addr] = h
	}
	h.tenure, h.pod = tenure, pod
	t.mu.Unlock()
	if isNew {
		in.pinSolicitedNode(addr, +1)
	}
	l := in.lanes[0]
	l.do(func() {
		if l.paused { // Resume announces them all
			return
		}
		l.announceRepeatedly([]netip.Addr{addr}, delays)
		if isNews && tenure == tenureAssigned {
			l.announceOnBridge(addr, pod, t.pods())
		}
	})
}

// Release gives an address up.
func (in *Instance) Release(addr netip.Addr) {
	in.addresses.mu.Lock()
	h := in.addresses.remove(addr)
	in.addresses.mu.Unlock()
	if h != nil && h.tenure != tenureLearned {
		in.pinSolicitedNode(addr, -1)
	}
	if l := in.lanes[0]; addr.Is6() {
		// The probe made us a sender to the group, which would keep its multicast LID for
		// sendGroupIdle. A subnet has few, and short-lived pods would use them all up.
		l.do(func() { l.forgetGroup(in.mgidOf(solicitedNode(addr))) })
	}
}

// Forget gives up a pod's addresses, allowance and multicast groups.
func (in *Instance) Forget(pod MAC) {
	t := &in.addresses
	var addrs []netip.Addr
	t.mu.RLock()
	for addr, h := range t.held {
		if h.pod == pod {
			addrs = append(addrs, addr)
		}
	}
	t.mu.RUnlock()
	for _, addr := range addrs {
		in.Release(addr)
	}
	in.Allow(pod, nil)
	in.forgetListener(pod)
	in.tellLanes(func(l *lane) { delete(l.budgets, pod) })
}

// Allow sets the further addresses that a pod may use. The instance learns them
// from the pod's ARP and ND, and lets them go when another host speaks for them.
func (in *Instance) Allow(pod MAC, prefixes []netip.Prefix) {
	t := &in.addresses
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.allowed[pod] != nil {
		for addr, h := range t.held {
			if h.tenure == tenureLearned && h.pod == pod {
				t.remove(addr)
			}
		}
		delete(t.allowed, pod)
	}
	if len(prefixes) > 0 {
		t.allowed[pod] = &allowance{prefixes: slices.Clone(prefixes)}
	}
}

// SetRouter names the port that takes packets for unknown addresses, if any.
func (in *Instance) SetRouter(router MAC) {
	in.addresses.mu.Lock()
	defer in.addresses.mu.Unlock()
	in.addresses.router = router
}

// ExpectNextHops names gateways that pods may know from before a restart. An IPv6
// address does not fit in the MAC that stands for it, so it must be told.
func (in *Instance) ExpectNextHops(gateways ...netip.Addr) {
	in.addresses.mu.Lock()
	defer in.addresses.mu.Unlock()
	for _, addr := range gateways {
		if addr.Is6() && len(in.addresses.nextHops) < maxNeighbours {
			in.addresses.nextHops[neighbourMAC(addr)] = addr
		}
	}
}

// Conflict returns a [*ConflictError] while another host uses an address of ours.
func (in *Instance) Conflict(addr netip.Addr) error {
	in.addresses.mu.RLock()
	defer in.addresses.mu.RUnlock()
	if h := in.addresses.held[addr]; h != nil && h.hasRival() {
		return &ConflictError{Addr: addr, Holder: h.rival}
	}
	return nil
}

func (h *holding) hasRival() bool { return time.Since(h.rivalSeen) < conflictMemory }

// watchConflict keeps asking a rival, so that the conflict is reported for as long
// as it lasts. It runs on a worker.
func (in *Instance) watchConflict(addr netip.Addr) {
	t := &in.addresses
	t.mu.Lock()
	defer t.mu.Unlock()
	h := t.held[addr]
	if h == nil || h.watched {
		return
	}
	h.watched = true
	in.log.Warn((&ConflictError{Addr: addr, Holder: h.rival}).Error())
	in.tasks.Go(func() {
		for sleep(in.ctx, conflictInterval) && in.Conflict(addr) != nil {
			in.sendProbe(addr)
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		h.watched = false
	})
}

// holdUnlessHeld returns a copy of the holding that was there, if any was.
func (t *addressTable) holdUnlessHeld(addr netip.Addr, h *holding) *holding {
	t.mu.Lock()
	defer t.mu.Unlock()
	if held := t.held[addr]; held != nil {
		return new(*held)
	}
	t.held[addr] = h
	return nil
}
