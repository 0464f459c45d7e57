package ib

import (
	"bytes"
	"testing"
)

type record interface {
	comparable
	Marshal() []byte
}

var (
	testPort  = NewGID(DefaultSubnetPrefix, 0x0002c90300001234)
	testGroup = BroadcastMGID(0x8010, ScopeLink)
)

const (
	testPortHex  = " fe800000000000000002c90300001234 "
	testGroupHex = " ff12401b8010000000000000ffffffff "
)

func checkLayout[R record](t *testing.T, parse func([]byte) (R, error), value R, wireHex string) {
	t.Helper()
	wire := unhex(t, wireHex)
	if got := value.Marshal(); !bytes.Equal(got, wire) {
		t.Errorf("%T marshals to\n%x, want\n%x", value, got, wire)
	}
	if got, err := parse(wire); err != nil || got != value {
		t.Errorf("parsed %+v, %v, want %+v", got, err, value)
	}
	if _, err := parse(wire[:len(wire)-1]); err == nil {
		t.Errorf("took a %T that is cut short", value)
	}
}

func TestRecordLayouts(t *testing.T) {
	checkLayout(t, ParsePathRecord, PathRecord{
		ServiceID: 0x1000000000000048, DGID: testGroup, SGID: testPort, DLID: 0xc001, SLID: 7, RawTraffic: true,
		FlowLabel: 0xabcde, HopLimit: 0x40, TrafficClass: 0x20, Reversible: true, NumPaths: 3, PKey: 0x8010, QoSClass: 0x123, SL: 5,
		MTUSelector: SelectExactly, MTU: MTU2048, RateSelector: SelectLess, Rate: 16, LifetimeSelector: SelectBest, Lifetime: 18, Preference: 2,
	}, "1000000000000048"+testGroupHex+testPortHex+"c001 0007 8abcde40 20 83 8010 1235 84 50 d2 02 000000000000")

	checkLayout(t, ParseMCMemberRecord, MCMemberRecord{
		MGID: testGroup, PortGID: testPort, QKey: IPoIBQKey, MLID: 0xc001, MTUSelector: SelectExactly, MTU: MTU4096, TrafficClass: 0x20,
		PKey: 0x8010, RateSelector: SelectLess, Rate: 7, LifetimeSelector: SelectBest, Lifetime: 18, SL: 9, FlowLabel: 0xabcde, HopLimit: 0xff,
		Scope: ScopeSite, JoinState: JoinFull | JoinSendOnlyFull, ProxyJoin: true,
	}, testGroupHex+testPortHex+"00000b1b c001 85 20 8010 47 d2 9abcdeff 59 80 0000")

	checkLayout(t, ParseInformInfo, InformInfo{
		GID: testPort, FirstLID: AnyLID, LastLID: 9, Generic: true, Subscribe: true, Type: NoticeSubnetManagement,
		Trap: TrapGroupCreated, QPN: 0x123456, ResponseTime: 18, Producer: ProducerClassManager,
	}, testPortHex+"ffff 0009 0000 01 01 0003 0042 12345612 00000004")

	checkLayout(t, ParseNotice, Notice{
		Generic: true, Type: NoticeSubnetManagement, Producer: ProducerClassManager, Trap: TrapGroupDeleted,
		IssuerLID: 1, GID: testGroup, IssuerGID: testPort,
	}, "83000004 0043 0001 0000 000000000000"+testGroupHex+zeros(32)+testPortHex)

	checkLayout(t, ParseClassPortInfo, ClassPortInfo{
		BaseVersion: 1, ClassVersion: 2, CapabilityMask: CapabilityMulticast, CapabilityMask2: Capability2SendOnlyFull, ResponseTime: 16,
		RedirectGID: testPort, RedirectTrafficClass: 0x20, RedirectSL: 3, RedirectFlowLabel: 0xabcde,
		RedirectLID: 5, RedirectPKey: DefaultPKey, RedirectQPN: 0x123456, RedirectQKey: ManagementQKey,
	}, "01 02 0200 00020010"+testPortHex+"203abcde 0005 ffff 00123456 80010000"+zeros(32))
}

func zeros(count int) string { return string(bytes.Repeat([]byte("00"), count)) }

func TestMasksAreThoseOfLinux(t *testing.T) {
	const join = MCMemberMGID | MCMemberPortGID | MCMemberJoinState | MCMemberPKey
	for got, want := range map[ComponentMask]ComponentMask{
		PathDGID | PathSGID | PathTrafficClass | PathNumPaths | PathPKey: 0x340c,
		PathServiceID | PathRawTraffic | PathFlowLabel | PathPreference:  0x400143,
		join: 0x10083,
		join | MCMemberQKey | MCMemberMTUSelector | MCMemberMTU | MCMemberTrafficClass | MCMemberRateSelector | MCMemberRate |
			MCMemberSL | MCMemberFlowLabel | MCMemberHopLimit: 0x173f7,
	} {
		if got != want {
			t.Errorf("mask %#x, want %#x", got, want)
		}
	}
}

func checkRoundTrip[R record](t *testing.T, parse func([]byte) (R, error), b []byte) {
	if value, err := parse(b); err == nil {
		if again, err := parse(value.Marshal()); err != nil || again != value {
			t.Fatalf("%+v came back as %+v, %v", value, again, err)
		}
	}
}

func FuzzParseRecords(f *testing.F) {
	f.Add(bytes.Repeat([]byte{0xff}, NoticeLen))
	f.Add(MCMemberRecord{MGID: testGroup, PortGID: testPort, JoinState: JoinFull}.Marshal())
	f.Fuzz(func(t *testing.T, b []byte) {
		checkRoundTrip(t, ParsePathRecord, b)
		checkRoundTrip(t, ParseMCMemberRecord, b)
		checkRoundTrip(t, ParseInformInfo, b)
		checkRoundTrip(t, ParseNotice, b)
		checkRoundTrip(t, ParseClassPortInfo, b)
	})
}
