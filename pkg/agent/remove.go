package agent

import (
	"context"
	"errors"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// del removes an attachment, if there is one.
func (a *Agent) del(ctx context.Context, id api.ID) error {
	// The request stands even if the plugin has hung up.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), api.WorkTimeout)
	defer cancel()
	unlock, err := a.attachmentLocks.lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	if at := a.attachment(id); at != nil {
		return a.remove(at, "DEL")
	}
	return a.records.remove(id)
}

// collect removes the attachments of a network that the runtime no longer knows.
func (a *Agent) collect(ctx context.Context, network string, keep []api.ID) error {
	slices.Sort(keep)
	var faults []error
	for _, at := range a.allAttachments() {
		if _, kept := slices.BinarySearch(keep, at.Key.ID()); !kept && at.Key.Network == network {
			faults = append(faults, a.del(ctx, at.Key.ID()))
		}
	}
	return errors.Join(faults...)
}

// linkVanished reconciles: a link goes with its pod's namespace, DEL or no DEL. The
// kernel tells of it, so nothing is polled.
func (a *Agent) linkVanished(_ partition.Key, link partition.Attachment) {
	find := func() *attachment {
		all := a.allAttachments()
		if i := slices.IndexFunc(all, func(at *attachment) bool { return at.Link.Link == link.Link }); i >= 0 {
			return all[i]
		}
		return nil
	}
	a.change(func() {
		at := find()
		if at == nil { // its ADD may be about to register it
			a.attaching.Lock()
			at = find()
			a.attaching.Unlock()
		}
		if at != nil {
			a.discard(at, "its link is gone")
		}
	})
}

// discard removes an attachment on the agent's own account, unless DEL came first.
func (a *Agent) discard(at *attachment, reason string) {
	id := at.Key.ID()
	defer a.attachmentLocks.wait(id)()
	if a.attachment(id) != at {
		return
	}
	if err := a.remove(at, reason); err != nil {
		a.logFor(at.Key, at.Pod).WithError(err).Error("Cannot detach")
	}
}

// remove needs the attachment's lock. If the link or the record cannot be removed,
// the address stays taken and a later DEL tries again.
func (a *Agent) remove(at *attachment, reason string) error {
	if err := at.site.plumbing.Detach(at.Link); err != nil {
		return err
	}
	if err := a.records.remove(at.Key.ID()); err != nil {
		return err
	}
	a.unregister(at)
	at.site.book.free(at.Link.Addresses...)
	log := a.logFor(at.Key, at.Pod)
	if err := at.site.countPromiscuous(at.Network, -1); err != nil {
		log.WithError(err).Warn("Cannot leave promiscuous mode")
	}
	a.leave(at.site)
	log.WithField("reason", reason).Info("Detached")
	return nil
}
