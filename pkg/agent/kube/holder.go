package kube

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	apitypes "k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipam"
)

const (
	minBackoff = time.Second
	maxBackoff = 30 * time.Second
	// How long a search that found nothing stands: for an ADD that waits, for a lost
	// block, and for the reserve. In a full subnet, every node lists every block for that.
	searchAgainForPod     = 2 * time.Second
	searchAgain           = time.Minute
	searchAgainForReserve = 15 * time.Minute
)

// A holder keeps the node's blocks. One loop makes every request, so its own creations
// and deletions never race with its lists; the watch only tells it when to list.
type holder struct {
	store  store
	memo   memo[[]block]
	idle   time.Duration
	events *events
	log    logrus.FieldLogger
	// urgent also cuts short the pause after a failure.
	wake, urgent bell
	// recall waits for the first use, when the previous agent has stopped writing.
	recall func()
	// inVain is when each search last found nothing. It is the loop's.
	inVain map[string]time.Time

	mu      sync.Mutex
	blocks  map[block]*holding
	wishes  map[string]*wish
	rumours map[block]bool // whether the watch last saw the block exist
	unsure  bool
}

type holding struct {
	// held is false for a block that the node has lost while pods may still use it.
	held bool
	used time.Time // when it last had a pod or was needed in reserve
}

func newHolder(config Config, blocks store, events *events) *holder {
	h := &holder{
		store: blocks, memo: newMemo[[]block](config, "blocks.json"), idle: config.BlockIdle, events: events, log: config.Log,
		wake: newBell(), urgent: newBell(), inVain: make(map[string]time.Time),
		blocks: make(map[block]*holding), wishes: make(map[string]*wish), rumours: make(map[block]bool), unsure: true,
	}
	h.recall = sync.OnceFunc(func() {
		for _, b := range h.memo.read() {
			h.hold(b)
		}
	})
	return h
}

func (h *holder) hold(b block) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if state := h.blocks[b]; state == nil || !state.held {
		h.blocks[b] = &holding{held: true, used: time.Now()}
	}
}

// where lists blocks in the order of their addresses.
func (h *holder) where(test func(block, holding) bool) (found []block) {
	h.recall()
	h.mu.Lock()
	defer h.mu.Unlock()
	for b, state := range h.blocks {
		if test(b, *state) {
			found = append(found, b)
		}
	}
	slices.SortFunc(found, func(a, b block) int { return a.CIDR.Addr().Compare(b.CIDR.Addr()) })
	return found
}

func (h *holder) heldFor(d demand) []block {
	return h.where(func(b block, state holding) bool { return state.held && d.covers(b) })
}

func (h *holder) save() error {
	return h.memo.write(h.where(func(_ block, state holding) bool { return state.held }))
}

func (h *holder) hear(b block, exists bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.rumours[b] = exists
	h.wake.ring()
}

func (h *holder) doubt() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.unsure = true
	h.urgent.ring()
}

// takeDoubt reports whether the store may differ from what the node believes.
func (h *holder) takeDoubt() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	unsure := h.unsure
	for b, exists := range h.rumours {
		unsure = unsure || exists != (h.blocks[b] != nil && h.blocks[b].held)
	}
	clear(h.rumours)
	h.unsure = false
	return unsure
}

func (h *holder) pending() []*wish {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Values(h.wishes))
}

func (h *holder) run(ctx context.Context, usage func() map[ib.PKey]agent.Usage) {
	h.recall()
	for backoff := minBackoff; ctx.Err() == nil; {
		wake, pause := h.wake, min(h.idle/2, maxBackoff)
		switch err := h.step(ctx, usage); {
		case err == nil:
			backoff = minBackoff
		case errors.Is(err, errUnregistered): // the watch of nodes rings when that changes
			wake, pause = nil, maxBackoff
		default:
			if backoff == minBackoff && ctx.Err() == nil {
				h.log.WithError(err).Warn("Cannot reach the address blocks, and going by those that the node holds")
			}
			// A request that failed may have taken effect all the same.
			h.mu.Lock()
			h.unsure = true
			h.mu.Unlock()
			for _, w := range h.pending() {
				h.settle(w, err)
			}
			wake, pause, backoff = nil, wait.Jitter(backoff, 1), min(2*backoff, maxBackoff)
		}
		select {
		case <-wake:
		case <-h.urgent:
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

func (h *holder) step(ctx context.Context, usage func() map[ib.PKey]agent.Usage) error {
	if h.takeDoubt() {
		if _, err := h.resync(ctx); err != nil {
			return err
		}
	}
	if err := h.regain(ctx, usage); err != nil {
		return err
	}
	for _, w := range h.pending() {
		var err error
		if len(h.heldFor(w.demand)) <= w.had {
			if err = h.claim(ctx, w.demand, searchAgainForPod); err != nil && !errors.Is(err, ipam.ErrExhausted) {
				return err
			}
		}
		h.settle(w, err)
	}
	if err := h.restock(ctx, usage()); err != nil {
		return err
	}
	return h.giveBack(ctx, usage)
}

// resync makes the store's list the node's.
func (h *holder) resync(ctx context.Context) (map[block]apitypes.UID, error) {
	own, err := h.store.own(ctx)
	if err != nil {
		return nil, err
	}
	for b := range own {
		h.hold(b)
	}
	h.mu.Lock()
	for b, state := range h.blocks {
		_, state.held = own[b]
	}
	h.mu.Unlock()
	return own, h.save()
}

// claim gets one more block, unless a search came to nothing within rest.
func (h *holder) claim(ctx context.Context, d demand, rest time.Duration) error {
	if time.Since(h.inVain[d.key()]) < rest {
		return ipam.ErrExhausted
	}
	own := h.heldFor(d)
	b, err := d.claim(ctx, h.store, func(b block) bool { return slices.Contains(own, b) })
	if errors.Is(err, ipam.ErrExhausted) {
		h.inVain[d.key()] = time.Now()
		h.events.warnNode("NoFreeBlock", fmt.Sprintf(`every block of %v in partition %v is claimed: widen "subnets"`, d.subnets, d.pkey))
	}
	if err != nil {
		return err
	}
	h.hold(b)
	h.logFor(b).Info("Claimed a block")
	return h.save()
}

func (h *holder) logFor(b block) logrus.FieldLogger {
	return h.log.WithField("pkey", b.PKey).WithField("block", b.CIDR)
}

func isUsed(b block, usage map[ib.PKey]agent.Usage) bool {
	return slices.ContainsFunc(usage[b.PKey].Taken, b.CIDR.Contains)
}

func takenSet(use agent.Usage) map[netip.Addr]bool {
	taken := make(map[netip.Addr]bool, len(use.Taken))
	for _, addr := range use.Taken {
		taken[addr] = true
	}
	return taken
}
