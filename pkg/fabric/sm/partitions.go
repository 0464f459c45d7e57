package sm

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// Partitions is what a partitions file says. It does not change once read.
type Partitions struct {
	byPKey map[ib.PKey]*partition
	// groups are in the file's order, which decides their MLIDs.
	groups []ib.MCMemberRecord
}

type partition struct {
	pkey ib.PKey
	sl   ib.SL
	// everyone is what ALL gave to the ports that have not been named since.
	everyone membership
	named    map[ib.GUID]membership
	// hasSwitch is set if the switch, and so the manager, is a member.
	hasSwitch bool
}

type membership struct {
	// pkey is the table entry, zero for a port that is no member.
	pkey ib.PKey
	// index0 is the number of the entry that asked for index 0. The last wins.
	index0 int
}

// DefaultPartitions returns what OpenSM sets up when it has no file: every port
// is a full member of the default partition, which has a broadcast group.
func DefaultPartitions() *Partitions {
	p := newPartitions(ib.DefaultPKey)
	p.groups = append(p.groups, defaultGroupFlags.broadcastGroup(ib.DefaultPKey))
	return p
}

func newPartitions(everyone ib.PKey) *Partitions {
	p := &Partitions{byPKey: map[ib.PKey]*partition{}}
	management := p.partition(ib.DefaultPKey)
	management.everyone.pkey, management.hasSwitch = everyone, true
	return p
}

// partition finds or adds a partition.
func (p *Partitions) partition(pkey ib.PKey) *partition {
	if p.byPKey[pkey] == nil {
		p.byPKey[pkey] = &partition{pkey: pkey, named: map[ib.GUID]membership{}}
	}
	return p.byPKey[pkey]
}

// pkeysOf returns a port's table entries, and the one that belongs at index 0.
// They are in the order of OpenSM on a little-endian host: low byte first.
func (p *Partitions) pkeysOf(guid ib.GUID) (pkeys []ib.PKey, first ib.PKey) {
	claim := membership{pkey: ib.DefaultPKey}
	for _, part := range p.byPKey {
		member, isNamed := part.named[guid]
		if !isNamed {
			member = part.everyone
		}
		if member.pkey.IsValid() {
			pkeys = append(pkeys, member.pkey)
		}
		if member.index0 > claim.index0 {
			claim = member
		}
	}
	slices.SortFunc(pkeys, func(a, b ib.PKey) int {
		return cmp.Compare(bits.ReverseBytes16(uint16(a.Limited())), bits.ReverseBytes16(uint16(b.Limited())))
	})
	return pkeys, claim.pkey
}

// isPopulated reports whether a partition has a member whose link is up.
func (p *Partitions) isPopulated(pkey ib.PKey, ports map[ib.GUID]*endPort) bool {
	part := p.byPKey[pkey]
	if part == nil {
		return false
	}
	if part.hasSwitch || part.everyone.pkey.IsValid() && len(ports) > 0 {
		return true
	}
	for guid := range part.named {
		if ports[guid] != nil {
			return true
		}
	}
	return false
}

func (p *Partitions) hasGroup(mgid ib.GID) bool {
	return slices.ContainsFunc(p.groups, func(g ib.MCMemberRecord) bool { return g.MGID == mgid })
}

// checkTablesFit refuses what OpenSM would cut off without failing.
func (p *Partitions) checkTablesFit() error {
	const remedy = "a P_Key table holds %d, the default partition included: take it out of some"
	shared, own := 0, map[ib.GUID]int{}
	for _, part := range p.byPKey {
		if part.everyone.pkey.IsValid() {
			shared++
			continue
		}
		for guid := range part.named {
			own[guid]++
		}
	}
	if shared > PKeyTableLen {
		return fmt.Errorf("ALL is in %d partitions, but "+remedy, shared, PKeyTableLen)
	}
	for guid, count := range own {
		if shared+count > PKeyTableLen {
			return fmt.Errorf("port %s is in %d partitions, but "+remedy, guid, shared+count, PKeyTableLen)
		}
	}
	return nil
}
