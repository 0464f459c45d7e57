package sm

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

func parse(t testing.TB, conf string) *Partitions {
	t.Helper()
	partitions, err := ParsePartitions(strings.NewReader(conf))
	if err != nil {
		t.Fatal(err)
	}
	return partitions
}

// used returns a table up to its last key.
func used(table []ib.PKey) []ib.PKey {
	for len(table) > 0 && table[len(table)-1] == 0 {
		table = table[:len(table)-1]
	}
	return table
}

func numbered(format string, count int) string {
	var conf strings.Builder
	for i := range count {
		fmt.Fprintf(&conf, format, i+1)
	}
	return conf.String()
}

func TestMembership(t *testing.T) {
	for conf, want := range map[string][]ib.PKey{
		"":                                     {0xffff},
		"# nothing yet\n":                      {0xffff},
		"a=0x10 : 0x1=full;":                   {0x7fff, 0x8010},
		"a=0x8010 : 0x1":                       {0x7fff, 0x0010},
		"Default : ALL=full;":                  {0xffff},
		"\ufeffDefault:ALL=full;\r\n":          {0xffff},
		"# note\ra=16:\r\n\t1=f, # ours\r\n2;": {0x7fff, 0x8010},
		"a=0x10,\n defmember=full\n : 0x1\n;":  {0x7fff, 0x8010},
		"a=010 : ALL_CAS=both;":                {0x7fff, 0x8008},
		"0x10, def=f : 1=limi;":                {0x7fff, 0x0010},
		"a=0x10 : 1=full, ALL;":                {0x7fff, 0x0010},
		"a=0x10 : ALL; b=0x10 : 1=full;":       {0x7fff, 0x8010},
		"a=1:2; b:2; c:1; b:1=full;":           {0x7fff, 0x8002, 0x0003},
		"a=0x10, indx0 : 1; b=0x20, indx0: 1;": {0x0020, 0x0010, 0x7fff},
		"a=0x10 : SELF=full, ALL_SWITCHES, ALL_ROUTERS, NONE; b=0x20 : ;": {0x7fff},
	} {
		if got := used(New(parse(t, conf)).PKeyTable(1, nil)); !slices.Equal(got, want) {
			t.Errorf("%q: port 1 has %v, want %v", conf, got, want)
		}
	}
}

func TestConfiguredGroups(t *testing.T) {
	got := parse(t, `a=0x10, ipoib, mtu=5, rate=7, sl=2, Q_Key=0x77, TClass=8, FlowLabel=9 :
		mgid=ff12:601b::16
		mgid=ff12::1, scope=5, mtu=1, Q_Key=0
		ALL;`).groups
	broadcast := ib.MCMemberRecord{
		MGID: ib.BroadcastMGID(0x10, ib.ScopeLink), PKey: 0x8010, QKey: 0x77, MTU: ib.MTU4096, Rate: 7, SL: 2,
		TrafficClass: 8, FlowLabel: 9, Scope: ib.ScopeLink, Lifetime: subnetTimeout, JoinState: ib.JoinFull,
	}
	mld := broadcast
	mld.MGID, mld.TrafficClass = ib.GID{0xff, 0x12, 0x60, 0x1b, 0x80, 0x10, 15: 0x16}, 0
	site := mld
	site.MGID, site.Scope, site.HopLimit, site.MTU, site.QKey = ib.GID{0xff, 0x15, 15: 1}, ib.ScopeSite, 255, ib.MTU256, 0
	if want := []ib.MCMemberRecord{broadcast, mld, site}; !slices.Equal(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestMistakesNameLineTextAndFix(t *testing.T) {
	for _, c := range []struct{ conf, where, fix string }{
		{"\n\na=0x10, ipoib;", `line 3: "a=0x10"`, "no colon"},
		{"a=0x10 : ALL\nb=0x20 : ALL;", `line 2: "b=0x20 : ALL"`, "end the entry of line 1 with a semicolon"},
		{"a=0x10000 : ALL;", `line 1: "a=0x10000"`, "up to 0xffff"},
		{"a=800a : ALL;", `"a=800a"`, "0x0010"},
		{"a=0x10, mtu=2048 : ALL;", `"mtu=2048"`, "4 is 2048"},
		{"a=0x10, rate=3 mtu=4 : ALL;", `"rate=3 mtu=4"`, "comma"},
		{"a=0x10, sl=16 : ALL;", `"sl=16"`, "0 to 15"},
		{"a=0x10, qkey=1 : ALL;", `"qkey=1"`, "Q_Key="},
		{"a=0x10, defmember : ALL;", `"defmember"`, "full, limited or both"},
		{"a=0x10 : ALL=Full;", `"ALL=Full"`, "lower case"},
		{"a=0x10 : 0x1_0;", `"0x1_0"`, "GUID such as"},
		{"a=0x10 :\nmgid=fe80::1;", `line 2: "mgid=fe80::1"`, "not a multicast GID"},
		{"a=0x10 : mgid=ff12::1, ALL;", `"mgid=ff12::1, ALL"`, "lines of their own"},
		{"a=0x10 : mgid=ff12:401b::1;", `"mgid=ff12:401b::1"`, "add the ipoib flag"},
		{"a=0x10, ipoib : mgid=ff12:401b:8020::1;", "line 1", "write 0 or 8010"},
		{"a=0x10, ipoib : mgid=ff12:401b::1, mtu=5;", "line 1", "mtu=4"},
		{numbered("%d : ALL;\n", PKeyTableLen), "ALL is in 257", "holds 256"},
		{numbered("%d : 0x7;\n", PKeyTableLen), "port 0x0000000000000007", "holds 256"},
		{numbered("%d, ipoib : ;\n", MaxGroups+1), "line 1025", "room for 1024"},
		{strings.Repeat("#", maxFileLen+1), "16 MiB", "partitions.conf"},
	} {
		_, err := ParsePartitions(strings.NewReader(c.conf))
		if err == nil || !strings.Contains(err.Error(), c.where) || !strings.Contains(err.Error(), c.fix) {
			t.Errorf("%.60q: got %v, want %s and %q", c.conf, err, c.where, c.fix)
		}
	}
}

func FuzzParsePartitions(f *testing.F) {
	f.Add("Default=0x7fff, ipoib : ALL=full, SELF;\n# note\na, indx0, defmember=both :\n1, 0x2=limi;")
	f.Add("a=16, ipoib, mtu=5, scope=2 :\r\nmgid=ff12:401b::1, sl=1\r\nALL_CAS;")
	f.Fuzz(func(t *testing.T, conf string) {
		partitions, err := ParsePartitions(strings.NewReader(conf))
		if err != nil {
			return
		}
		m := New(partitions)
		m.AddPort(testPort(1))
		table := m.PKeyTable(1, nil)
		if !table[0].IsValid() || !slices.ContainsFunc(table, ib.DefaultPKey.SamePartition) {
			t.Fatalf("the table %v lacks index 0 or the default partition", used(table))
		}
		if again := m.PKeyTable(1, table); !slices.Equal(again, table) {
			t.Fatalf("the table went from %v to %v", used(table), used(again))
		}
	})
}
