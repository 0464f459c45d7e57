package kube

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipam"
)

const (
	// Blocks have one size everywhere, so those of overlapping subnets are either the
	// same object or disjoint.
	blockBits = 5
	// lowWater is the number of free addresses below which another block is claimed.
	lowWater = 1 << blockBits / 2
	// maxCellBits bounds a subnet's blocks to its first 65,536.
	maxCellBits = 16
	// blindTries is how often a node guesses before it pays for a list.
	blindTries = 8
)

// cell returns the block that holds addr.
func cell(addr netip.Addr) netip.Prefix {
	return netip.PrefixFrom(addr, addr.BitLen()-blockBits).Masked()
}

// A demand is one IP family of a network.
type demand struct {
	pkey             ib.PKey
	subnets, exclude []netip.Prefix
}

// demandsOf returns none for a network that needs no blocks.
func demandsOf(pkey ib.PKey, network *api.Network) (demands []demand) {
	if network.Addressing != api.BuiltIn || network.Attach != api.Bridged || len(network.Ranges) > 0 {
		return nil
	}
	for _, is4 := range []bool{true, false} {
		subnets := slices.DeleteFunc(slices.Clone(network.Subnets), func(subnet netip.Prefix) bool { return subnet.Addr().Is4() != is4 })
		if len(subnets) > 0 {
			demands = append(demands, demand{pkey, subnets, network.Excluded()})
		}
	}
	return demands
}

func (d demand) key() string { return fmt.Sprint(d) }

// usable counts the addresses of a block that the demand's pods could be given.
func (d demand) usable(b block, taken map[netip.Addr]bool) (count int) {
	if !d.covers(b) {
		return 0
	}
	placed := ipam.NewBlock(b.CIDR, d.subnets)
	for addr := b.CIDR.Addr(); b.CIDR.Contains(addr); addr = addr.Next() {
		if !taken[addr] && placed.IsHost(addr) && !within(d.exclude, addr) {
			count++
		}
	}
	return count
}

func (d demand) covers(b block) bool { return b.PKey == d.pkey && within(d.subnets, b.CIDR.Addr()) }

func within(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(prefix netip.Prefix) bool { return prefix.Contains(addr) })
}

// candidates yields each subnet's usable blocks in an order of its own, so that nodes
// which start together rarely ask for the same one.
func (d demand) candidates() iter.Seq[block] {
	return func(yield func(block) bool) {
		for _, subnet := range d.subnets {
			cellBits := min(subnet.Addr().BitLen()-subnet.Bits()-blockBits, maxCellBits)
			for _, index := range rand.Perm(1 << cellBits) {
				bytes := subnet.Addr().AsSlice()
				for i, offset := len(bytes)-1, index<<blockBits; offset > 0; i, offset = i-1, offset>>8 {
					bytes[i] |= byte(offset)
				}
				first, _ := netip.AddrFromSlice(bytes)
				if b := (block{d.pkey, cell(first)}); d.usable(b, nil) > 0 && !yield(b) {
					return
				}
			}
		}
	}
}

// claim creates a block that no node has, or gives ipam.ErrExhausted.
func (d demand) claim(ctx context.Context, blocks store, known func(block) bool) (block, error) {
	misses, listed := 0, func(block) bool { return false }
	for b := range d.candidates() {
		if known(b) || listed(b) {
			continue
		}
		if err := blocks.create(ctx, b); !errors.Is(err, errClaimed) {
			return b, err
		}
		if misses++; misses%blindTries == 0 {
			all, err := blocks.all(ctx, d.pkey)
			if err != nil {
				return b, err
			}
			listed = func(b block) bool { _, found := all[b]; return found }
		}
	}
	return block{}, ipam.ErrExhausted
}
