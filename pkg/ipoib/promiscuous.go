package ipoib

import (
	"context"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// surveyInterval finds new groups where the subnet manager's Reports cannot be had.
const surveyInterval = 5 * time.Second

// SetPromiscuous makes the instance receive every group of the partition, as a
// non-member, which keeps none alive. It is refused where the host shares the
// P_Key, since the kernel would take such memberships for its own leftovers.
func (in *Instance) SetPromiscuous(on bool) error {
	if on {
		ctx, cancel := context.WithTimeout(in.ctx, locateLimit)
		defer cancel()
		broadcast := in.link.Load().broadcast
		trial, err := in.engine.Subnet.Join(ctx, broadcast, broadcast.MGID, subnet.RoleListener, func() {})
		if err != nil {
			return err
		}
		trial.Leave()
	}
	t := &in.joins
	t.mu.Lock()
	defer t.mu.Unlock()
	if on && t.promiscuous == nil && in.ctx.Err() == nil {
		var ctx context.Context
		ctx, t.promiscuous = context.WithCancel(in.ctx)
		in.tasks.Go(func() { in.surveyGroups(ctx) })
	} else if !on && t.promiscuous != nil {
		t.promiscuous()
		t.promiscuous = nil
	}
	return nil
}

func (in *Instance) surveyGroups(ctx context.Context) {
	var following map[ib.GID]bool
	follow := func(groups []subnet.Group) {
		before := following
		following = make(map[ib.GID]bool)
		for _, group := range groups {
			following[group.MGID] = true
		}
		for mgid := range following {
			in.countUser(joinKey{mgid, subnet.RoleListener}, +1)
		}
		for mgid := range before {
			in.countUser(joinKey{mgid, subnet.RoleListener}, -1)
		}
	}
	defer follow(nil)
	for {
		if groups, err := in.engine.Subnet.Groups(ctx, in.config.PKey); err == nil {
			follow(groups)
		}
		select {
		case <-ctx.Done():
			return
		case <-in.joins.changes:
			sleep(ctx, joinRetry) // groups tend to come in bursts
		case <-time.After(surveyInterval):
		}
	}
}
