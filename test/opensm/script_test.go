//go:build opensm

package opensm

import (
	"net/netip"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// The groups ask for less than the ports of either fabric can do, except those
// of "fast", which ask for more.
const scriptPartitions = `
Default=0x7fff, ipoib, mtu=3, rate=2 : ALL=full;
open=0x10, ipoib, mtu=3, rate=2, sl=1, TClass=4, FlowLabel=9 : ALL=full;
tiered=0x20, ipoib, mtu=3, rate=2 : ALL=limited, 0x100005=full;
closed=0x30, ipoib, mtu=3, rate=2 : 0x100005=full, 0x100007=full;
fast=0x40, ipoib, mtu=3, rate=21 : ALL=full;
bare=0x50 : ALL=full;
`

const (
	open, tiered, closed, fast, bare ib.PKey = 0x8010, 0x8020, 0x8030, 0x8040, 0x8050

	// The masks that Linux sends, and the least with which OpenSM creates a group.
	pathMask   ib.ComponentMask = 0x340c
	leaveMask  ib.ComponentMask = 0x10003
	joinMask   ib.ComponentMask = 0x10083
	createMask ib.ComponentMask = 0x173f7
	leastMask  ib.ComponentMask = 0x130c7
)

// A step is a request from host self, and what must come of it.
type step struct {
	what    string
	request ib.MAD
	status  ib.MADStatus
	traps   []ib.Trap
}

func says(what string, request ib.MAD, status ib.MADStatus, traps ...ib.Trap) step {
	return step{what, request, status, traps}
}

func memberMAD(method ib.Method, mask ib.ComponentMask, record ib.MCMemberRecord) ib.MAD {
	return ib.MAD{Method: method, Attribute: ib.AttributeMCMemberRecord, ComponentMask: mask, Data: record.Marshal()}
}

func broadcast(pkey ib.PKey) ib.GID { return ib.BroadcastMGID(pkey, ib.ScopeLink) }

func ipGroup(pkey ib.PKey, address string) ib.GID {
	return ib.IPMulticastMGID(broadcast(pkey), netip.MustParseAddr(address))
}

func pathSteps() []step {
	type record = ib.PathRecord
	ask := func(method ib.Method, mask ib.ComponentMask, r record) ib.MAD {
		r.SGID, r.NumPaths = self.gid(), 1
		return ib.MAD{Method: method, Attribute: ib.AttributePathRecord, ComponentMask: mask, Data: r.Marshal()}
	}
	get := func(to ib.GID, pkey ib.PKey) ib.MAD { return ask(ib.MethodGet, pathMask, record{DGID: to, PKey: pkey}) }
	wishing := func(mask ib.ComponentMask, r record) ib.MAD {
		r.DGID, r.PKey = peer.gid(), open
		return ask(ib.MethodGet, pathMask|mask, r)
	}
	const mtu, rate, lifetime = ib.PathMTUSelector | ib.PathMTU, ib.PathRateSelector | ib.PathRate, ib.PathLifetimeSelector | ib.PathLifetime
	return []step{
		says("capabilities", ib.MAD{Method: ib.MethodGet, Attribute: ib.AttributeClassPortInfo}, ib.StatusOK),
		says("table of capabilities", ib.MAD{Method: ib.MethodGetTable, Attribute: ib.AttributeClassPortInfo}, ib.StatusInvalidRequest),
		says("path between full members", get(peer.gid(), open), ib.StatusOK),
		says("path by the limited key", get(peer.gid(), open.Limited()), ib.StatusOK),
		says("path to itself", get(self.gid(), open), ib.StatusOK),
		says("path from limited to full", get(peer.gid(), tiered), ib.StatusOK),
		says("path between limited members", get(other.gid(), tiered), ib.StatusNoRecords),
		says("path of a limited member to itself", get(self.gid(), tiered), ib.StatusNoRecords),
		says("path of a non-member", get(peer.gid(), closed), ib.StatusNoRecords),
		says("path to an unknown port", get(host{guid: 0xdead}.gid(), open), ib.StatusNoRecords),
		says("path to another subnet", get(ib.NewGID(0xfec0<<48, peer.guid), open), ib.StatusNoRecords),
		says("path in any partition", ask(ib.MethodGet, ib.PathSGID|ib.PathDGID, record{DGID: peer.gid()}), ib.StatusOK),
		says("path with an SL", wishing(ib.PathSL, record{SL: 3}), ib.StatusOK),
		says("path with a traffic class", wishing(0, record{TrafficClass: 4}), ib.StatusOK),
		says("path of an exact MTU", wishing(mtu, record{MTUSelector: ib.SelectExactly, MTU: ib.MTU512}), ib.StatusOK),
		says("path below an MTU", wishing(mtu, record{MTUSelector: ib.SelectLess, MTU: ib.MTU2048}), ib.StatusOK),
		says("path above every MTU", wishing(mtu, record{MTU: ib.MTU4096}), ib.StatusNoRecords),
		says("path of no such MTU", wishing(mtu, record{MTUSelector: ib.SelectExactly, MTU: 9}), ib.StatusInvalidRequest),
		says("path below a rate", wishing(rate, record{RateSelector: ib.SelectLess, Rate: ib.Rate10Gbps}), ib.StatusOK),
		says("path of a lower exact rate", wishing(rate, record{RateSelector: ib.SelectExactly, Rate: 2}), ib.StatusNoRecords),
		says("path below a lifetime", wishing(lifetime, record{LifetimeSelector: ib.SelectLess, Lifetime: 10}), ib.StatusOK),
		says("path with half a service ID", wishing(1, record{}), ib.StatusInsufficientComponents),
		says("table of one path", ask(ib.MethodGetTable, pathMask, record{DGID: peer.gid(), PKey: open}), ib.StatusOK),
		says("table of no path", ask(ib.MethodGetTable, pathMask, record{DGID: peer.gid(), PKey: closed}), ib.StatusOK),
		says("path to a group", ask(ib.MethodGet, ib.PathDGID, record{DGID: broadcast(tiered)}), ib.StatusOK),
		says("path to a group from a non-member", get(broadcast(tiered), tiered), ib.StatusNoRecords),
	}
}

// member returns a request for a group with the parameters of partition open.
func member(method ib.Method, mask ib.ComponentMask, mgid ib.GID, state ib.JoinState, changes ...func(*ib.MCMemberRecord)) ib.MAD {
	pkey, isIP := mgid.IPoIBPartition()
	if !isIP {
		pkey = open
	}
	record := ib.MCMemberRecord{
		MGID: mgid, PortGID: self.gid(), JoinState: state, PKey: pkey, QKey: ib.IPoIBQKey, Scope: ib.ScopeLink,
		MTUSelector: ib.SelectExactly, MTU: ib.MTU1024, RateSelector: ib.SelectExactly, Rate: 2, SL: 1, TrafficClass: 4, FlowLabel: 9,
	}
	for _, change := range changes {
		change(&record)
	}
	return memberMAD(method, mask, record)
}

func join(mgid ib.GID, state ib.JoinState) ib.MAD { return member(ib.MethodSet, joinMask, mgid, state) }

func leave(mgid ib.GID, state ib.JoinState, changes ...func(*ib.MCMemberRecord)) ib.MAD {
	return member(ib.MethodDelete, leaveMask, mgid, state, changes...)
}

func create(mgid ib.GID, state ib.JoinState, changes ...func(*ib.MCMemberRecord)) ib.MAD {
	return member(ib.MethodSet, createMask, mgid, state, changes...)
}

func find(mgid ib.GID) ib.MAD { return member(ib.MethodGet, ib.MCMemberMGID, mgid, 0) }

func findSelf(mgid ib.GID) ib.MAD {
	return member(ib.MethodGet, ib.MCMemberMGID|ib.MCMemberPortGID, mgid, 0)
}

func joinSteps() []step {
	b := broadcast(open)
	return []step{
		says("find a group", find(b), ib.StatusOK),
		says("find a group of another partition", find(broadcast(closed)), ib.StatusNoRecords),
		says("find an absent group", find(broadcast(bare)), ib.StatusNoRecords),
		says("get any group", member(ib.MethodGet, 0, b, 0), ib.StatusTooManyRecords),
		says("table of one group", member(ib.MethodGetTable, ib.MCMemberPKey, b, 0), ib.StatusOK),
		says("table of no group", member(ib.MethodGetTable, ib.MCMemberPKey, broadcast(closed), 0), ib.StatusOK),
		says("not yet a member", findSelf(b), ib.StatusNoRecords),
		says("leave before joining", leave(b, ib.JoinFull), ib.StatusInvalidRequest),
		says("join without a state", join(b, 0), ib.StatusInvalidRequest),
		says("join without a port", member(ib.MethodSet, ib.MCMemberMGID|ib.MCMemberJoinState, b, ib.JoinFull), ib.StatusInsufficientComponents),
		says("join as non-member", join(b, ib.JoinNonMember), ib.StatusOK),
		says("add send-only", join(b, ib.JoinSendOnly), ib.StatusOK),
		says("add send-only-full", join(b, ib.JoinSendOnlyFull), ib.StatusOK),
		says("add full", join(b, ib.JoinFull), ib.StatusOK),
		says("add full again", join(b, ib.JoinFull), ib.StatusOK),
		says("now a member", findSelf(b), ib.StatusOK),
		says("drop two states", leave(b, ib.JoinNonMember|ib.JoinSendOnlyFull), ib.StatusOK),
		says("drop a state too many", leave(b, ib.JoinNonMember|ib.JoinFull), ib.StatusInvalidRequest),
		says("one leave undoes two joins, and takes send-only along", leave(b, ib.JoinFull), ib.StatusOK),
		says("no member any more", findSelf(b), ib.StatusNoRecords),
		says("a configured group stays", find(b), ib.StatusOK),
		says("join as a limited member", join(broadcast(tiered), ib.JoinFull), ib.StatusOK),
		says("join outside the partition", join(broadcast(closed), ib.JoinFull), ib.StatusInvalidRequest),
		says("join a group faster than the port", join(broadcast(fast), ib.JoinFull), ib.StatusInvalidRequest),
	}
}

func creationSteps() []step {
	type record = ib.MCMemberRecord
	g, leaked := ipGroup(open, "239.1.2.3"), ipGroup(open, "ff02::1:3")
	forPeer := func(r *record) { r.PortGID = peer.gid() }
	steps := []step{
		says("too few components", join(g, ib.JoinFull), ib.StatusInsufficientComponents),
		says("create as non-member", create(g, ib.JoinNonMember), ib.StatusInvalidRequest),
		says("create as send-only", create(g, ib.JoinSendOnly), ib.StatusInvalidRequest),
		says("create without a broadcast group", create(ipGroup(bare, "239.1.2.3"), ib.JoinFull), ib.StatusInvalidRequest),
		says("create unlike the broadcast group", create(g, ib.JoinFull, func(r *record) { r.QKey++ }), ib.StatusInvalidRequest),
		says("create faster than the port", create(g, ib.JoinFull, func(r *record) { r.Rate = 21 }), ib.StatusInvalidRequest),
		says("create with a unicast name", create(peer.gid(), ib.JoinFull), ib.StatusInvalidRequest),
		says("create outside the partition", create(ib.GID{0xff, 0x12, 15: 1}, ib.JoinFull, func(r *record) { r.PKey = closed }), ib.StatusInvalidRequest),
		says("create a broadcast group", create(broadcast(bare), ib.JoinFull), ib.StatusOK),
		says("create with the port's MTU and rate", member(ib.MethodSet, leastMask, ipGroup(bare, "224.0.0.1"), ib.JoinFull), ib.StatusOK),
		says("create with a name of the SA's choice", create(ib.GID{}, ib.JoinFull), ib.StatusOK),
		says("create as send-only-full", create(g, ib.JoinSendOnlyFull), ib.StatusOK),
	}
	for _, mismatch := range []struct {
		field  string
		change func(*record)
	}{
		{"Q_Key", func(r *record) { r.QKey++ }},
		{"P_Key", func(r *record) { r.PKey = tiered }},
		{"MTU", func(r *record) { r.MTU = ib.MTU512 }},
		{"rate", func(r *record) { r.Rate = 5 }},
		{"SL", func(r *record) { r.SL++ }},
		{"traffic class", func(r *record) { r.TrafficClass++ }},
		{"flow label", func(r *record) { r.FlowLabel++ }},
		{"hop limit", func(r *record) { r.HopLimit++ }},
		{"port", func(r *record) { r.PortGID = host{guid: 0xdead}.gid() }},
	} {
		steps = append(steps, says("join with another "+mismatch.field, create(g, ib.JoinFull, mismatch.change), ib.StatusInvalidRequest))
	}
	return append(steps,
		says("join from another subnet", create(g, ib.JoinFull, func(r *record) { r.PortGID[1]++ }), ib.StatusInvalidGID),
		says("join for a peer", create(g, ib.JoinFull, forPeer), ib.StatusOK),
		says("add non-member", join(g, ib.JoinNonMember), ib.StatusOK),
		says("stay as non-member only", leave(g, ib.JoinSendOnlyFull), ib.StatusOK),
		says("the last full member leaves", leave(g, ib.JoinFull, forPeer), ib.StatusOK),
		says("a non-member keeps no group", find(g), ib.StatusNoRecords),
		says("create with both full states", create(leaked, ib.JoinFull|ib.JoinSendOnlyFull), ib.StatusOK),
		says("dropping full drops both", leave(leaked, ib.JoinFull), ib.StatusOK),
		says("so the other cannot be dropped", leave(leaked, ib.JoinSendOnlyFull), ib.StatusInvalidRequest),
		says("and the group stays", find(leaked), ib.StatusOK),
	)
}

func reportSteps() []step {
	inform := func(method ib.Method, subscribe bool, trap ib.Trap, qpn ib.QPN, gid ib.GID) ib.MAD {
		return ib.MAD{Method: method, Attribute: ib.AttributeInformInfo, Data: ib.InformInfo{
			GID: gid, FirstLID: ib.AnyLID, Generic: true, Subscribe: subscribe, Trap: trap, QPN: qpn,
			Type: ib.AnyNoticeType, Producer: ib.AnyProducer,
		}.Marshal()}
	}
	const created, deleted = ib.TrapGroupCreated, ib.TrapGroupDeleted
	g, none := ipGroup(open, "239.9.9.9"), ib.GID{}
	return []step{
		says("get a subscription", inform(ib.MethodGet, true, created, 0, none), ib.StatusUnsupportedAttribute),
		says("subscribe to one group", inform(ib.MethodSet, true, created, 0, g), ib.StatusInvalidRequest),
		says("subscribe to key violations", inform(ib.MethodSet, true, 257, 0, none), ib.StatusInvalidRequest),
		says("subscribe to creation", inform(ib.MethodSet, true, created, 0, none), ib.StatusOK),
		says("subscribe to it again", inform(ib.MethodSet, true, created, 0, none), ib.StatusOK),
		says("subscribe to deletion", inform(ib.MethodSet, true, deleted, 0, none), ib.StatusOK),
		says("reported creation", create(g, ib.JoinFull), ib.StatusOK, created),
		says("reported deletion", leave(g, ib.JoinFull), ib.StatusOK, deleted),
		says("a configured group's first member", join(broadcast(open), ib.JoinFull), ib.StatusOK, created),
		says("a configured group's last member", leave(broadcast(open), ib.JoinFull), ib.StatusOK, deleted),
		says("unsubscribe without the QPN", inform(ib.MethodSet, false, created, 0, none), ib.StatusInvalidRequest),
		says("unsubscribe from creation", inform(ib.MethodSet, false, created, ib.ManagementQPN, none), ib.StatusOK),
		says("unreported creation", create(g, ib.JoinFull), ib.StatusOK),
		says("deletion is still reported", leave(g, ib.JoinFull), ib.StatusOK, deleted),
	}
}
