package ipam

import (
	"container/list"
	"net/netip"
	"slices"
)

// maxResting bounds the freed addresses whose order a pool remembers. A /64 never
// runs out, so without a bound the memory of them would only grow.
const maxResting = 1024

// A Pool gives out the addresses of its blocks: first, in one lap, those that were
// never used, then freed ones in the order they were freed. Its cost does not
// depend on the size of the blocks.
type Pool struct {
	space   *Space
	exclude []netip.Prefix
	blocks  []Block

	lap     []span // what the current lap has yet to visit
	resting queue
	// forgot is set when a free address fell out of resting, so that only another
	// lap can find it.
	forgot bool
}

type span struct{ first, last netip.Addr }

// Add gives the pool one more block.
func (p *Pool) Add(block Block) {
	p.blocks = append(p.blocks, block)
	// What lies below an address in use was probably freed just before the agent
	// restarted, and an address that ends in .0 puzzles people: both come last.
	whole := span{block.Range.Addr(), last(block.Range)}
	turn := whole.first
	for addr := range p.space.taken {
		if block.Range.Contains(addr) && turn.Less(addr) {
			turn = addr
		}
	}
	if turn != whole.last {
		p.lap = append(p.lap, span{turn.Next(), whole.last})
	}
	p.lap = append(p.lap, span{whole.first, turn})
}

// Remove takes a block from the pool. Its addresses that are in use stay taken.
func (p *Pool) Remove(block Block) {
	p.blocks = slices.DeleteFunc(p.blocks, func(other Block) bool { return other == block })
	p.lap = slices.DeleteFunc(p.lap, func(s span) bool { return block.Range.Contains(s.first) })
	for addr := range p.resting.places {
		if block.Range.Contains(addr) {
			p.resting.remove(addr)
		}
	}
}

// Blocks returns the pool's blocks, which the caller may not change.
func (p *Pool) Blocks() []Block { return p.blocks }

// Size returns how many addresses the blocks span, or limit if that is less.
func (p *Pool) Size(limit int) int {
	size := 0
	for _, block := range p.blocks {
		size += 1 << min(block.Range.Addr().BitLen()-block.Range.Bits(), 30)
	}
	return min(size, limit)
}

// Find returns the block of an address, if it is one that the pool may give out.
func (p *Pool) Find(addr netip.Addr) (Block, bool) {
	if _, excluded := p.exclusion(addr); !excluded {
		for _, block := range p.blocks {
			if block.Range.Contains(addr) {
				return block, block.IsHost(addr)
			}
		}
	}
	return Block{}, false
}

// Allocate takes a free address, or gives ErrExhausted.
func (p *Pool) Allocate() (netip.Addr, error) {
	addr, found := p.advance()
	if !found && p.forgot {
		p.forgot = false
		for _, block := range p.blocks {
			p.lap = append(p.lap, span{block.Range.Addr(), last(block.Range)})
		}
		addr, found = p.advance()
	}
	if !found {
		if addr, found = p.resting.oldest(); !found {
			return addr, ErrExhausted
		}
	}
	return addr, p.space.Reserve(addr)
}

// advance moves along the lap to the next address that is free and not resting.
func (p *Pool) advance() (netip.Addr, bool) {
	for len(p.lap) > 0 {
		addr := p.lap[0].first
		visited := addr
		if excluded, found := p.exclusion(addr); found {
			visited = last(excluded)
		}
		if visited.Less(p.lap[0].last) {
			p.lap[0].first = visited.Next()
		} else {
			p.lap = p.lap[1:]
		}
		if _, usable := p.Find(addr); usable && !p.space.isTaken(addr) && !p.resting.has(addr) {
			return addr, true
		}
	}
	return netip.Addr{}, false
}

func (p *Pool) exclusion(addr netip.Addr) (netip.Prefix, bool) {
	if i := slices.IndexFunc(p.exclude, func(prefix netip.Prefix) bool { return prefix.Contains(addr) }); i >= 0 {
		return p.exclude[i], true
	}
	return netip.Prefix{}, false
}

func (p *Pool) rest(addr netip.Addr, used bool) {
	if _, ours := p.Find(addr); !ours {
		return
	}
	p.resting.push(addr)
	if !used {
		p.resting.order.MoveToFront(p.resting.places[addr])
	}
	if p.resting.order.Len() > maxResting {
		oldest, _ := p.resting.oldest()
		p.resting.remove(oldest)
		p.forgot = true
	}
}

// A queue is a set of addresses in the order they entered it.
type queue struct {
	order  list.List
	places map[netip.Addr]*list.Element
}

func (q *queue) has(addr netip.Addr) bool { return q.places[addr] != nil }

func (q *queue) push(addr netip.Addr) {
	if q.places == nil {
		q.places = make(map[netip.Addr]*list.Element)
	}
	q.places[addr] = q.order.PushBack(addr)
}

func (q *queue) remove(addr netip.Addr) {
	if place := q.places[addr]; place != nil {
		q.order.Remove(place)
		delete(q.places, addr)
	}
}

func (q *queue) oldest() (netip.Addr, bool) {
	if q.order.Len() == 0 {
		return netip.Addr{}, false
	}
	return q.order.Front().Value.(netip.Addr), true
}
