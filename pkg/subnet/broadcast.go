package subnet

import (
	"context"
	"errors"
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// slowestRate is 2.5 Gb/s, which every port can do.
const slowestRate ib.Rate = 2

// JoinBroadcast joins a partition's broadcast group as a full member, and creates
// it if no scope has one. changed is as for [Subnet.Join].
func (s *Subnet) JoinBroadcast(ctx context.Context, pkey ib.PKey, changed func()) (*Membership, error) {
	broadcast, err := s.findBroadcast(ctx, pkey.Full())
	if err != nil {
		return nil, fmt.Errorf("find the broadcast group of partition %s: %w", pkey.Full(), err)
	}
	return s.Join(ctx, broadcast, broadcast.MGID, RoleFull, changed)
}

// findBroadcast returns the group that exists, or else the one to create.
func (s *Subnet) findBroadcast(ctx context.Context, pkey ib.PKey) (Group, error) {
	if err := checkPartition(s.port, pkey); err != nil {
		return Group{}, err
	}
	info, mgid := s.port.Info(), ib.BroadcastMGID(pkey, ib.ScopeLink)
	if info.RoCE {
		return directGroup(info, pkey, mgid), nil
	}
	for _, scope := range []ib.Scope{ib.ScopeLink, ib.ScopeSite, ib.ScopeOrganisation, ib.ScopeGlobal} {
		if group, err := s.find(ctx, ib.BroadcastMGID(pkey, scope)); !errors.Is(err, ErrNoGroup) {
			return group, err
		}
	}
	// OpenSM's defaults. Left to choose, the SA would take this port's own MTU and
	// rate, and shut out every lesser port.
	rate := ib.Rate10Gbps
	if info.Mbps < rate.Mbps() {
		rate = slowestRate
	}
	return Group{
		MGID: mgid, PKey: pkey, QKey: ib.IPoIBQKey, MTU: min(info.MTU, ib.MTU2048),
		Address: hermon.Address{Global: true, Rate: rate},
	}, nil
}

func isBroadcast(mgid ib.GID) bool {
	pkey, _ := mgid.IPoIBPartition()
	return mgid == ib.BroadcastMGID(pkey, mgid.Scope())
}
