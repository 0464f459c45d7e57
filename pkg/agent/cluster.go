package agent

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipam"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A Cluster is what the agent needs of an orchestrator. Its methods are on the path
// of ADD, so they answer from memory.
type Cluster interface {
	// Permit returns why a pod may not use a partition, or nil.
	Permit(ib.PKey, *api.Request) error
	// Blocks returns the source for a network without "ranges". It waits only if the
	// node has no block of the network at all.
	Blocks(context.Context, ib.PKey, *api.Network) (ipam.Source, error)
	// Routes lead to other nodes' pods, for a routed network without "ranges".
	Routes() []api.Route
	// Refused is told of each ADD that failed.
	Refused(*api.Request, *types.Error)
}

func (a *Agent) permit(request *api.Request, key partition.Key) error {
	if a.config.Cluster == nil {
		return nil
	}
	return a.config.Cluster.Permit(key.PKey, request)
}

// Done is closed once the agent has begun to stop. From then on its Usage says
// nothing of the node, which may have another agent.
func (a *Agent) Done() <-chan struct{} { return a.ctx.Done() }

// Usage is what the node makes of one P_Key, on all of its ports.
type Usage struct {
	Networks []*api.Network // those that have pods, one per name
	Taken    []netip.Addr   // by pods, and by ADDs under way
}

// Usage describes each P_Key. A block that its source stopped holding before the
// call, and that has no address in the result, will not be used again.
func (a *Agent) Usage() map[ib.PKey]Usage {
	a.mu.Lock()
	books := maps.Clone(a.books)
	a.mu.Unlock()
	usage := make(map[ib.PKey]Usage)
	for key, book := range books {
		usage[key.PKey] = Usage{Taken: append(usage[key.PKey].Taken, book.taken()...)}
	}
	for _, at := range a.allAttachments() {
		use := usage[at.Partition.PKey]
		if !slices.ContainsFunc(use.Networks, func(n *api.Network) bool { return n.Name == at.Network.Name }) {
			use.Networks = append(use.Networks, at.Network)
			usage[at.Partition.PKey] = use
		}
	}
	return usage
}

func (b *book) taken() []netip.Addr {
	b.mu.Lock()
	defer b.mu.Unlock()
	idle := maps.Clone(b.foreign)
	for _, s := range b.stocks {
		b.follow(s)
		for _, spare := range s.spares {
			idle[spare.addr] = true
		}
	}
	return slices.DeleteFunc(b.space.Taken(), func(addr netip.Addr) bool { return idle[addr] })
}

// follow gives a stock the blocks that its source holds now, and no spare of another.
func (b *book) follow(s *stock) {
	if held := s.source.Held(); !slices.Equal(held, s.held) {
		s.held = held
		for _, block := range slices.Clone(s.pool.Blocks()) {
			if !slices.Contains(held, block) {
				s.pool.Remove(block)
			}
		}
		for _, block := range held {
			if block.Range.Addr().Is4() == s.family.Is4() && !slices.Contains(s.pool.Blocks(), block) {
				s.pool.Add(block)
			}
		}
	}
	s.spares = slices.DeleteFunc(s.spares, func(spare *spare) bool {
		_, ours := s.pool.Find(spare.addr)
		if spare.unwanted = !ours; spare.unwanted && spare.isProbed() {
			b.giveUp(spare)
		}
		return !ours
	})
}
