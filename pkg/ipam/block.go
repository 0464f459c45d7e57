package ipam

import (
	"context"
	"net/netip"
)

// A Block is a range of addresses that only this node gives out.
type Block struct {
	Range netip.Prefix
	// Subnet holds Range, and gives pods their prefix length.
	Subnet netip.Prefix
}

// NewBlock places a range in the subnet that holds it. A range that none holds is
// its own subnet.
func NewBlock(addresses netip.Prefix, subnets []netip.Prefix) Block {
	for _, subnet := range subnets {
		if subnet.Bits() <= addresses.Bits() && subnet.Contains(addresses.Addr()) {
			return Block{Range: addresses, Subnet: subnet}
		}
	}
	return Block{Range: addresses, Subnet: addresses}
}

// IsHost reports whether a host may have addr: it is in the subnet, and is neither
// the subnet's own address nor its broadcast address.
func (b Block) IsHost(addr netip.Addr) bool {
	if !b.Subnet.Contains(addr) {
		return false
	}
	if addr.BitLen()-b.Subnet.Bits() < 2 { // RFC 3021 and RFC 6164
		return true
	}
	return addr != b.Subnet.Addr() && (addr.Is6() || addr != last(b.Subnet))
}

// Gateway returns the address that a routing node takes for itself.
func (b Block) Gateway() netip.Addr { return b.Range.Addr().Next() }

// A Source says which blocks of one network are this node's.
type Source interface {
	// Held returns the blocks that the node may give out from now. It is asked before
	// every allocation, so it must not wait.
	Held() []Block
	// Grow gets one more block of the IP family of like, or gives ErrExhausted.
	Grow(ctx context.Context, like netip.Addr) error
}

// Fixed is the Source whose blocks are written in the network's config.
type Fixed struct {
	Ranges, Subnets []netip.Prefix
}

// Held implements [Source].
func (f Fixed) Held() []Block {
	blocks := make([]Block, len(f.Ranges))
	for i, addresses := range f.Ranges {
		blocks[i] = NewBlock(addresses, f.Subnets)
	}
	return blocks
}

// Grow implements [Source].
func (Fixed) Grow(context.Context, netip.Addr) error { return ErrExhausted }

func last(prefix netip.Prefix) netip.Addr {
	bytes := prefix.Addr().As16()
	for i, hostBits := 15, prefix.Addr().BitLen()-prefix.Bits(); hostBits > 0; i, hostBits = i-1, hostBits-8 {
		bytes[i] |= 0xff >> max(8-hostBits, 0)
	}
	if prefix.Addr().Is4() {
		return netip.AddrFrom16(bytes).Unmap()
	}
	return netip.AddrFrom16(bytes)
}
