package partition

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

// A pod's link changes without a word to us: it goes with its namespace, and a
// chained plugin may give it another MAC or MTU.

func (p *Partition) linkRemoved(s *side, link netdev.Sighting) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if pod := s.pods[link.Index]; pod != nil {
		s.linkDrops.ofRemoved += link.Dropped
		p.vanish(pod)
	}
	if p.router != nil && s == p.bridged && link.Index == p.router.port {
		p.router.stale = true
		p.nudge()
	}
}

// vanish needs p.mu.
func (p *Partition) vanish(pod *pod) {
	if pod.isGone() {
		return
	}
	close(pod.gone)
	if !pod.Routed { // a successor may give its index to another pod
		for _, mac := range pod.macs() {
			p.ports.Delete(mac)
		}
	}
	if pod.attached && p.ctx.Err() == nil {
		go p.manager.config.OnVanish(p.key, pod.Attachment)
	}
}

func (p *Partition) farEndChanged(s *side, far netdev.Sighting) {
	p.mu.Lock()
	defer p.mu.Unlock()
	pod := s.pods[far.Peer]
	if pod == nil || far.Index != pod.link.ParentIndex {
		return
	}
	if far.MAC != pod.mac || pod.Routed && far.MTU != pod.linkMTU {
		p.reviewSoon(pod)
	}
}

// reviewAll makes up for lost notifications.
func (p *Partition) reviewAll(s *side) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, pod := range s.pods {
		p.reviewSoon(pod)
	}
}

// reviewSoon needs p.mu. A pod that is still being attached is reviewed after that.
func (p *Partition) reviewSoon(pod *pod) {
	wasDue := pod.reviewDue
	if pod.reviewDue = true; wasDue || !pod.attached {
		return
	}
	turn := time.After(pod.pace.Reserve().Delay())
	p.spawn(func() {
		select {
		case <-turn:
		case <-p.ctx.Done():
			return
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		pod.reviewDue = false
		if err := p.review(pod); err != nil {
			p.log.WithError(err).WithField("link", pod.Link).Debug("Cannot follow a pod's link")
		}
	})
}

// review catches up with a pod's link as it is now. It needs p.mu.
func (p *Partition) review(pod *pod) error {
	if !pod.attached || p.held {
		return nil
	}
	near, err := pod.side.LinkByIndex(pod.index())
	if netdev.IsMissing(err) {
		p.vanish(pod)
	}
	if err != nil {
		return fmt.Errorf("find link %s: %w", pod.Link, err)
	}
	far, err := pod.side.FarEnd(near.Attrs())
	if err != nil {
		return err
	}
	if !pod.Routed {
		return p.moveMAC(pod, far.MAC)
	}
	if far.MAC != pod.mac {
		pod.mac = far.MAC
		for _, addr := range pod.addresses() {
			// This fails where the node had not resolved the address, which is as good.
			_ = pod.side.NeighDel(&netlink.Neigh{LinkIndex: pod.index(), IP: addr.AsSlice()})
		}
	}
	// The node's end decides what it fragments for the pod, and what it takes from it.
	if pod.linkMTU = far.MTU; near.Attrs().MTU != far.MTU {
		return pod.side.LinkSetMTU(near, far.MTU)
	}
	return nil
}

// moveMAC lets a pod have any MAC that is nobody else's: a plugin's change cannot be
// told from the pod's own.
func (p *Partition) moveMAC(pod *pod, mac ipoib.MAC) error {
	old := pod.mac
	if mac == old {
		return nil
	}
	if err := checkMAC(mac, pod.Ethernet); err != nil {
		return err
	}
	if holder := p.macs[mac]; holder != nil && holder != pod {
		return fmt.Errorf("MAC %s is %w by another pod", mac, ErrInUse)
	}
	if pod.Ethernet != nil { // there it might be the MAC of any machine, a router's even
		if !pod.Ethernet.allows(mac) && mac.String() != pod.MAC {
			return fmt.Errorf(`MAC %s is not among the network's "allowedMACs"`, mac)
		}
		err := p.changeGuests(pod, func(g *guests) {
			g.MACs = slices.DeleteFunc(g.MACs, func(other ipoib.MAC) bool { return other == mac })
			delete(g.Leases, old)
		})
		if err != nil {
			return err
		}
	}
	if in := p.asIPoIB(); in != nil {
		in.ShareBudget(old, mac)
	}
	permit := pod.permit()
	permit.MAC = mac
	if err := p.bridge.AddEntry(pod.index(), mac[:]); err != nil {
		return err
	}
	if err := pod.side.filter.Set(pod.index(), permit); err != nil {
		return errors.Join(err, p.bridge.RemoveEntry(pod.index(), mac[:]))
	}
	delete(p.macs, old)
	p.ports.Delete(old)
	pod.mac, p.macs[mac] = mac, pod
	p.assign(pod)
	if p.instance != nil {
		p.instance.Forget(old)
	}
	return p.bridge.RemoveEntry(pod.index(), old[:])
}
