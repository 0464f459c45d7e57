package ipoib

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

const (
	joinRetry    = 200 * time.Millisecond
	maxJoinRetry = 16 * time.Second // as Linux
)

type joinKey struct {
	mgid ib.GID
	role subnet.Role
}

// A join is a group that the instance receives, kept by a goroutine of its own.
type join struct {
	users  int
	cancel context.CancelFunc // nil while the instance has no room for it
	// tried is closed after the first attempt; err is the outcome of the last.
	tried      chan struct{}
	err        error
	membership *subnet.Membership
}

// A joinTable counts the users of each group, and of each attachment to the card.
type joinTable struct {
	mu          sync.Mutex
	joins       map[joinKey]*join
	lastWarning time.Time
	changes     chan struct{}      // some group was created or deleted
	promiscuous context.CancelFunc // nil unless it is on
}

func (t *joinTable) init() {
	t.joins = make(map[joinKey]*join)
	t.changes = make(chan struct{}, 1)
}

func (in *Instance) mgidOf(group netip.Addr) ib.GID {
	return ib.IPMulticastMGID(in.link.Load().broadcast.MGID, group)
}

// want adds a user to a group or takes one away. It does not block.
func (in *Instance) want(group netip.Addr, change int) {
	in.countUser(joinKey{in.mgidOf(group), subnet.RoleFull}, change)
}

// pinSolicitedNode keeps an address findable whether or not a pod reports its group.
func (in *Instance) pinSolicitedNode(addr netip.Addr, change int) {
	if addr.Is6() {
		in.want(solicitedNode(addr), change)
	}
}

func (in *Instance) countUser(key joinKey, change int) {
	t := &in.joins
	t.mu.Lock()
	defer t.mu.Unlock()
	j := t.joins[key]
	if j == nil {
		j = &join{tried: make(chan struct{})}
		t.joins[key] = j
	}
	switch j.users += change; {
	case j.users <= 0:
		if delete(t.joins, key); j.cancel != nil {
			j.cancel()
		}
	case j.cancel != nil || j.err != nil:
	case len(t.joins) > maxGroupsPerInstance:
		in.noteOutcome(key, j, fmt.Errorf("a partition may have %d multicast groups on one node", maxGroupsPerInstance))
	case in.ctx.Err() == nil:
		var ctx context.Context
		ctx, j.cancel = context.WithCancel(in.ctx)
		in.tasks.Go(func() { in.keepJoined(ctx, key, j) })
	}
}

// noteOutcome is called with the table locked.
func (in *Instance) noteOutcome(key joinKey, j *join, err error) {
	if t := &in.joins; err != nil && j.err == nil && in.Health() == nil && time.Since(t.lastWarning) > time.Minute {
		t.lastWarning = time.Now()
		in.log.WithError(err).WithField("mgid", key.mgid).Warn("Cannot receive a multicast group: status lists all such")
	}
	j.err = err
	select {
	case <-j.tried:
	default:
		close(j.tried)
	}
}

func (in *Instance) keepJoined(ctx context.Context, key joinKey, j *join) {
	for delay := joinRetry; ; delay = min(2*delay, maxJoinRetry) {
		err := in.receiveGroup(ctx, key, j)
		if ctx.Err() != nil {
			return
		}
		in.joins.mu.Lock()
		j.membership = nil
		in.noteOutcome(key, j, err)
		in.joins.mu.Unlock()
		if in.Health() != nil { // not the group's fault, and over when the port is back
			delay = joinRetry
		}
		if !sleep(ctx, delay) {
			return
		}
	}
}

// receiveGroup holds a membership, and follows its MLID, until ctx ends or it fails.
func (in *Instance) receiveGroup(ctx context.Context, key joinKey, j *join) error {
	return datapath.HoldGroup(ctx, in.lanes[0].datagrams, func(changed func()) (*subnet.Membership, error) {
		return in.engine.Subnet.Join(ctx, in.link.Load().broadcast, key.mgid, key.role, changed)
	}, func(membership *subnet.Membership) {
		in.joins.mu.Lock()
		defer in.joins.mu.Unlock()
		j.membership = membership
		in.noteOutcome(key, j, nil)
	})
}

// AwaitGroups returns once other hosts can find a pod's IPv6 addresses.
func (in *Instance) AwaitGroups(ctx context.Context, pod MAC) error {
	var groups []netip.Addr
	in.addresses.mu.RLock()
	for addr, h := range in.addresses.held {
		// Nothing waits for a link-local address, so IPv4 pods do not need the SM.
		if h.pod == pod && addr.Is6() && !addr.IsLinkLocalUnicast() && h.tenure != tenureLearned {
			groups = append(groups, solicitedNode(addr))
		}
	}
	in.addresses.mu.RUnlock()
	return in.awaitJoined(ctx, groups...)
}

func (in *Instance) awaitJoined(ctx context.Context, groups ...netip.Addr) error {
	t := &in.joins
	for _, group := range groups {
		t.mu.Lock()
		j := t.joins[joinKey{in.mgidOf(group), subnet.RoleFull}]
		t.mu.Unlock()
		if j == nil {
			continue // released meanwhile
		}
		select {
		case <-j.tried:
		case <-ctx.Done():
			return fmt.Errorf("join group %s: %w", group, ctx.Err())
		}
		t.mu.Lock()
		err := j.err
		t.mu.Unlock()
		if err != nil {
			return fmt.Errorf("join group %s: %w", group, err)
		}
	}
	return nil
}
