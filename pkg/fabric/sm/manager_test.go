package sm

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// Port 1 is a full member, 2 and 3 are limited, and 4 is outside.
const (
	testConf         = "a=0x10, ipoib, sl=3 : 1=full, 2, 3;"
	testPKey ib.PKey = 0x8010
)

var testBroadcast = ib.BroadcastMGID(testPKey, ib.ScopeLink)

func testPort(guid ib.GUID) Port {
	return Port{GUID: guid, GID: ib.NewGID(ib.DefaultSubnetPrefix, guid), LID: ib.LID(guid) + 0x10, MTU: ib.MTU4096, Rate: 16}
}

func testGroup(n int) ib.GID {
	return ib.IPMulticastMGID(testBroadcast, netip.AddrFrom4([4]byte{239, 0, byte(n >> 8), byte(n)}))
}

type subnet struct {
	*Manager
	t testing.TB
}

func newSubnet(t testing.TB) subnet {
	s := subnet{New(parse(t, testConf)), t}
	for guid := range ib.GUID(4) {
		s.AddPort(testPort(guid + 1))
	}
	return s
}

func (s subnet) expect(from ib.GUID, request ib.MAD, want ib.MADStatus) ib.MAD {
	s.t.Helper()
	answer, err := ib.ParseMAD(s.Handle(from, request.Marshal()))
	if err != nil || answer.Status != want {
		s.t.Fatalf("%s %s from %s: got %v, %v, want %v", request.Method, request.Attribute, from, answer.Status, err, want)
	}
	return answer
}

func memberMAD(method ib.Method, guid ib.GUID, mgid ib.GID, state ib.JoinState) ib.MAD {
	record := ib.MCMemberRecord{MGID: mgid, PortGID: testPort(guid).GID, JoinState: state, PKey: testPKey, QKey: ib.IPoIBQKey, SL: 3}
	return ib.MAD{Method: method, Attribute: ib.AttributeMCMemberRecord, ComponentMask: createComponents, Data: record.Marshal()}
}

func (s subnet) join(guid ib.GUID, mgid ib.GID, state ib.JoinState, want ib.MADStatus) ib.MCMemberRecord {
	s.t.Helper()
	record, _ := ib.ParseMCMemberRecord(s.expect(guid, memberMAD(ib.MethodSet, guid, mgid, state), want).Data)
	return record
}

func (s subnet) leave(guid ib.GUID, mgid ib.GID, state ib.JoinState) {
	s.t.Helper()
	s.expect(guid, memberMAD(ib.MethodDelete, guid, mgid, state), ib.StatusOK)
}

func pathMAD(from, to ib.GUID) ib.MAD {
	record := ib.PathRecord{SGID: testPort(from).GID, DGID: testPort(to).GID, PKey: testPKey}
	return ib.MAD{Method: ib.MethodGet, Attribute: ib.AttributePathRecord, ComponentMask: ib.PathSGID | ib.PathDGID | ib.PathPKey, Data: record.Marshal()}
}

func subscription(trap ib.Trap) ib.MAD {
	info := ib.InformInfo{FirstLID: ib.AnyLID, Generic: true, Subscribe: true, Type: ib.AnyNoticeType, Trap: trap, Producer: ib.AnyProducer}
	return ib.MAD{Method: ib.MethodSet, Attribute: ib.AttributeInformInfo, Data: info.Marshal()}
}

