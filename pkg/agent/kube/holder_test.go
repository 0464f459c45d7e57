package kube

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sirupsen/logrus"
	"go.uber.org/goleak"
	apitypes "k8s.io/apimachinery/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipam"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	testPKey ib.PKey = 0x8010
	testIdle         = 10 * time.Minute
)

// A rig is a holder between a store in memory and an agent's usage, on a fake clock.
type rig struct {
	*testing.T
	*holder
	config  Config
	network *api.Network
	stop    func()

	mu       sync.Mutex
	ours     map[block]bool // false for another node's
	away     bool
	requests int
	taken    []netip.Addr
	onUsage  func()
}

func withRig(t *testing.T, subnet string, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		log := logrus.New()
		log.SetOutput(io.Discard)
		r := &rig{
			T: t, config: Config{RunDir: t.TempDir(), BlockIdle: testIdle, Log: log}, ours: make(map[block]bool), stop: func() {},
			network: &api.Network{Attach: api.Bridged, Addressing: api.BuiltIn, Subnets: []netip.Prefix{netip.MustParsePrefix(subnet)}},
		}
		r.restart()
		defer func() { r.stop() }()
		test(r)
	})
}

func (r *rig) restart() {
	r.stop()
	r.holder = newHolder(r.config, r, newEvents(r.config))
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { r.run(ctx, r.usage) })
	r.stop = func() { cancel(); running.Wait() }
}

func (r *rig) set(change func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change()
}

func (r *rig) usage() (usage map[ib.PKey]agent.Usage) {
	r.set(func() {
		if r.onUsage != nil {
			r.onUsage()
		}
		if len(r.taken) > 0 {
			usage = map[ib.PKey]agent.Usage{testPKey: {Networks: []*api.Network{r.network}, Taken: r.taken}}
		}
	})
	return usage
}

func (r *rig) request(serve func() error) (err error) {
	r.set(func() {
		if r.requests++; r.away {
			err = errors.New("connection refused")
		} else {
			err = serve()
		}
	})
	return err
}

func (r *rig) create(_ context.Context, b block) error {
	return r.request(func() error {
		if _, exists := r.ours[b]; exists {
			return errClaimed
		}
		r.ours[b] = true
		return nil
	})
}

func (r *rig) remove(_ context.Context, b block, _ apitypes.UID) error {
	return r.request(func() error { delete(r.ours, b); return nil })
}

func (r *rig) own(context.Context) (map[block]apitypes.UID, error) { return r.list(true) }

func (r *rig) all(context.Context, ib.PKey) (map[block]apitypes.UID, error) { return r.list(false) }

func (r *rig) list(onlyOurs bool) (map[block]apitypes.UID, error) {
	found := make(map[block]apitypes.UID)
	return found, r.request(func() error {
		for b, ours := range r.ours {
			if ours || !onlyOurs {
				found[b] = "uid"
			}
		}
		return nil
	})
}

func (r *rig) held() []ipam.Block {
	synctest.Wait()
	return source{r.holder, demandsOf(testPKey, r.network)}.Held()
}

// add takes addresses from the node's first block, as that many ADDs would.
func (r *rig) add(count int) block {
	r.Helper()
	s, err := r.source(r.Context(), testPKey, r.network)
	if err != nil {
		r.Fatal(err)
	}
	first := s.Held()[0].Range
	r.set(func() {
		r.taken = nil
		for addr := first.Addr().Next(); len(r.taken) < count; addr = addr.Next() {
			r.taken = append(r.taken, addr)
		}
	})
	r.wake.ring()
	return block{testPKey, first}
}

func (r *rig) want(held, stored int) {
	r.Helper()
	got := len(r.held())
	r.set(func() {
		if got != held || len(r.ours) != stored {
			r.Errorf("%d blocks are held and %d stored, want %d and %d", got, len(r.ours), held, stored)
		}
	})
}

func TestBlocksAreClaimedAheadAndGivenBackWhenLongEmpty(t *testing.T) {
	withRig(t, "fd60::/64", func(r *rig) {
		r.add(10)
		r.want(1, 1)
		r.add(20)
		r.want(2, 2)
		before := r.requests
		time.Sleep(3 * testIdle)
		if r.want(2, 2); r.requests != before {
			r.Errorf("a quiet node made %d requests", r.requests-before)
		}
		r.add(1)
		time.Sleep(testIdle / 2)
		r.want(2, 2)
		time.Sleep(testIdle)
		r.want(1, 1)
		r.add(0)
		time.Sleep(2 * testIdle)
		r.want(0, 0)
	})
}

