package subnet

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// After a port event the host's interfaces lose their carrier for a moment, so
// for a while they are watched closely.
const (
	closeWatchPeriod = 200 * time.Millisecond
	closeWatchLooks  = 25
)

// A host is the view of the kernel's own IPoIB interfaces on the port.
type host struct {
	kernel   hermon.KernelGroups
	log      logrus.FieldLogger
	changed  func(ib.PKey)
	noRDMACM sync.Once

	mu         sync.Mutex
	interfaces map[ib.PKey]hermon.KernelInterface // the best of each partition
	listed     time.Time
	err        error
}

// lookup returns the host's interface in a partition, from a listing begun after
// since. A burst of joins thus shares one. With an error comes the last good view.
func (h *host) lookup(pkey ib.PKey, since time.Time) (iface hermon.KernelInterface, shared bool, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.listed.After(since) {
		h.list()
	}
	iface, shared = h.interfaces[pkey]
	return iface, shared, h.err
}

func (h *host) list() {
	h.listed = time.Now()
	all, err := h.kernel.Interfaces()
	if err != nil && h.err == nil {
		h.log.WithError(err).Warn("Cannot list the host's IPoIB interfaces: no multicast group is left meanwhile")
	}
	if h.err = err; err != nil {
		return
	}
	old := h.interfaces
	h.interfaces = make(map[ib.PKey]hermon.KernelInterface, len(all))
	for _, iface := range all {
		// Among equals the oldest, so that the choice does not depend on their order.
		best, found := h.interfaces[iface.PKey.Full()]
		if !found || cmp.Or(liveliness(iface)-liveliness(best), best.Index-iface.Index) > 0 {
			h.interfaces[iface.PKey.Full()] = iface
		}
	}
	for pkey, iface := range h.interfaces {
		if old[pkey] != iface {
			h.changed(pkey)
		}
		delete(old, pkey)
	}
	for pkey := range old {
		h.changed(pkey)
	}
}

func liveliness(iface hermon.KernelInterface) int {
	switch {
	case iface.Up:
		return 2
	case iface.Off:
		return 0
	}
	return 1
}

func (s *Subnet) hostChanged(pkey ib.PKey) {
	if s.abandoned.Load() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, g := range s.groups {
		if g.pkey == pkey {
			g.doubt()
			g.repeatIn(s.timing.guard) // an interface that has gone may still be leaving its groups
			s.wake(g)
		}
	}
}

// watchHost notices interfaces that come and go, and starts the joins that are due
// to be repeated. It is apart from guard, which a silent SA holds up.
func (s *Subnet) watchHost(ctx context.Context) {
	for closeLooks := 0; ; closeLooks = max(closeLooks-1, 0) {
		period := s.timing.guard
		if closeLooks > 0 {
			period = min(period, closeWatchPeriod)
		}
		select {
		case <-time.After(jitter(period)):
		case <-s.wakeHost:
			closeLooks = closeWatchLooks
			continue
		case <-ctx.Done():
			return
		}
		if now := time.Now(); s.repeatJoins(now) {
			_, _, _ = s.host.lookup(ib.DefaultPKey, now) // it reports changes and errors itself
		}
	}
}

// repeatJoins reports whether there are any groups.
func (s *Subnet) repeatJoins(now time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, g := range s.groups {
		if !g.repeatAt.IsZero() && g.repeatAt.Before(now) {
			g.repeatAt = time.Time{}
			g.doubt()
			s.wake(g)
		}
	}
	return len(s.groups) > 0
}
