package partition

import (
	"errors"
	"fmt"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/partition/filter"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// A side is a namespace in which pods' veths end: the partition's own for bridged
// pods, and the host's for routed ones.
type side struct {
	*netdev.Namespace
	kind      filter.Kind
	filter    *filter.Filter
	checksums *filter.ChecksumGuard // nil unless the host forwards, and can have one
	watchers  undo.Stack
	claims    undo.Stack   // the watcher of the addresses that pods try
	pods      map[int]*pod // by the index of their link; guarded by Partition.mu
	strays    []int        // pods' links that have no record; guarded by Partition.mu
	linkDrops linkDrops    // guarded by Partition.mu
}

// openSide takes on the pods that a namespace has and attachments lists, and removes
// the others. It needs p.mu, which holds the watchers back until it is done. A side
// returned beside an error is still the caller's to close.
func (p *Partition) openSide(namespace *netdev.Namespace, kind filter.Kind, attachments []Attachment) (*side, error) {
	table, err := filter.Open(namespace.FD(), kind)
	if err != nil {
		return nil, err
	}
	s := &side{Namespace: namespace, kind: kind, filter: table, pods: make(map[int]*pod)}
	lost := func() { p.reviewAll(s) }
	if err := s.keep(s.WatchRemovals(func(link netdev.Sighting) { p.linkRemoved(s, link) }, lost)); err != nil {
		return s, err
	}
	if err := s.keep(s.WatchFarEnds(func(far netdev.Sighting) { p.farEndChanged(s, far) }, lost)); err != nil {
		return s, err
	}
	return s, p.adoptPods(s, attachments)
}

func (s *side) keep(watcher *netdev.Watcher, err error) error {
	if err == nil {
		s.watchers.Push(watcher.Close)
	}
	return err
}

func (p *Partition) adoptPods(s *side, attachments []Attachment) error {
	links, err := netdev.Dump(s.LinkList)
	if err != nil {
		return fmt.Errorf("list pods' links: %w", err)
	}
	installed, err := s.filter.Installed()
	if err != nil {
		return err
	}
	known := make(map[string]Attachment)
	for _, attachment := range attachments {
		known[attachment.Link] = attachment
	}
	ports := make(map[int]filter.Port)
	for _, link := range links {
		attrs := link.Attrs()
		attachment, isKnown := known[attrs.Name]
		switch {
		case isKnown:
			pod, err := adoptPod(attachment, s, attrs, installed[attrs.Index])
			if err != nil {
				return err
			}
			p.adoptGuests(pod)
			p.enrol(pod)
			s.pods[attrs.Index], ports[attrs.Index] = pod, pod.permit()
			p.reviewSoon(pod)
		case strings.HasPrefix(attrs.Name, filter.PodPrefix):
			s.strays = append(s.strays, attrs.Index)
		}
	}
	if p.held { // a predecessor that has tired of waiting may be attaching them
		return s.filter.Install(ports)
	}
	return errors.Join(s.removeStrays(), s.filter.Install(ports))
}

// removeStrays needs Partition.mu.
func (s *side) removeStrays() error {
	var faults []error
	for _, index := range s.strays {
		faults = append(faults, s.Remove(index))
	}
	s.strays = nil
	return errors.Join(faults...)
}
