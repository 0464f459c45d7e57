package partition

import (
	"encoding/json"
	"errors"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/eoib"
	"github.com/ib-cni/ib-cni/pkg/ether"
)

// An EoIB pod's source filter grows with what happens behind it: MACs that its network
// allows, from their first frame, and addresses, for as long as DHCP leases them.

// maxFurtherMACs is for each pod. Past it, the one that came first makes way.
const maxFurtherMACs = 64

// Ethernet is what an EoIB network allows its pods.
type Ethernet struct {
	AllowedMACs []ether.Prefix `json:"allowedMACs,omitempty"`
	DHCPServer  bool           `json:"dhcpServer,omitempty"`
}

func (e *Ethernet) allows(mac ether.MAC) bool {
	return e != nil && mac.IsStation() && slices.ContainsFunc(e.AllowedMACs, func(p ether.Prefix) bool { return p.Contains(mac) })
}

// guests is what a pod has gained. It is kept in a file for the next agent, since the
// filter does not say when a lease ends.
type guests struct {
	MACs   []ether.MAC         `json:"macs,omitempty"`
	Leases map[ether.MAC]lease `json:"leases,omitempty"`
}

type lease struct {
	Addr  netip.Addr `json:"ip"`
	Until time.Time  `json:"until"`
}

func (pod *pod) macs() []ether.MAC { return append([]ether.MAC{pod.mac}, pod.guests.MACs...) }

func (p *Partition) guestDir() string {
	return filepath.Join(p.manager.config.RunDir, "guests", p.key.String())
}

func (p *Partition) guestFile(pod *pod) string { return filepath.Join(p.guestDir(), pod.Link) }

// The methods from here on need p.mu, but for followLeases.

// adoptGuests corrects adoptPod, which takes all that the filter has for the pod's own.
func (p *Partition) adoptGuests(pod *pod) {
	if pod.Ethernet == nil {
		return
	}
	text, err := os.ReadFile(p.guestFile(pod))
	if err == nil {
		err = json.Unmarshal(text, &pod.guests)
	}
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		pod.guests = guests{}
		p.log.WithError(err).WithField("link", pod.Link).Warn("A pod's leases are lost until they are renewed")
	}
	pod.taken = slices.DeleteFunc(pod.taken, netip.Addr.Is4)
	if slices.Contains(pod.guests.MACs, pod.mac) {
		_ = pod.mac.UnmarshalText([]byte(pod.MAC)) // adoptPod has read it
	}
}

// changeGuests applies an edit to the file, the filter and the books, or to none.
func (p *Partition) changeGuests(pod *pod, edit func(*guests)) error {
	old := pod.guests
	pod.guests = guests{slices.Clone(old.MACs), make(map[ether.MAC]lease)}
	maps.Copy(pod.guests.Leases, old.Leases)
	edit(&pod.guests)
	err := p.saveGuests(pod)
	if err == nil {
		err = pod.side.filter.Set(pod.index(), pod.permit())
	}
	if err != nil {
		pod.guests = old
		return errors.Join(err, p.saveGuests(pod))
	}
	for _, l := range old.Leases {
		delete(p.owners, l.Addr)
	}
	p.enrol(pod)
	return nil
}

func (p *Partition) saveGuests(pod *pod) error {
	text, err := json.Marshal(pod.guests)
	if err != nil {
		return err
	}
	partial := p.guestFile(pod) + ".partial"
	if err := errors.Join(os.MkdirAll(p.guestDir(), 0o700), os.WriteFile(partial, text, 0o600)); err != nil {
		return err
	}
	return os.Rename(partial, p.guestFile(pod))
}

func (p *Partition) forgetGuests(pod *pod) {
	if pod.Ethernet != nil {
		_ = os.Remove(p.guestFile(pod)) // most pods have none, and the directory goes with the partition
	}
}

func (p *Partition) forgetMAC(mac ether.MAC) {
	delete(p.macs, mac)
	p.ports.Delete(mac)
	if p.instance != nil {
		p.instance.Forget(mac)
	}
}

