package partition

import (
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

// What the kernel drops between pods and the instance, apart from the source filters.
const (
	dropLinkRefused = "link_refused"
	dropNoInstance  = "no_instance"
)

// linkDrops adds up the veths' own counts, which go with them.
type linkDrops struct{ ofRemoved, highest uint64 }

// refusals needs Partition.mu.
func (s *side) refusals() uint64 {
	total := s.linkDrops.ofRemoved
	links, _ := netdev.Dump(s.LinkList)  // without them, the last total stands
	isBridge := s.kind == filter.Bridged // the host may have links of any name
	for _, link := range links {
		switch attrs := link.Attrs(); {
		case attrs.Statistics == nil:
		case s.pods[attrs.Index] != nil || isBridge && attrs.Name == nodeName:
			total += attrs.Statistics.RxDropped + attrs.Statistics.TxDropped
		case isBridge && attrs.Name == uplinkName: // the instance counts the other direction
			total += attrs.Statistics.TxDropped
		}
	}
	// A link is out of the list a moment before we hear of its removal.
	s.linkDrops.highest = max(s.linkDrops.highest, total)
	return s.linkDrops.highest
}

// An outage counts the frames that leave the bridge while no socket takes them.
// Partition.mu guards it.
type outage struct {
	lasting bool
	// offered is how many frames had left when lost was last brought up to date.
	offered, lost uint64
}

// noteOutage brings the count up to date, and says whether it goes on. It needs p.mu.
func (p *Partition) noteOutage(lasting bool) {
	o := &p.outage
	if !o.lasting && !lasting {
		return
	}
	fabric, err := p.bridge.LinkByIndex(p.bridge.fabric)
	if err != nil {
		return
	}
	offered := fabric.Attrs().Statistics.RxPackets
	if o.lasting {
		o.lost += offered - o.offered
	}
	o.lasting, o.offered = lasting, offered
}

// kernelDrops needs p.mu.
func (p *Partition) kernelDrops() map[string]uint64 {
	p.noteOutage(p.outage.lasting)
	drops := map[string]uint64{dropNoInstance: p.outage.lost}
	for _, side := range p.sides() {
		drops[dropLinkRefused] += side.refusals()
	}
	return drops
}
