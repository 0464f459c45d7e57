package hermontest

import (
	"errors"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

var testGroup = ib.IPMulticastMGID(ib.BroadcastMGID(ib.DefaultPKey, ib.ScopeLink), netip.MustParseAddr("239.255.77.1"))

// join makes the port a member of a group until the test ends, and returns the
// group's address.
func (h *host) join(mgid ib.GID) hermon.Address {
	h.t.Helper()
	address := hermon.Address{Global: true, DGID: mgid, HopLimit: 1}
	info := h.port.Info()
	if info.RoCE {
		return address
	}
	record := ib.MCMemberRecord{MGID: mgid, PortGID: info.GID, QKey: qkey, PKey: ib.DefaultPKey, JoinState: ib.JoinFull}
	const membership = ib.MCMemberMGID | ib.MCMemberPortGID | ib.MCMemberJoinState
	const creation = ib.MCMemberQKey | ib.MCMemberPKey | ib.MCMemberSL | ib.MCMemberFlowLabel | ib.MCMemberTrafficClass
	address.DLID = h.askSA(ib.MethodSet, membership|creation, record).MLID
	h.t.Cleanup(func() { h.askSA(ib.MethodDelete, membership, record) })
	return address
}

func (h *host) askSA(method ib.Method, mask ib.ComponentMask, record ib.MCMemberRecord) ib.MCMemberRecord {
	h.t.Helper()
	channel, err := h.port.OpenSA()
	check(h.t, err)
	hangUp := sync.OnceFunc(func() { _ = channel.Close() })
	defer hangUp()
	defer time.AfterFunc(patience, hangUp).Stop()

	info := h.port.Info()
	index, _, _ := info.FindPKey(ib.DefaultPKey)
	sa := hermon.MADAddress{DLID: info.SMLID, SL: info.SMSL, QPN: ib.ManagementQPN, QKey: ib.ManagementQKey, PKeyIndex: index}
	if info.NeedsGRH {
		const wellKnownGUID = 0x0200000000000002
		sa.Global, sa.DGID = true, ib.NewGID(info.GID.SubnetPrefix(), wellKnownGUID)
	}
	request := ib.MAD{Method: method, TID: 1, Attribute: ib.AttributeMCMemberRecord, ComponentMask: mask, Data: record.Marshal()}
	check(h.t, channel.Send(sa, request.Marshal(), patience))
	for {
		packet, _, err := channel.Receive()
		check(h.t, err)
		answer, err := ib.ParseMAD(packet)
		check(h.t, err)
		if answer.Method != method.Response() {
			continue
		}
		if answer.Status != ib.StatusOK {
			h.t.Fatalf("%s of %s: %v", method, record.MGID, answer.Status)
		}
		record, err = ib.ParseMCMemberRecord(answer.Data)
		check(h.t, err)
		return record
	}
}

func (e *endpoint) attach(group hermon.Address) {
	e.t.Helper()
	check(e.t, e.Attach(group.DGID, group.DLID))
	e.t.Cleanup(func() {
		if err := e.Detach(group.DGID, group.DLID); err != nil && !errors.Is(err, hermon.ErrInvalid) {
			e.t.Error(err)
		}
	})
}

func testMulticast(t *testing.T, a, b *host) {
	group := a.join(testGroup)
	if other := b.join(testGroup); other != group {
		t.Fatalf("one group has the addresses %+v and %+v", group, other)
	}
	sender, remote := pair(hermon.UD, a, b)
	neighbour, leaver := pair(hermon.UD, a, b)
	_, outsider := pair(hermon.UD, a, b)
	sender.ah, sender.attr.RemoteQPN = a.handle(group), ib.MulticastQPN
	outsider.offer(1, 200)

	// The sender hears itself, and so does another queue pair on its port.
	members := []*endpoint{sender, neighbour, remote, leaver}
	offered := make(map[*endpoint][][]byte)
	for _, member := range members {
		member.attach(group)
		offered[member] = member.offer(3, 200)
	}
	remote.attach(group) // which must not double its copies
	wantDelivery := func(id hermon.WorkID, members []*endpoint) {
		t.Helper()
		message := sender.send(200)
		for _, member := range members {
			got, grh := member.wantMessage(offered[member], id, message), offered[member][id]
			if !got.HasGRH || got.SourceQPN != sender.Number() || ib.SourceGID(grh) != a.port.Info().GID || ib.DestinationGID(grh) != testGroup {
				t.Fatalf("got %+v from %s to %s", got, ib.SourceGID(grh), ib.DestinationGID(grh))
			}
		}
	}
	wantDelivery(0, members)
	check(t, leaver.Detach(group.DGID, group.DLID))
	wantDelivery(1, members[:3])
	for _, e := range append(members, outsider) {
		e.wantNothing(e.Granted().ReceiveCQ)
	}

	wantError(t, "detaching twice", leaver.Detach(group.DGID, group.DLID), hermon.ErrInvalid)
	wantError(t, "attaching to a port's GID", leaver.Attach(a.port.Info().GID, group.DLID), hermon.ErrInvalid)
	wantError(t, "attaching RC", a.endpoint(a.config(hermon.RC)).Attach(group.DGID, group.DLID), hermon.ErrInvalid)
}
