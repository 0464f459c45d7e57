package kube

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipam"
)

// restock keeps lowWater addresses free for each network that has pods, and marks the
// blocks that are in use or make up that reserve.
func (h *holder) restock(ctx context.Context, usage map[ib.PKey]agent.Usage) error {
	maps.DeleteFunc(h.inVain, func(_ string, when time.Time) bool { return time.Since(when) > searchAgainForReserve })
	h.markUsed(h.where(func(b block, _ holding) bool { return isUsed(b, usage) })...)
	for pkey, use := range usage {
		taken := takenSet(use)
		for _, network := range use.Networks {
			for _, d := range demandsOf(pkey, network) {
				free := 0
				for _, inUse := range []bool{true, false} {
					for _, b := range h.heldFor(d) {
						if isUsed(b, usage) == inUse && free < lowWater {
							free += d.usable(b, taken)
							h.markUsed(b)
						}
					}
				}
				if free >= lowWater {
					continue
				}
				if err := h.claim(ctx, d, searchAgainForReserve); err != nil && !errors.Is(err, ipam.ErrExhausted) {
					return err
				}
			}
		}
	}
	return nil
}

func (h *holder) markUsed(blocks ...block) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, b := range blocks {
		h.blocks[b].used = time.Now()
	}
}

// giveBack deletes the blocks that have long been empty. Each is first withdrawn from
// the agent and only then found unused, so no ADD can slip in between.
func (h *holder) giveBack(ctx context.Context, usage func() map[ib.PKey]agent.Usage) error {
	isIdle := func(_ block, state holding) bool { return state.held && time.Since(state.used) >= h.idle }
	if len(h.where(isIdle)) == 0 {
		return nil
	}
	// While the API server is away this fails, and the node keeps all that it has.
	own, err := h.resync(ctx)
	if err != nil {
		return err
	}
	for _, b := range h.where(isIdle) {
		h.mu.Lock()
		withdrawn := isIdle(b, *h.blocks[b])
		h.blocks[b].held = !withdrawn
		h.mu.Unlock()
		if !withdrawn || isUsed(b, usage()) {
			h.hold(b)
			continue
		}
		if err := h.save(); err != nil {
			return err
		}
		if err := h.store.remove(ctx, b, own[b]); err != nil {
			return err
		}
		h.forget(b)
		h.logFor(b).Info("Gave back a block")
	}
	return nil
}

// regain claims again the blocks that were deleted under running pods, as they are
// when a node registers anew.
func (h *holder) regain(ctx context.Context, usage func() map[ib.PKey]agent.Usage) error {
	for _, b := range h.where(func(_ block, state holding) bool { return !state.held }) {
		if !isUsed(b, usage()) {
			h.forget(b)
			continue
		}
		if time.Since(h.inVain[b.name()]) < searchAgain {
			continue
		}
		err := h.store.create(ctx, b)
		if errors.Is(err, errClaimed) {
			h.inVain[b.name()] = time.Now()
			h.events.warnNode("BlockLost", fmt.Sprintf("another node has claimed %v in partition %v while pods here have addresses of it: delete those pods", b.CIDR, b.PKey))
			continue
		} else if err != nil {
			return err
		}
		h.hold(b)
		h.logFor(b).Warn("Claimed again a block that was deleted while in use")
		if err := h.save(); err != nil {
			return err
		}
	}
	return nil
}

func (h *holder) forget(b block) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.blocks, b)
}
