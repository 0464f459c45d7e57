package agent

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ipam"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A plan is a network's built-in IPAM on one partition.
type plan struct {
	stocks   []*stock       // one per IP family
	gateways []netip.Prefix // the node's addresses, if it routes
}

// checkSource refuses a network whose blocks would have to be guessed.
func (a *Agent) checkSource(network *api.Network) error {
	if network.Addressing == api.BuiltIn && len(network.Ranges) == 0 && a.config.Cluster == nil {
		return api.Errorf(types.ErrInvalidNetworkConfig,
			`"ranges" is missing, and this agent has no other source of blocks: give each node its own part of "subnets" %v in "ranges"`, network.Subnets)
	}
	return nil
}

func (a *Agent) source(ctx context.Context, key partition.Key, network *api.Network) (ipam.Source, error) {
	if len(network.Ranges) > 0 {
		return ipam.Fixed{Ranges: network.Ranges, Subnets: network.Subnets}, nil
	}
	return a.config.Cluster.Blocks(ctx, key.PKey, network)
}

// planFor returns a network's plan. Networks that agree on addresses share one.
func (a *Agent) planFor(ctx context.Context, s *site, network *api.Network) (*plan, error) {
	exclude := network.Excluded()
	source, err := a.source(ctx, s.key, network)
	if err != nil {
		return nil, err
	}
	blocks := source.Held()
	name := fmt.Sprint(network.Attach, network.Subnets, network.Ranges, exclude, network.ProbeWindow)
	if network.Attach == api.Routed {
		name += fmt.Sprint(blocks) // a node that registers anew may get another pod CIDR
	}
	if len(blocks) == 0 {
		return nil, fmt.Errorf("%w: this node holds no block of %v", ipam.ErrExhausted, network.Subnets)
	}
	// The plan is kept, so a family whose block has just been lost would be missing for good.
	if network.Attach == api.Bridged && len(network.Ranges) == 0 {
		for _, subnet := range network.Subnets {
			if !slices.ContainsFunc(blocks, func(block ipam.Block) bool { return block.Range.Addr().Is4() == subnet.Addr().Is4() }) {
				return nil, fmt.Errorf("%w: this node has just lost its block of %v", partition.ErrTryLater, subnet)
			}
		}
	}
	return s.book.plan(name, func(space *ipam.Space) *plan {
		p := new(plan)
		for _, block := range blocks {
			if p.stockFor(block.Range.Addr()) == nil {
				if network.Attach == api.Routed {
					p.gateways = append(p.gateways, netip.PrefixFrom(block.Gateway(), block.Subnet.Bits()))
					exclude = append(exclude, hostPrefix(block.Gateway()))
				}
				p.stocks = append(p.stocks, &stock{pool: space.NewPool(exclude), source: source, held: blocks, family: block.Range.Addr(), window: network.ProbeWindow, target: minSpares})
			}
			p.stockFor(block.Range.Addr()).pool.Add(block)
		}
		return p
	}), nil
}

func (p *plan) stockFor(addr netip.Addr) *stock {
	if i := slices.IndexFunc(p.stocks, func(s *stock) bool { return s.family.Is4() == addr.Is4() }); i >= 0 {
		return p.stocks[i]
	}
	return nil
}

// placeWishes gives the addresses that a pod asks for their subnet's length, and
// returns the stocks of the IP families that it leaves to us.
func (p *plan) placeWishes(wishes []api.Address, network *api.Network, held []ipam.Block) (placed []netip.Prefix, others []*stock, err error) {
	// A bridged pod may take its address along from another node's range.
	if network.Attach == api.Bridged {
		for _, subnet := range network.Subnets {
			held = append(held, ipam.Block{Range: subnet, Subnet: subnet})
		}
	}
	others = slices.Clone(p.stocks)
	for _, addr := range api.IPs(wishes) {
		i := slices.IndexFunc(held, func(block ipam.Block) bool { return block.Range.Contains(addr) && block.IsHost(addr) })
		if i < 0 {
			return nil, nil, api.Invalid("ips", addr, "ask for a host address within %v", ranges(held))
		}
		placed = append(placed, netip.PrefixFrom(addr, held[i].Subnet.Bits()))
		others = slices.DeleteFunc(others, func(s *stock) bool { return s == p.stockFor(addr) })
	}
	return placed, others, nil
}

func ranges(blocks []ipam.Block) []netip.Prefix {
	prefixes := make([]netip.Prefix, len(blocks))
	for i, block := range blocks {
		prefixes[i] = block.Range
	}
	return prefixes
}

func hostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
