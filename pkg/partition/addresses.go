package partition

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"
)

// The partition keeps its own book of addresses, because an instance lasts only as
// long as its card. The unexported methods here need p.mu.

// Claim probes the fabric for window and then defends addr until Release. A holder
// on the fabric gives *ipoib.ConflictError, and a pod on this node ErrInUse.
func (p *Partition) Claim(ctx context.Context, addr netip.Addr, window time.Duration) error {
	p.mu.Lock()
	instance, wasHeld := p.instance, p.claims[addr]
	err := p.checkFree(addr)
	if problem := p.health(); err == nil && problem != nil {
		err = tryLater(problem)
	}
	if err == nil {
		p.claims[addr] = true // from now, so that a new instance defends it too
	}
	p.mu.Unlock()
	if err != nil {
		return err
	}
	if err = instance.Claim(ctx, addr, window); err != nil && !wasHeld {
		p.Release(addr)
	}
	return err
}

func (p *Partition) checkFree(addr netip.Addr) error {
	if pod := p.owners[addr]; pod != nil {
		return fmt.Errorf("address %s is %w by the pod behind link %s on this node", addr, ErrInUse, pod.Link)
	}
	return nil
}

// Defend holds addr without a probe.
func (p *Partition) Defend(addr netip.Addr) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.isAssigned(addr) {
		p.defend(addr)
	}
}

func (p *Partition) defend(addr netip.Addr) {
	p.claims[addr] = true
	if p.instance != nil {
		p.instance.Defend(addr)
	}
}

// Release gives up a claim. It leaves alone an address that a pod or the node has.
func (p *Partition) Release(addr netip.Addr) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.isAssigned(addr) {
		p.release(addr)
	}
}

func (p *Partition) release(addr netip.Addr) {
	delete(p.claims, addr)
	if p.instance != nil {
		p.instance.Release(addr)
	}
}

func (p *Partition) isAssigned(addr netip.Addr) bool {
	return p.owners[addr] != nil || p.router != nil && slices.Contains(p.router.addresses(), addr)
}

// Conflict returns an error if another host has used addr since it was claimed.
func (p *Partition) Conflict(addr netip.Addr) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.instance == nil {
		return nil
	}
	return p.instance.Conflict(addr)
}

// enrol reserves a pod's MAC and addresses.
func (p *Partition) enrol(pod *pod) {
	p.pods[pod.Link] = pod
	if !pod.Routed {
		for _, mac := range pod.macs() {
			p.macs[mac] = pod
		}
	}
	for _, addr := range pod.addresses() {
		p.owners[addr] = pod
	}
}

// strike undoes enrol and assign.
func (p *Partition) strike(pod *pod) {
	delete(p.pods, pod.Link)
	for _, addr := range append(pod.addresses(), pod.taking...) {
		delete(p.owners, addr)
		p.release(addr)
	}
	if !pod.Routed {
		for _, mac := range pod.macs() {
			p.forgetMAC(mac)
		}
	}
	p.forgetGuests(pod)
}

// assign has the instance deliver a pod's packets.
func (p *Partition) assign(pod *pod) {
	if p.instance == nil || pod.link == nil {
		return
	}
	if !pod.Routed && !pod.isGone() {
		for _, mac := range pod.macs() {
			p.ports.Set(mac, pod.index())
		}
	}
	p.instance.assign(pod)
}

// expectGateways names next hops that a neighbour table may hold from the time of
// an earlier instance.
func (p *Partition) expectGateways(routes []Route) {
	for _, route := range routes {
		if in := p.asIPoIB(); in != nil {
			in.ExpectNextHops(route.Via)
		}
	}
}

// restoreAddresses tells the instance of everything that is held.
func (p *Partition) restoreAddresses() {
	if p.instance == nil {
		return
	}
	for addr := range p.claims {
		if !p.isAssigned(addr) {
			p.instance.Defend(addr)
		}
	}
	if in := p.asIPoIB(); in != nil && p.router != nil {
		p.ports.Set(p.router.mac, p.router.port)
		in.SetRouter(p.router.mac)
		p.expectGateways(p.router.routes)
		for _, addr := range p.router.addresses() {
			in.Assign(addr, p.router.mac)
		}
	}
	for _, pod := range p.pods {
		p.assign(pod)
	}
}
