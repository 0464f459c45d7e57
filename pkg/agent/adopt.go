package agent

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/partition"
)

// adopt takes over what an earlier agent left. Links without a record go, which
// finishes both the ADDs that it died in and the DELs that came while it was away.
func (a *Agent) adopt() error {
	a.attaching.RLock()
	defer a.attaching.RUnlock()
	live, err := a.records.load()
	if err != nil {
		return err
	}
	byPartition := make(map[partition.Key][]record)
	for _, record := range live {
		byPartition[record.Partition] = append(byPartition[record.Partition], record)
	}
	if anchored, found := a.loadAnchor(); found {
		byPartition[anchored.Partition] = append(byPartition[anchored.Partition], anchored)
	}
	var group errgroup.Group
	for key, records := range byPartition {
		group.Go(func() error {
			if err := a.adoptPartition(key, records); err != nil {
				return fmt.Errorf("adopt partition %v: %w", key, err)
			}
			return nil
		})
	}
	return group.Wait()
}

func (a *Agent) adoptPartition(key partition.Key, records []record) error {
	var links []partition.Attachment
	for _, record := range records {
		if !record.isAnchor() {
			links = append(links, record.Link)
		}
	}
	plumbing, gone, err := a.manager.Adopt(key, options(records[0].Network), links)
	if err != nil {
		return err
	}
	site := a.newSite(key, plumbing, records[0].Network)
	adopted := 0
	for _, record := range records {
		if slices.ContainsFunc(gone, func(link partition.Attachment) bool { return link.Link == record.Link.Link }) {
			err = errors.Join(err, a.records.remove(record.Key.ID()))
			continue
		}
		a.use(site, record.Network)
		if record.isAnchor() {
			a.anchor.site = site
		} else {
			site.book.adopt(record.Link.Addresses)
			a.register(&attachment{record, site})
			adopted++
		}
		// These bring nothing down that works, so failing at them is no reason to
		// leave every pod of the node without an agent.
		if err := a.restore(site, record); err != nil {
			a.logFor(record.Key, record.Pod).WithError(err).Error("Cannot restore the network's settings")
		}
	}
	a.config.Log.WithField("partition", key.String()).WithField("pods", adopted).Info("Adopted")
	return err
}
