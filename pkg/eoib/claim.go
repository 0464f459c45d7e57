package eoib

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"sync"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ether"
)

// rivalPeriod is how often a rival is asked whether it still has an address.
const rivalPeriod = time.Second

// A ConflictError says that another station of the vHub or its Ethernet uses an address.
type ConflictError struct {
	Addr   netip.Addr `json:"ip"`
	Holder ether.MAC  `json:"holder"`
}

func (e *ConflictError) Error() string {
	return fmt.Sprintf("%s is in use on the vHub by %s: give each node and host addresses of its own", e.Addr, e.Holder)
}

// claims holds this node's addresses. Workers take its lock, so its holder never waits.
type claims struct {
	mu      sync.Mutex
	held    map[netip.Addr]*holding
	checkAt time.Time
}

type holding struct {
	pod       ether.MAC     // zero until assigned
	contested chan struct{} // nil unless it is being probed for
	rival     ether.MAC
	rivalSeen time.Time
	// challenged says that somebody has probed for an address that no pod answers for.
	challenged bool
}

func (h *holding) hasRival() bool { return time.Since(h.rivalSeen) < silenceLimit(rivalPeriod) }

func (c *claims) init() { c.held = make(map[netip.Addr]*holding) }

// with calls f for an address, which is held from now on.
func (c *claims) with(addr netip.Addr, f func(*holding)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held[addr] == nil {
		c.held[addr] = &holding{}
	}
	f(c.held[addr])
}

func (c *claims) forget(pod ether.MAC) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.held, func(_ netip.Addr, h *holding) bool { return h.pod == pod })
}

// Claim makes sure that no other station uses addr, by probing for window, and defends
// it from then on. If it fails, the instance does not hold addr.
func (in *Instance) Claim(ctx context.Context, addr netip.Addr, window time.Duration) (err error) {
	if err := in.Health(); err != nil && window > 0 {
		return fmt.Errorf("cannot check that %s is free: %w", addr, err)
	}
	contested := make(chan struct{}, 1)
	in.claims.with(addr, func(h *holding) { h.contested = contested })
	// Twice, in case one is lost.
	for _, wait := range []time.Duration{window / 4, window - window/4} {
		if err != nil || wait == 0 {
			continue
		}
		in.change(func() { in.say(use{addr, in.nodeMAC, true}) })
		select {
		case <-contested:
		case <-time.After(wait):
		case <-ctx.Done():
			in.Release(addr)
			return ctx.Err()
		}
		err = in.Conflict(addr)
	}
	if err != nil {
		in.Release(addr)
	} else {
		in.Defend(addr)
	}
	return err
}

// Defend holds an address without probing for it.
func (in *Instance) Defend(addr netip.Addr) {
	in.claims.with(addr, func(h *holding) { h.contested = nil })
}

// Assign leaves the answering for addr to a vNIC, and announces it.
func (in *Instance) Assign(addr netip.Addr, pod ether.MAC) {
	in.change(func() {
		in.claims.with(addr, func(h *holding) { h.pod = pod })
		if v := in.vnics[pod]; v != nil {
			v.announced = false
		}
	})
}

// Release gives an address up.
func (in *Instance) Release(addr netip.Addr) {
	in.claims.mu.Lock()
	defer in.claims.mu.Unlock()
	delete(in.claims.held, addr)
}

// Conflict returns a [*ConflictError] while another station uses an address of ours.
func (in *Instance) Conflict(addr netip.Addr) error {
	in.claims.mu.Lock()
	defer in.claims.mu.Unlock()
	if h := in.claims.held[addr]; h != nil && h.hasRival() {
		return &ConflictError{addr, h.rival}
	}
	return nil
}

// noteUse runs on a worker.
func (in *Instance) noteUse(u use) {
	in.claims.mu.Lock()
	defer in.claims.mu.Unlock()
	switch h := in.claims.held[u.addr]; {
	case h == nil:
	case !u.probing || h.contested != nil: // of two that probe at once, neither gets it
		h.rival, h.rivalSeen = u.by, time.Now()
		datapath.Nudge(h.contested)
	case h.pod == ether.MAC{}:
		h.challenged, in.claims.checkAt = true, time.Time{}
		datapath.Nudge(in.wake)
	}
}

// The methods below need the station's lock.

func (in *Instance) say(u use) {
	if in.hub != nil {
		in.tellHub(in.hub.data, u.frame())
	}
}

// recheckRivals answers challenges, and keeps asking rivals, so that a conflict is
// reported for as long as it lasts.
func (in *Instance) recheckRivals(now time.Time) {
	var uses []use
	c := &in.claims
	c.mu.Lock()
	if !now.Before(c.checkAt) {
		c.checkAt = now.Add(rivalPeriod)
		for addr, h := range c.held {
			if h.challenged || h.hasRival() && h.pod != (ether.MAC{}) {
				uses, h.challenged = append(uses, use{addr, in.nodeMAC, !h.challenged}), false
			}
		}
	}
	c.mu.Unlock()
	for _, u := range uses {
		in.say(u)
	}
}

// announce replaces what neighbours remember of a pod's addresses from their last holder.
func (in *Instance) announce(pod ether.MAC) {
	var uses []use
	in.claims.mu.Lock()
	for addr, h := range in.claims.held {
		if h.pod == pod {
			uses = append(uses, use{addr: addr, by: pod})
		}
	}
	in.claims.mu.Unlock()
	for _, u := range uses {
		in.say(u)
		in.tellUplink(u.frame())
	}
}
