package partition

import (
	"net/netip"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/partition/filter"
)

// A pod that was given no address takes its own. The filter stops the first packets
// from one and reports it. We probe for it on the pod's behalf, and let it through
// if nobody holds it. It is then the pod's until Detach.
const (
	maxTaken   = 64
	takeWindow = 100 * time.Millisecond
)

// watchClaims needs p.mu.
func (p *Partition) watchClaims(pod *pod) error {
	s := pod.side
	if len(s.claims) > 0 || p.held || !pod.permit().Claims {
		return nil
	}
	watcher, err := s.filter.WatchClaims(p.claimTried)
	if err == nil {
		s.claims.Push(watcher.Close)
	}
	return err
}

func (p *Partition) claimTried(claim filter.Claim) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch pod := p.bridged.pods[claim.Port]; {
	case pod == nil || p.held || !pod.attached || p.instance == nil:
	case pod.Ethernet != nil && !slices.Contains(pod.macs(), claim.MAC):
		p.macTried(pod, claim.MAC)
	case pod.takesAddresses():
		for _, addr := range claim.Addresses {
			p.addressTried(pod, addr)
		}
	}
}

// addressTried needs p.mu. On an Ethernet, it is for DHCP to give out IPv4 addresses.
func (p *Partition) addressTried(pod *pod, addr netip.Addr) {
	instance := p.instance
	if pod.Ethernet != nil && addr.Is4() || len(pod.taken)+len(pod.taking) >= maxTaken ||
		p.claims[addr] || p.isAssigned(addr) || !pod.pace.Allow() || p.isVirtual(addr) {
		return
	}
	p.owners[addr], pod.taking = pod, append(pod.taking, addr)
	p.spawn(func() { p.take(pod, addr, instance) })
}

// isVirtual reports whether addr is among some pod's allowed addresses.
func (p *Partition) isVirtual(addr netip.Addr) bool {
	for _, pod := range p.pods {
		if slices.ContainsFunc(pod.Allowed, func(allowed netip.Prefix) bool { return allowed.Contains(addr) }) {
			return true
		}
	}
	return false
}

func (p *Partition) take(pod *pod, addr netip.Addr, instance instance) {
	err := instance.Claim(p.ctx, addr, takeWindow)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.owners[addr] != pod { // detached meanwhile
		if !p.claims[addr] && !p.isAssigned(addr) {
			p.release(addr)
		}
		return
	}
	pod.taking = slices.DeleteFunc(pod.taking, func(other netip.Addr) bool { return other == addr })
	if p.held { // the pod tries again, and whichever agent is left hears it
		err = ErrTryLater
	}
	if err == nil {
		permit := pod.permit()
		permit.Addresses = append(permit.Addresses, addr)
		err = pod.side.filter.Set(pod.index(), permit)
	}
	if err != nil {
		delete(p.owners, addr)
		p.release(addr)
		p.log.WithError(err).WithField("link", pod.Link).Debug("A pod cannot have the address that it tried")
		return
	}
	pod.taken = append(pod.taken, addr)
	if p.instance != nil {
		p.instance.assignTaken(pod, addr)
	}
}