// macTried lets a MAC through once the gateway has found it free.
func (p *Partition) macTried(pod *pod, mac ether.MAC) {
	instance := p.instance
	if !pod.Ethernet.allows(mac) || p.macs[mac] != nil || !pod.pace.Allow() {
		return
	}
	p.macs[mac] = pod
	p.spawn(func() {
		err := instance.awaitPod(p.ctx, pod, mac)
		p.mu.Lock()
		defer p.mu.Unlock()
		if mac == pod.mac && p.pods[pod.Link] == pod { // it has become the pod's own meanwhile
			return
		}
		if err == nil {
			err = p.addMAC(pod, mac)
		}
		if err != nil {
			p.forgetMAC(mac)
			p.log.WithError(err).WithField("link", pod.Link).Debug("A pod cannot have the MAC that it tried")
		}
	})
}

func (p *Partition) addMAC(pod *pod, mac ether.MAC) error {
	if !pod.attached || p.held {
		return ErrTryLater
	}
	if len(pod.guests.MACs) >= maxFurtherMACs {
		oldest := pod.guests.MACs[0]
		err := p.changeGuests(pod, func(g *guests) {
			g.MACs = g.MACs[1:]
			delete(g.Leases, oldest)
		})
		if err != nil {
			return err
		}
		p.forgetMAC(oldest)
		if err := p.bridge.RemoveEntry(pod.index(), oldest[:]); err != nil {
			return err
		}
	}
	if err := p.bridge.AddEntry(pod.index(), mac[:]); err != nil {
		return err
	}
	if err := p.changeGuests(pod, func(g *guests) { g.MACs = append(g.MACs, mac) }); err != nil {
		return errors.Join(err, p.bridge.RemoveEntry(pod.index(), mac[:]))
	}
	p.ports.Set(mac, pod.index())
	return nil
}

// followLeases takes p.mu, and runs until granted is closed.
func (p *Partition) followLeases(granted <-chan eoib.Lease) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for {
		var news eoib.Lease
		open := true
		select {
		case news, open = <-granted:
		case <-ticker.C:
		}
		if !open {
			return
		}
		p.mu.Lock()
		if !p.held && p.ctx.Err() == nil {
			if err := errors.Join(p.expireLeases(), p.takeLease(news)); err != nil {
				p.log.WithError(err).Warn("Cannot follow a DHCP lease")
			}
		}
		p.mu.Unlock()
	}
}

func (p *Partition) endLeases(pod *pod, ended func(ether.MAC, lease) bool) error {
	for mac, l := range pod.guests.Leases {
		if pod.attached && ended(mac, l) {
			return p.changeGuests(pod, func(g *guests) { maps.DeleteFunc(g.Leases, ended) })
		}
	}
	return nil
}

func (p *Partition) expireLeases() error {
	var faults []error
	for _, pod := range p.pods {
		faults = append(faults, p.endLeases(pod, func(_ ether.MAC, l lease) bool { return time.Now().After(l.Until) }))
	}
	return errors.Join(faults...)
}

func (p *Partition) takeLease(news eoib.Lease) error {
	pod := p.macs[news.MAC]
	switch {
	case pod == nil || !pod.attached || !slices.Contains(pod.macs(), news.MAC):
		return nil
	case !news.Addr.IsValid():
		return p.endLeases(pod, func(mac ether.MAC, _ lease) bool { return mac == news.MAC })
	}
	// The server may give a lease to another, but not an address that IPAM has given out.
	if holder := p.owners[news.Addr]; holder != nil {
		if err := p.endLeases(holder, func(mac ether.MAC, l lease) bool { return l.Addr == news.Addr && mac != news.MAC }); err != nil {
			return err
		}
	}
	if isRenewal := pod.guests.Leases[news.MAC].Addr == news.Addr; !isRenewal && p.isAssigned(news.Addr) {
		return p.checkFree(news.Addr)
	}
	return p.changeGuests(pod, func(g *guests) { g.Leases[news.MAC] = lease{news.Addr, time.Now().Add(news.Duration)} })
}
