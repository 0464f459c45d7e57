package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ipam"
)

const (
	// A stock holds minSpares addresses ready. Each ADD that has to wait doubles
	// that, so that pods which come one after another outrun the probe window only
	// briefly, and calmAfter later it shrinks again.
	minSpares = 4
	maxSpares = 64
	calmAfter = 30 * time.Second
	// restockDelay keeps a probe that nobody waits for out of the way of the ADD that
	// caused it.
	restockDelay = 10 * time.Millisecond
	// Spares are denied to other nodes, so they are a small part of a small range.
	addressesPerSpare = 4
	// maxMisses ends the search when every address is answered for, as by proxy ARP.
	maxMisses = 1024
)

// A stock is one IP family of a plan, with the addresses claimed ahead of need. Its
// book's lock guards it.
type stock struct {
	pool   *ipam.Pool
	source ipam.Source
	held   []ipam.Block // the source's, as last seen
	family netip.Addr   // any address of the family
	window time.Duration

	spares   []*spare // oldest first
	target   int
	calm     *time.Timer
	misses   int   // conflicts since the last success
	conflict error // the latest
}

// A spare is an address that is being probed, or has been and is now defended.
type spare struct {
	addr   netip.Addr
	stock  *stock
	probed chan struct{}
	err    error
	// unwanted is set when its block is given back while it is being probed.
	unwanted bool
}

func (s *spare) isProbed() bool {
	select {
	case <-s.probed:
		return true
	default:
		return false
	}
}

// claimAny gets the next address that nobody else has.
func (b *book) claimAny(ctx context.Context, s *stock) (netip.Prefix, error) {
	for retriedForeign := false; ; {
		spare, prefix, err := b.next(s)
		if errors.Is(err, ipam.ErrExhausted) {
			if err = b.grow(ctx, s); errors.Is(err, ipam.ErrExhausted) && !retriedForeign {
				retriedForeign, err = true, nil
				b.mu.Lock()
				b.forgetForeign()
				b.mu.Unlock()
			}
			if err == nil {
				continue
			}
		}
		if err != nil {
			return netip.Prefix{}, err
		}
		if err := b.await(ctx, spare); err == nil {
			return prefix, nil
		} else if !isConflict(err) {
			return netip.Prefix{}, err
		}
	}
}

// next takes a stock's oldest spare and starts to probe its replacement, so a burst
// of ADDs probes as many addresses at once.
func (b *book) next(s *stock) (*spare, netip.Prefix, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if s.misses >= maxMisses {
		b.forgetForeign()
		return nil, netip.Prefix{}, fmt.Errorf("the last %d addresses tried are all answered for, as if by proxy ARP: %w", maxMisses, s.conflict)
	}
	b.follow(s)
	b.refill(s)
	var next *spare
	if len(s.spares) > 0 {
		next, s.spares = s.spares[0], s.spares[1:]
	} else if next = b.takeSpare(func(addr netip.Addr) bool { _, fits := s.pool.Find(addr); return fits }); next == nil {
		return nil, netip.Prefix{}, ipam.ErrExhausted
	}
	if !next.isProbed() && s.window > 0 {
		b.hurry(s)
	}
	b.refill(s)
	block, _ := s.pool.Find(next.addr)
	return next, netip.PrefixFrom(next.addr, block.Subnet.Bits()), nil
}

func (b *book) grow(ctx context.Context, s *stock) error {
	err := s.source.Grow(ctx, s.family)
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case errors.Is(err, ipam.ErrExhausted) && s.conflict != nil && len(b.foreign) > 0:
		return fmt.Errorf("%w in %v, where other hosts answer too: %s", err, ranges(s.pool.Blocks()), s.conflict.Error())
	case errors.Is(err, ipam.ErrExhausted):
		return fmt.Errorf("%w in %v: delete pods, or widen \"ranges\" or \"subnets\"", err, ranges(s.pool.Blocks()))
	}
	return err
}

// takeSpare removes the first spare of any stock that fits, since networks with
// overlapping ranges must not starve each other.
func (b *book) takeSpare(fits func(netip.Addr) bool) *spare {
	for _, s := range b.stocks {
		if i := slices.IndexFunc(s.spares, func(spare *spare) bool { return fits(spare.addr) }); i >= 0 {
			taken := s.spares[i]
			s.spares = slices.Delete(s.spares, i, i+1)
			return taken
		}
	}
	return nil
}

// await returns nil once a spare that was taken from its stock is the caller's.
func (b *book) await(ctx context.Context, spare *spare) error {
	select {
	case <-spare.probed:
	case <-ctx.Done():
		b.mu.Lock()
		defer b.mu.Unlock()
		if spare.err == nil {
			spare.stock.spares = slices.Insert(spare.stock.spares, 0, spare)
		}
		return ctx.Err()
	}
	if spare.err != nil {
		return spare.err
	}
	err := b.fabric.Conflict(spare.addr) // a host may have taken it since the probe
	if err != nil {
		b.fabric.Release(spare.addr)
		b.mu.Lock()
		defer b.mu.Unlock()
		b.skip(spare, err)
	}
	return err
}

func (b *book) refill(s *stock) {
	want := max(s.pool.Size(s.target*addressesPerSpare)/addressesPerSpare, 1)
	for len(s.spares) < want && s.misses < maxMisses && b.ctx.Err() == nil {
		addr, err := s.pool.Allocate()
		if err != nil {
			return
		}
		spare := &spare{addr: addr, stock: s, probed: make(chan struct{})}
		var delay time.Duration
		if len(s.spares) > 0 && s.spares[0].isProbed() {
			delay = restockDelay
		}
		s.spares = append(s.spares, spare)
		b.probes.Go(func() {
			time.Sleep(delay)
			b.probe(spare)
		})
	}
}

func (b *book) probe(probed *spare) {
	s := probed.stock
	err := b.fabric.Claim(b.ctx, probed.addr, s.window)
	b.mu.Lock()
	defer b.mu.Unlock()
	defer close(probed.probed)
	if probed.err = err; err == nil {
		s.misses = 0
		if probed.unwanted {
			b.giveUp(probed)
		}
		return
	}
	s.spares = slices.DeleteFunc(s.spares, func(other *spare) bool { return other == probed })
	if isConflict(err) {
		b.skip(probed, err)
	} else {
		b.space.Return(probed.addr) // the next ADD refills
	}
}

// skip passes over an address that somebody else has.
func (b *book) skip(spare *spare, conflict error) {
	s := spare.stock
	if len(b.foreign) == 0 {
		b.log.WithError(conflict).Warn("Skipping addresses of this node's range that others use")
	}
	b.foreign[spare.addr] = true
	s.misses++
	s.conflict = conflict
	b.refill(s)
}

func (b *book) hurry(s *stock) {
	s.target = min(2*s.target, maxSpares)
	if s.calm != nil {
		s.calm.Stop()
	}
	s.calm = time.AfterFunc(calmAfter, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.trim(s, minSpares)
	})
}

// trim ends a hurry, and gives up the newest spares beyond keep.
func (b *book) trim(s *stock, keep int) {
	s.target = minSpares
	if s.calm != nil {
		s.calm.Stop()
	}
	for n := len(s.spares); n > keep && s.spares[n-1].isProbed(); n-- {
		b.giveUp(s.spares[n-1])
		s.spares = s.spares[:n-1]
	}
}

func (b *book) giveUp(spare *spare) {
	b.fabric.Release(spare.addr)
	b.space.Return(spare.addr)
}
