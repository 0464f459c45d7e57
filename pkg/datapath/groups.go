package datapath

import (
	"context"
	"errors"
	"sync"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// attachments counts the users of each of a queue pair's groups, as the card does not.
type attachments struct {
	mu    sync.Mutex
	users map[attachment]int
}

type attachment struct {
	mgid ib.GID
	mlid ib.LID
}

// Attach has the queue pair receive a group, until as many calls of Detach. Any
// goroutine may call either.
func (d *Datagrams) Attach(group subnet.Group) error {
	t, key := &d.attached, attachment{group.MGID, group.MLID}
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := d.QP.Attach(key.mgid, key.mlid); err != nil {
		return err
	}
	if t.users == nil {
		t.users = make(map[attachment]int)
	}
	t.users[key]++
	return nil
}

// Detach undoes Attach, and ignores a group that was not attached.
func (d *Datagrams) Detach(group subnet.Group) {
	t, key := &d.attached, attachment{group.MGID, group.MLID}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.users[key] > 1 {
		t.users[key]--
		return
	}
	delete(t.users, key)
	if err := d.QP.Detach(key.mgid, key.mlid); err != nil && !errors.Is(err, hermon.ErrInvalid) {
		d.worker.engine.Log.WithError(err).Debug("Cannot detach from a multicast group")
	}
}

// HoldGroup holds the membership that join takes, and keeps receiver, unless it is nil,
// attached to the group's MLID, until ctx ends or that fails. seen is called at the
// start and after each change.
func HoldGroup(ctx context.Context, receiver *Datagrams, join func(changed func()) (*subnet.Membership, error), seen func(*subnet.Membership)) error {
	changed := make(chan struct{}, 1)
	membership, err := join(func() { Nudge(changed) })
	if err != nil {
		return err
	}
	defer membership.Leave()
	var attached subnet.Group
	if receiver != nil {
		defer func() { receiver.Detach(attached) }()
	}
	for {
		if group, _ := membership.Group(); receiver != nil {
			if err := receiver.Attach(group); err != nil {
				return err
			}
			receiver.Detach(attached)
			attached = group
		}
		seen(membership)
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		}
	}
}

// Nudge leaves a signal in a channel of capacity one, unless one is there.
func Nudge(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
