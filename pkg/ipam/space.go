// Package ipam hands out addresses from blocks.
//
// A [Space] is the addresses of one partition, so no two networks on it can give
// out the same one. A [Pool] is one network's share of one IP family. The package
// does no I/O and keeps nothing on disk, and its caller does the locking.
package ipam

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
)

// The refusals that callers may act on.
var (
	ErrExhausted = errors.New("no free address")
	ErrTaken     = errors.New("already in use on this node")
)

// A Space knows which addresses of a partition this node has given out. The zero
// value has given out none.
type Space struct {
	taken map[netip.Addr]struct{}
	pools []*Pool
}

// Reserve takes one particular address, whether or not a pool holds it.
func (s *Space) Reserve(addr netip.Addr) error {
	if s.isTaken(addr) {
		return ErrTaken
	}
	if s.taken == nil {
		s.taken = make(map[netip.Addr]struct{})
	}
	s.taken[addr] = struct{}{}
	for _, pool := range s.pools {
		pool.resting.remove(addr)
	}
	return nil
}

// Release frees an address. Pools give it out again only after all others, since
// the neighbours of its last holder remember it for a while.
func (s *Space) Release(addr netip.Addr) { s.free(addr, true) }

// Return frees an address that nobody used. It goes ahead of those released.
func (s *Space) Return(addr netip.Addr) { s.free(addr, false) }

func (s *Space) free(addr netip.Addr, used bool) {
	if !s.isTaken(addr) {
		return
	}
	delete(s.taken, addr)
	for _, pool := range s.pools {
		pool.rest(addr, used)
	}
}

// NewPool returns a pool with no blocks that never gives out what exclude covers.
func (s *Space) NewPool(exclude []netip.Prefix) *Pool {
	pool := &Pool{space: s, exclude: slices.Clone(exclude)}
	s.pools = append(s.pools, pool)
	return pool
}

// Taken lists the addresses that are given out, in no order.
func (s *Space) Taken() []netip.Addr { return slices.Collect(maps.Keys(s.taken)) }

func (s *Space) isTaken(addr netip.Addr) bool {
	_, taken := s.taken[addr]
	return taken
}
