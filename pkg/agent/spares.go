package agent

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A bookLegacy is what probing has taught a book. With it, a successor's first ADD
// is as quick as any other.
type bookLegacy struct {
	Partition partition.Key `json:"partition"`
	Spares    []spareLegacy `json:"spares"`
	Foreign   []netip.Addr  `json:"foreign"`
}

type spareLegacy struct {
	Addr   netip.Addr    `json:"ip"`
	Window time.Duration `json:"window"` // for which it was probed
}

func (a *Agent) bequeathBooks() (legacies []bookLegacy) {
	for _, site := range a.allSites() {
		legacies = append(legacies, site.book.bequeath(site.key))
	}
	return legacies
}

func (b *book) bequeath(key partition.Key) bookLegacy {
	b.mu.Lock()
	defer b.mu.Unlock()
	legacy := bookLegacy{Partition: key, Foreign: slices.Collect(maps.Keys(b.foreign))}
	for _, s := range b.stocks {
		for _, spare := range s.spares {
			if spare.isProbed() {
				legacy.Spares = append(legacy.Spares, spareLegacy{spare.addr, s.window})
			}
		}
	}
	return legacy
}

// inheritBooks keeps the spares of the networks that have pods.
func (a *Agent) inheritBooks(ctx context.Context, legacies []bookLegacy) {
	ctx, cancel := context.WithTimeout(ctx, time.Second) // a cluster may be slow, and spares are a luxury
	defer cancel()
	for _, at := range a.allAttachments() {
		if at.Network.Addressing == api.BuiltIn && a.checkSource(at.Network) == nil {
			_, _ = a.planFor(ctx, at.site, at.Network) // the next ADD reports it
		}
	}
	for _, legacy := range legacies {
		if site, _ := a.site(legacy.Partition); site != nil {
			site.book.inherit(legacy)
		}
	}
}

func (b *book) inherit(legacy bookLegacy) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, addr := range legacy.Foreign {
		if b.space.Reserve(addr) == nil {
			b.foreign[addr] = true
		}
	}
	probed := make(chan struct{})
	close(probed)
	for _, inherited := range legacy.Spares {
		i := slices.IndexFunc(b.stocks, func(s *stock) bool {
			_, fits := s.pool.Find(inherited.Addr)
			return fits && s.window <= inherited.Window
		})
		if i < 0 || b.space.Reserve(inherited.Addr) != nil {
			continue
		}
		s := b.stocks[i]
		b.fabric.Defend(inherited.Addr)
		if s.spares = append(s.spares, &spare{addr: inherited.Addr, stock: s, probed: probed}); len(s.spares) > s.target {
			b.hurry(s) // so that they are given up in time
		}
	}
}