func TestAnADDThatSlipsInKeepsItsBlock(t *testing.T) {
	withRig(t, "10.0.0.0/16", func(r *rig) {
		b := r.add(0)
		r.set(func() {
			r.onUsage = func() {
				if len(r.where(func(_ block, state holding) bool { return !state.held })) > 0 {
					r.taken = []netip.Addr{b.CIDR.Addr().Next()}
				}
			}
		})
		time.Sleep(2 * testIdle)
		if r.want(1, 1); r.held()[0].Range != b.CIDR {
			r.Errorf("the node now holds %v and not %v", r.held(), b)
		}
	})
}

func TestBlocksOutlastTheAPIServerAndTheAgent(t *testing.T) {
	withRig(t, "10.0.0.0/16", func(r *rig) {
		r.add(0)
		synctest.Wait()
		r.set(func() { r.away, r.requests = true, 0 })
		r.restart()
		time.Sleep(time.Hour)
		r.add(1)
		if r.want(1, 1); r.requests > 130 {
			r.Errorf("%d requests in an hour", r.requests)
		}
		err := source{r.holder, demandsOf(testPKey, r.network)}.Grow(r.Context(), r.taken[0])
		if !errors.Is(err, partition.ErrTryLater) || !strings.Contains(err.Error(), "connection refused") {
			r.Errorf("growing gave %v", err)
		}
	})
}

func TestTheLastFreeBlockIsFoundAndThenNoneIs(t *testing.T) {
	withRig(t, "10.0.0.0/16", func(r *rig) {
		var last block
		r.set(func() {
			for last = range demandsOf(testPKey, r.network)[0].candidates() {
				r.ours[last] = false
			}
			delete(r.ours, last)
		})
		if got := r.add(0); got != last {
			r.Errorf("got %v, want %v", got, last)
		}
		if r.want(1, 2048); r.requests > blindTries+3 {
			r.Errorf("it took %d requests", r.requests)
		}
		err := source{r.holder, demandsOf(testPKey, r.network)}.Grow(r.Context(), last.CIDR.Addr())
		if !errors.Is(err, ipam.ErrExhausted) || (<-r.events.queue).reason != "NoFreeBlock" {
			r.Errorf("growing gave %v", err)
		}
	})
}

func TestABlockDeletedUnderPods(t *testing.T) {
	withRig(t, "10.0.0.0/16", func(r *rig) {
		b := r.add(1)
		r.set(func() { delete(r.ours, b) })
		r.hear(b, false)
		r.want(1, 1)

		r.set(func() { r.ours[b] = false })
		r.hear(b, false)
		if r.want(1, 2); r.held()[0].Range == b.CIDR || (<-r.events.queue).reason != "BlockLost" {
			r.Errorf("the node holds %v after another took %v", r.held(), b)
		}
	})
}

func TestExcludedBlocksAndSmallSubnets(t *testing.T) {
	withRig(t, "10.0.0.0/24", func(r *rig) {
		r.network.Exclude = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/25"), netip.MustParsePrefix("10.0.0.128/26"), netip.MustParsePrefix("10.0.0.224/27")}
		if b := r.add(0); b.CIDR.String() != "10.0.0.192/27" {
			r.Errorf("got %v", b)
		}
		r.network.Subnets = []netip.Prefix{netip.MustParsePrefix("10.1.0.0/28")}
		if _, err := r.source(r.Context(), testPKey, r.network); err == nil || !strings.Contains(err.Error(), "blocks of /27") {
			r.Errorf("got %v", err)
		}
	})
}

func TestAFullSubnetIsSeldomSearchedForTheReserve(t *testing.T) {
	withRig(t, "10.0.0.0/20", func(r *rig) {
		own := r.add(1)
		r.set(func() {
			for b := range demandsOf(testPKey, r.network)[0].candidates() {
				r.ours[b] = b == own
			}
			r.requests = 0
		})
		r.add(20)
		time.Sleep(time.Hour)
		r.set(func() {
			if r.requests > 5*(blindTries+1) {
				r.Errorf("%d requests in an hour", r.requests)
			}
			clear(r.ours)
			r.ours[own] = true
		})
		time.Sleep(searchAgainForPod)
		if err := (source{r.holder, demandsOf(testPKey, r.network)}).Grow(r.Context(), own.CIDR.Addr()); err != nil {
			r.Errorf("a pod that waits got %v", err)
		}
	})
}
