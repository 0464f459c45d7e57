package subnet

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A Named is a group that is not IPoIB's, and so has keys of its own.
type Named struct {
	MGID ib.GID
	PKey ib.PKey
	QKey ib.QKey
	// MinMTU is the least that the group may have.
	MinMTU ib.MTU
	// Create makes a missing group, with the MTU, rate and SL of the partition's
	// broadcast group. Without it, the error is ErrNoGroup.
	Create bool
}

// JoinNamed joins a group as a full member, if its keys and MTU are as wanted. Once
// joined, it is made anew as it was if the SM forgets it. changed is as for [Subnet.Join].
func (s *Subnet) JoinNamed(ctx context.Context, want Named, changed func()) (*Membership, error) {
	group, err := s.findNamed(ctx, want)
	if err != nil {
		return nil, fmt.Errorf("find group %s: %w", want.MGID, err)
	}
	if group.QKey != want.QKey || !group.PKey.SamePartition(want.PKey) || group.MTU < want.MinMTU {
		return nil, fmt.Errorf("group %s has Q_Key %s, P_Key %s and MTU %d, but needs %s, %s and at least %d: correct it in the subnet manager's partitions.conf",
			want.MGID, group.QKey, group.PKey, group.MTU.Bytes(), want.QKey, want.PKey.Full(), want.MinMTU.Bytes())
	}
	return s.Join(ctx, group, want.MGID, RoleFull, changed)
}

// findNamed returns the group that exists, or else the one to create.
func (s *Subnet) findNamed(ctx context.Context, want Named) (Group, error) {
	if s.sa == nil {
		return Group{}, fmt.Errorf("%w: %s is a RoCE port, where nobody keeps multicast groups", errors.ErrUnsupported, s.port)
	}
	if err := checkPartition(s.port, want.PKey); err != nil {
		return Group{}, err
	}
	group, err := s.find(ctx, want.MGID)
	if want.Create && errors.Is(err, ErrNoGroup) {
		group, err = s.findBroadcast(ctx, want.PKey.Full())
		group = group.sibling(want.MGID)
		group.QKey = want.QKey
	}
	return group, err
}

// sharer returns the host's interface that may be in a group too. The kernel joins only
// IPoIB's groups, and rdma_cm could not give any other its Q_Key: those go by MAD.
func (s *Subnet) sharer(g *group, since time.Time) (iface hermon.KernelInterface, shared bool, err error) {
	if _, isIPoIB := g.mgid.IPoIBPartition(); !isIPoIB {
		return iface, false, nil
	}
	return s.host.lookup(g.pkey, since)
}
