package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/eoib"
	"github.com/ib-cni/ib-cni/pkg/ipam"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A book gives out a partition's addresses: each one free on this node, by the
// ipam.Space, and unanswered on the fabric, by a probe.
type book struct {
	patience time.Duration // see timing.freed
	log      logrus.FieldLogger
	probes   sync.WaitGroup

	// Set by open, for as long as the site lives.
	fabric claimer
	ctx    context.Context
	cancel context.CancelFunc

	mu     sync.Mutex
	space  ipam.Space
	plans  map[string]*plan
	stocks []*stock
	// foreign holds the addresses that others answered for. They stay taken in the
	// space until there are no others left to try.
	foreign map[netip.Addr]bool
	freed   chan struct{} // closed and replaced when a pod gives an address back
}

func newBook(patience time.Duration, log logrus.FieldLogger) *book {
	return &book{patience: patience, log: log, plans: make(map[string]*plan), foreign: make(map[netip.Addr]bool), freed: make(chan struct{})}
}

func (b *book) open(fabric claimer) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.fabric = fabric
	b.ctx, b.cancel = context.WithCancel(context.Background())
}

// close ends the probes and gives up the addresses that no pod has.
func (b *book) close() {
	b.mu.Lock()
	b.cancel()
	b.mu.Unlock()
	b.probes.Wait()
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, s := range b.stocks {
		b.trim(s, 0)
	}
	b.forgetForeign()
}

// plan returns the plan of a name. If there is none, create makes it.
func (b *book) plan(name string, create func(*ipam.Space) *plan) *plan {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.plans[name] == nil {
		b.plans[name] = create(&b.space)
		b.stocks = append(b.stocks, b.plans[name].stocks...)
	}
	return b.plans[name]
}

func (b *book) blocks(p *plan) (blocks []ipam.Block) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, s := range p.stocks {
		blocks = append(blocks, s.pool.Blocks()...)
	}
	return blocks
}

// claim gets the named addresses and one from each stock, all at once, or none.
func (b *book) claim(ctx context.Context, named []netip.Prefix, stocks []*stock, window time.Duration) ([]netip.Prefix, error) {
	claimed := make([]netip.Prefix, len(named)+len(stocks))
	group, ctx := errgroup.WithContext(ctx)
	for i := range claimed {
		group.Go(func() error {
			return b.whileShort(ctx, func() (err error) {
				if i >= len(named) {
					claimed[i], err = b.claimAny(ctx, stocks[i-len(named)])
				} else if err = b.claimNamed(ctx, named[i].Addr(), window); err == nil {
					claimed[i] = named[i]
				}
				return err
			})
		})
	}
	if err := group.Wait(); err != nil {
		b.free(slices.DeleteFunc(claimed, func(prefix netip.Prefix) bool { return !prefix.IsValid() })...)
		return nil, err
	}
	slices.SortStableFunc(claimed, func(a, b netip.Prefix) int { return a.Addr().BitLen() - b.Addr().BitLen() })
	return claimed, nil
}

// whileShort repeats an attempt that this node's own pods stand in the way of, for
// as long as they may be dead ones that have yet to be noticed.
func (b *book) whileShort(ctx context.Context, attempt func() error) error {
	var timeout <-chan time.Time
	for {
		b.mu.Lock()
		freed := b.freed
		b.mu.Unlock()
		err := attempt()
		if !errors.Is(err, ipam.ErrExhausted) && !errors.Is(err, ipam.ErrTaken) {
			return err
		}
		if timeout == nil {
			timeout = time.After(b.patience)
		}
		select {
		case <-freed:
		case <-timeout:
			return err
		case <-ctx.Done():
			return err
		}
	}
}

// A takenError says that a pod on this node, or the node, has an address.
type takenError struct{ addr netip.Addr }

func (e takenError) Error() string { return fmt.Sprintf("%v is %v", e.addr, ipam.ErrTaken) }
func (e takenError) Unwrap() error { return ipam.ErrTaken }

func (b *book) claimNamed(ctx context.Context, addr netip.Addr, window time.Duration) error {
	b.mu.Lock()
	spare := b.takeSpare(func(spare netip.Addr) bool { return spare == addr })
	ours := spare != nil || b.foreign[addr] || b.space.Reserve(addr) == nil
	delete(b.foreign, addr)
	b.mu.Unlock()
	if !ours {
		return takenError{addr}
	}
	if spare != nil {
		return b.await(ctx, spare)
	}
	err := b.fabric.Claim(ctx, addr, window)
	if err != nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.space.Release(addr)
	}
	return err
}

// adopt takes over addresses that are in use already, so there is nothing to probe.
func (b *book) adopt(addresses []netip.Prefix) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, address := range addresses {
		if err := b.space.Reserve(address.Addr()); err != nil {
			b.log.WithField("address", address.String()).Error("Two records hold one address")
		}
		b.fabric.Defend(address.Addr())
	}
}

// free gives back addresses that claim or adopt took.
func (b *book) free(addresses ...netip.Prefix) {
	if len(addresses) == 0 {
		return
	}
	for _, address := range addresses {
		b.fabric.Release(address.Addr())
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, address := range addresses {
		b.space.Release(address.Addr())
	}
	close(b.freed)
	b.freed = make(chan struct{})
}

func (b *book) forgetForeign() {
	for addr := range b.foreign {
		b.space.Release(addr)
	}
	clear(b.foreign)
	for _, s := range b.stocks {
		s.misses = 0
	}
}

// isConflict reports whether a claim failed because somebody has the address.
func isConflict(err error) bool {
	_, onFabric := errors.AsType[*ipoib.ConflictError](err)
	_, onEthernet := errors.AsType[*eoib.ConflictError](err)
	return onFabric || onEthernet || errors.Is(err, partition.ErrInUse)
}
