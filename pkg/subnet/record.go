package subnet

import (
	"context"
	"errors"
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// The component masks that Linux sends, which every SA is sure to know.
const (
	leaveMask = ib.MCMemberMGID | ib.MCMemberPortGID | ib.MCMemberJoinState
	// joinMask has too few components to create a group.
	joinMask   = leaveMask | ib.MCMemberPKey
	createMask = joinMask | ib.MCMemberQKey | ib.MCMemberMTUSelector | ib.MCMemberMTU | ib.MCMemberTrafficClass |
		ib.MCMemberRateSelector | ib.MCMemberRate | ib.MCMemberSL | ib.MCMemberFlowLabel | ib.MCMemberHopLimit
)

// A Group is a multicast group as the SA describes it.
type Group struct {
	MGID ib.GID
	MLID ib.LID // zero on RoCE
	PKey ib.PKey
	QKey ib.QKey
	MTU  ib.MTU
	// Address is where to send the group's packets.
	Address hermon.Address
}

// sibling describes another group of the same partition, short of its MLID.
func (g Group) sibling(mgid ib.GID) Group {
	g.MGID, g.Address.DGID, g.MLID, g.Address.DLID = mgid, mgid, 0, 0
	return g
}

func (g Group) record(port ib.GID, state ib.JoinState) []byte {
	return ib.MCMemberRecord{
		MGID: g.MGID, PortGID: port, JoinState: state, Scope: g.MGID.Scope(), PKey: g.PKey, QKey: g.QKey,
		MTUSelector: ib.SelectExactly, MTU: g.MTU, RateSelector: ib.SelectExactly, Rate: g.Address.Rate,
		SL: g.Address.SL, FlowLabel: g.Address.FlowLabel, HopLimit: g.Address.HopLimit, TrafficClass: g.Address.TrafficClass,
	}.Marshal()
}

func readGroup(record []byte) (Group, error) {
	r, err := ib.ParseMCMemberRecord(record)
	if err != nil {
		return Group{}, err
	}
	if !r.MGID.IsMulticast() || !r.MLID.IsMulticast() || !r.MTU.IsValid() || !r.PKey.IsValid() {
		return Group{}, fmt.Errorf("its record of group %s is unusable: MLID %#x, MTU code %d, P_Key %s", r.MGID, r.MLID, r.MTU, r.PKey)
	}
	return Group{
		MGID: r.MGID, MLID: r.MLID, PKey: r.PKey.Full(), QKey: r.QKey, MTU: r.MTU,
		Address: hermon.Address{
			DLID: r.MLID, SL: r.SL, Rate: r.Rate,
			Global: true, DGID: r.MGID, FlowLabel: r.FlowLabel, HopLimit: r.HopLimit, TrafficClass: r.TrafficClass,
		},
	}, nil
}

func (s *Subnet) memberRequest(method ib.Method, mask ib.ComponentMask, group Group, state ib.JoinState) request {
	return request{
		method: method, attribute: ib.AttributeMCMemberRecord, mask: mask,
		record: group.record(s.port.Info().GID, state), patience: s.timing.patience,
	}
}

// set adds state to the port's membership.
func (s *Subnet) set(ctx context.Context, mask ib.ComponentMask, want Group, state ib.JoinState) (got Group, err error) {
	r := s.memberRequest(ib.MethodSet, mask, want, state)
	r.read = func(reply ib.MAD) (err error) {
		if got, err = readGroup(reply.Data); err == nil && (got.MGID != want.MGID || got.PKey != want.PKey) {
			err = fmt.Errorf("asked for group %s in partition %s, it gave %s in %s", want.MGID, want.PKey, got.MGID, got.PKey)
		}
		return err
	}
	err = s.sa.do(ctx, r)
	return got, err
}

// unset takes state from the port's membership, as long as allowed agrees.
func (s *Subnet) unset(ctx context.Context, mgid ib.GID, state ib.JoinState, allowed func() error) error {
	r := s.memberRequest(ib.MethodDelete, leaveMask, Group{MGID: mgid}, state)
	r.allowed = allowed
	if err := s.sa.do(ctx, r); !isRefusal(err) { // a refusal means that the port is no member
		return err
	}
	return nil
}

// table lists the groups that match. No one way to ask for a single group works
// everywhere: mlx4 with SR-IOV drops a Get of this record, and NVIDIA's subnet
// managers with sa_enhanced_trust_model drop a GetTable.
func (s *Subnet) table(ctx context.Context, mask ib.ComponentMask, like Group) (groups []Group, err error) {
	r := s.memberRequest(ib.MethodGetTable, mask, like, 0)
	if mask.Has(ib.MCMemberMGID) {
		if r.instead = ib.MethodGet; s.sa.findByGet.Load() {
			r.method, r.instead = r.instead, r.method
		}
	}
	r.read = func(reply ib.MAD) error {
		records := reply.Records() // without RMPP, padded with zeros to the size of a MAD
		if reply.Method == ib.MethodGet.Response() {
			records = [][]byte{reply.Data}
		}
		for _, record := range records {
			group, err := readGroup(record)
			if err == nil && (!mask.Has(ib.MCMemberMGID) || group.MGID == like.MGID) {
				groups = append(groups, group)
			}
		}
		return nil
	}
	if err := s.sa.do(ctx, r); err != nil && !errors.Is(err, ib.StatusNoRecords) {
		return nil, err
	}
	return groups, nil
}

// find returns the group of that name, or ErrNoGroup.
func (s *Subnet) find(ctx context.Context, mgid ib.GID) (Group, error) {
	groups, err := s.table(ctx, ib.MCMemberMGID, Group{MGID: mgid})
	if err != nil {
		return Group{}, err
	}
	if len(groups) == 0 {
		return Group{}, ErrNoGroup
	}
	return groups[0], nil
}

// Groups lists a partition's IPoIB groups. On RoCE nobody keeps such a list, and
// the error is [errors.ErrUnsupported].
func (s *Subnet) Groups(ctx context.Context, pkey ib.PKey) ([]Group, error) {
	if s.sa == nil {
		return nil, fmt.Errorf("%w: %s is a RoCE port, where nobody keeps a list of multicast groups", errors.ErrUnsupported, s.port)
	}
	all, err := s.table(ctx, ib.MCMemberPKey, Group{PKey: pkey.Full()})
	if err != nil {
		return nil, fmt.Errorf("list the groups of partition %s: %w", pkey.Full(), err)
	}
	var groups []Group
	for _, group := range all {
		if named, isIPoIB := group.MGID.IPoIBPartition(); isIPoIB && named.SamePartition(pkey) {
			groups = append(groups, group)
		}
	}
	return groups, nil
}

func isRefusal(err error) bool {
	var status ib.MADStatus
	return errors.As(err, &status)
}

// explain finds the cause of a refused join, as the SA has one status for most.
func (s *Subnet) explain(want Group, state ib.JoinState, refusal error) error {
	if errors.Is(refusal, ib.StatusNoResources) {
		return fmt.Errorf("%w (%w): use fewer groups, or set consolidate_ipv6_snm_req in OpenSM", ErrGroupLimit, refusal)
	}
	group, err := s.find(s.ctx, want.MGID)
	exists := err == nil
	if errors.Is(err, ErrNoGroup) && state&keepsAlive == 0 {
		return fmt.Errorf("%w (%w)", err, refusal)
	}
	if !exists {
		group = want
	}
	const remedy = "on the partition's line in the subnet manager's partitions.conf"
	switch info := s.port.Info(); {
	case group.MTU > info.MTU:
		return fmt.Errorf("the group's MTU of %d is above the port's %d (%w): lower mtu= %s", group.MTU.Bytes(), info.MTU.Bytes(), refusal, remedy)
	case group.Address.Rate.Mbps() > info.Mbps:
		return fmt.Errorf("the group needs %d Mb/s and the port is slower, at %d (%w): check the link's width and speed, or lower rate= %s",
			group.Address.Rate.Mbps(), info.Mbps, refusal, remedy)
	case exists && !isBroadcast(want.MGID) && group.sibling(want.MGID) != want:
		return fmt.Errorf("the group's Q_Key %s, MTU %d, rate code %d or SL %d differs from the broadcast group's (%w): make them agree %s",
			group.QKey, group.MTU.Bytes(), group.Address.Rate, group.Address.SL, refusal, remedy)
	}
	return fmt.Errorf("the subnet manager refuses (%w): check that GUID %s is a member of partition %s, and read the subnet manager's log",
		refusal, s.port.Info().GID.GUID(), want.PKey)
}

// capabilities is what the SA of one epoch can do.
type capabilities struct {
	epoch        uint64
	sendOnlyFull bool
}

func (s *Subnet) supportsSendOnlyFull() (bool, error) {
	found := capabilities{epoch: s.epoch.Load()}
	if known := s.capabilities.Load(); known != nil && known.epoch == found.epoch {
		return known.sendOnlyFull, nil
	}
	err := s.sa.do(s.ctx, request{
		method: ib.MethodGet, attribute: ib.AttributeClassPortInfo, patience: s.timing.patience,
		read: func(reply ib.MAD) error {
			info, err := ib.ParseClassPortInfo(reply.Data)
			found.sendOnlyFull = info.CapabilityMask2&ib.Capability2SendOnlyFull != 0
			return err
		},
	})
	if err != nil && !isRefusal(err) {
		return false, err
	}
	s.capabilities.Store(&found)
	return found.sendOnlyFull, nil
}