func expectEqual[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestPathsFollowMembershipAndTheLesserPort(t *testing.T) {
	s := newSubnet(t)
	slow := testPort(2)
	slow.LID, slow.MTU, slow.Rate = 0x99, ib.MTU1024, 7
	s.AddPort(slow)
	path, _ := ib.ParsePathRecord(s.expect(1, pathMAD(1, 2), ib.StatusOK).Data)
	expectEqual(t, "path", path, ib.PathRecord{
		SGID: testPort(1).GID, SLID: 0x11, DGID: slow.GID, DLID: 0x99, PKey: testPKey, SL: 3, Reversible: true,
		MTU: ib.MTU1024, Rate: 7, Lifetime: subnetTimeout,
		MTUSelector: ib.SelectExactly, RateSelector: ib.SelectExactly, LifetimeSelector: ib.SelectExactly,
	})
	s.join(2, testBroadcast, ib.JoinFull, ib.StatusInvalidRequest) // its MTU is too small

	s.expect(2, pathMAD(2, 3), ib.StatusNoRecords)
	s.expect(4, pathMAD(4, 1), ib.StatusNoRecords)
	s.expect(4, pathMAD(1, 2), ib.StatusNoRecords)
	all := pathMAD(1, 0)
	all.Method, all.ComponentMask = ib.MethodGetTable, ib.PathSGID
	expectEqual(t, "paths from port 1", len(s.expect(1, all, ib.StatusOK).Records()), 3)
	s.RemovePort(2)
	s.expect(1, pathMAD(1, 2), ib.StatusNoRecords)
}

func TestForwardingFollowsReceivers(t *testing.T) {
	type forwarding = map[ib.LID][]ib.GUID
	s, mgid := newSubnet(t), testGroup(1)
	mlid := s.join(1, mgid, ib.JoinFull, ib.StatusOK).MLID
	s.join(1, mgid, ib.JoinFull, ib.StatusOK)
	s.join(2, mgid, ib.JoinNonMember, ib.StatusOK)
	s.join(3, mgid, ib.JoinSendOnlyFull, ib.StatusOK)
	s.join(4, mgid, ib.JoinFull, ib.StatusInvalidRequest)
	expectEqual(t, "merged state", s.join(2, mgid, ib.JoinSendOnly, ib.StatusOK).JoinState, ib.JoinNonMember|ib.JoinSendOnly)
	expectEqual(t, "after the joins", s.TakeForwarding(), forwarding{mlid: {1, 2}})
	expectEqual(t, "without a change", s.TakeForwarding(), forwarding{})
	s.expect(2, memberMAD(ib.MethodDelete, 1, mgid, ib.JoinFull), ib.StatusInvalidRequest)

	s.leave(1, mgid, ib.JoinFull)
	expectEqual(t, "after one leave", s.TakeForwarding(), forwarding{mlid: {2}})
	expectEqual(t, "members", s.Groups()[1].Members, map[ib.GUID]ib.JoinState{2: ib.JoinNonMember | ib.JoinSendOnly, 3: ib.JoinSendOnlyFull})
	s.RemovePort(3)
	expectEqual(t, "without a keeper", s.TakeForwarding(), forwarding{mlid: nil})
	expectEqual(t, "groups", len(s.Groups()), 1)
}

func TestMLIDsRunOutAndComeBack(t *testing.T) {
	s := newSubnet(t)
	for n := range MaxGroups - 1 {
		s.join(1, testGroup(n), ib.JoinFull, ib.StatusOK)
	}
	s.join(1, testGroup(MaxGroups), ib.JoinFull, ib.StatusNoResources)
	table := s.expect(2, ib.MAD{Method: ib.MethodGetTable, Attribute: ib.AttributeMCMemberRecord}, ib.StatusOK)
	expectEqual(t, "records", len(table.Records()), MaxGroups)
	s.leave(1, testGroup(6), ib.JoinFull)
	expectEqual(t, "MLID", s.join(1, testGroup(MaxGroups), ib.JoinFull, ib.StatusOK).MLID, 0xc007)
}

func TestReportsStayInThePartitionAndEndWithTheLink(t *testing.T) {
	s := newSubnet(t)
	s.expect(2, subscription(ib.AnyTrap), ib.StatusOK)
	s.expect(3, subscription(ib.TrapGroupDeleted), ib.StatusOK)
	s.expect(4, subscription(ib.AnyTrap), ib.StatusOK)
	s.join(1, testGroup(1), ib.JoinFull, ib.StatusOK)
	s.RemovePort(2)
	s.AddPort(testPort(2))
	s.RemovePort(1)
	var got []string
	for _, report := range s.TakeReports() {
		mad, _ := ib.ParseMAD(report.MAD)
		notice, _ := ib.ParseNotice(mad.Data)
		got = append(got, fmt.Sprint(uint64(report.To), mad.Method, notice.Trap, notice.GID))
	}
	expectEqual(t, "reports", got, []string{"2 Report 66 ff12:401b:8010::f00:1", "3 Report 67 ff12:401b:8010::f00:1"})
	expectEqual(t, "reports left", len(s.TakeReports()), 0)

	for trap := range ib.Trap(maxSubscriptions) {
		s.expect(2, subscription(trap), ib.StatusOK)
	}
	s.expect(2, subscription(ib.AnyTrap), ib.StatusNoResources)
}

func TestRereadingKeepsIndices(t *testing.T) {
	s := newSubnet(t)
	var table []ib.PKey
	for _, c := range []struct {
		conf string
		want []ib.PKey
	}{
		{"1:1; 2:1; 3:1;", []ib.PKey{0x7fff, 1, 2, 3}},
		{"1:1=full; 3:1;", []ib.PKey{0x7fff, 0x8001, 0, 3}},
		{"4:1;", []ib.PKey{0x7fff, 0, 0, 0, 4}},
		{"2:1; 4:1;", []ib.PKey{0x7fff, 0, 2, 0, 4}},
		{"2,indx0:1; 4:1;", []ib.PKey{2, 0, 0, 0, 4, 0x7fff}},
	} {
		s.SetPartitions(parse(t, c.conf))
		table = s.PKeyTable(1, table)
		expectEqual(t, c.conf, used(table), c.want)
	}
	expectEqual(t, "groups of a partition that is gone", len(s.Groups()), 0)

	s.SetPartitions(parse(t, numbered("0x1%02x : ALL;\n", PKeyTableLen-1)))
	if table = s.PKeyTable(1, table); len(table) != PKeyTableLen || slices.Contains(table, 0) {
		t.Errorf("a full table has holes: %v", table)
	}
}

func TestSilence(t *testing.T) {
	s, valid := newSubnet(t), pathMAD(1, 2).Marshal()
	for what, answer := range map[string][]byte{
		"an unknown port":      s.Handle(9, valid),
		"half a header":        s.Handle(1, valid[:24]),
		"an unknown attribute": s.Handle(1, ib.MAD{Method: ib.MethodGet, Attribute: 0x99}.Marshal()),
		"setting a path":       s.Handle(1, ib.MAD{Method: ib.MethodSet, Attribute: ib.AttributePathRecord}.Marshal()),
		"a response":           s.Handle(1, ib.MAD{Method: ib.MethodReportResponse, Attribute: ib.AttributeNotice}.Marshal()),
	} {
		if answer != nil {
			t.Errorf("%s got an answer", what)
		}
	}
}

func FuzzHandle(f *testing.F) {
	f.Add(memberMAD(ib.MethodSet, 1, testGroup(1), ib.JoinFull).Marshal(), memberMAD(ib.MethodDelete, 1, testGroup(1), ib.JoinFull).Marshal())
	f.Add(subscription(ib.AnyTrap).Marshal(), pathMAD(1, 2).Marshal())
	f.Fuzz(func(t *testing.T, first, second []byte) {
		s := newSubnet(t)
		for _, raw := range [][]byte{first, second} {
			if response := s.Handle(1, raw); response != nil {
				request, _ := ib.ParseMAD(raw)
				if answer, err := ib.ParseMAD(response); err != nil || answer.TID != request.TID || answer.Method != request.Method.Response() {
					t.Fatalf("%+v was answered by %+v, %v", request, answer, err)
				}
			}
		}
		for mlid, receivers := range s.TakeForwarding() {
			if slices.Contains(receivers, 4) {
				t.Fatalf("a port outside the partition receives MLID %#x", mlid)
			}
		}
	})
}
