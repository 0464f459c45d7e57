package kube

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipam"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A source is the ipam.Source of one network.
type source struct {
	holder  *holder
	demands []demand
}

// A wish is for one block more than a demand has. ADDs that run dry together share it.
type wish struct {
	demand
	had     int
	settled chan struct{}
	err     error
}

// source returns once the node holds a block of each of the network's IP families.
func (h *holder) source(ctx context.Context, pkey ib.PKey, network *api.Network) (ipam.Source, error) {
	for _, subnet := range network.Subnets {
		if least := cell(subnet.Addr()).Bits(); subnet.Bits() > least {
			return nil, api.Invalid("subnets", subnet, `nodes claim it in blocks of /%d: widen it, or give "ranges"`, least)
		}
	}
	s := source{h, demandsOf(pkey, network)}
	for _, d := range s.demands {
		if h.touch(d) {
			continue
		}
		if err := h.await(ctx, d, 0); errors.Is(err, ipam.ErrExhausted) {
			return nil, fmt.Errorf(`%w: other nodes hold every block of %v: widen "subnets"; kubectl get addressblocks shows who holds what`, err, d.subnets)
		} else if err != nil {
			return nil, err
		}
	}
	return s, nil
}

// Held implements [ipam.Source].
func (s source) Held() (blocks []ipam.Block) {
	for _, d := range s.demands {
		for _, b := range s.holder.heldFor(d) {
			blocks = append(blocks, ipam.NewBlock(b.CIDR, d.subnets))
		}
	}
	return blocks
}

// Grow implements [ipam.Source].
func (s source) Grow(ctx context.Context, like netip.Addr) error {
	d := s.demands[slices.IndexFunc(s.demands, func(d demand) bool { return d.subnets[0].Addr().Is4() == like.Is4() })]
	return s.holder.await(ctx, d, len(s.holder.heldFor(d)))
}

// touch reports whether the node holds a block of the demand. It keeps one from
// being given back under the ADD that asks, and has the stock looked at.
func (h *holder) touch(d demand) bool {
	defer h.wake.ring()
	held := h.heldFor(d)
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, b := range held {
		if state := h.blocks[b]; state != nil && state.held {
			state.used = time.Now()
			return true
		}
	}
	return false
}

func (h *holder) await(ctx context.Context, d demand, had int) error {
	h.mu.Lock()
	w := h.wishes[d.key()]
	if w == nil {
		w = &wish{demand: d, had: had, settled: make(chan struct{})}
		h.wishes[d.key()] = w
	}
	h.mu.Unlock()
	h.urgent.ring()
	var err error
	select {
	case <-w.settled:
		err = w.err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err == nil || errors.Is(err, ipam.ErrExhausted) {
		return err
	}
	return fmt.Errorf("%w: the node has no free address of %v, and cannot claim a block from the API server: %w", partition.ErrTryLater, d.subnets, err)
}

func (h *holder) settle(w *wish, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.wishes, w.key())
	w.err = err
	close(w.settled)
}
