package kube

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

const primaryPlugin = `{"name":"main","type":"ib-cni","attach":"routed","pkey":"0x8020","routes":[]}`

func listOf(plugin string) []byte {
	return []byte(`{"cniVersion":"1.0.0","name":"main","plugins":[` + plugin + `]}`)
}

func TestTheStoredNamesNeverChange(t *testing.T) {
	for addr, want := range map[string]string{
		"10.60.1.77": "8010-10.60.1.64",
		"fd60::21":   "8010-fd60.0000.0000.0000.0000.0000.0000.0020",
	} {
		if got := (block{testPKey, cell(netip.MustParseAddr(addr))}).name(); got != want {
			t.Errorf("%s is in %s, want %s", addr, got, want)
		}
	}
	long := strings.Repeat("a", 100)
	if value := labelValue(long); len(content.IsLabelValue(value)) > 0 || value == labelValue(long+"b") {
		t.Errorf("a long name has the label %q", value)
	}
}

func TestWhoMayUseWhichPartition(t *testing.T) {
	policy, err := ParsePolicy([]string{"0x10=a,b", "0x8030=*"})
	if err != nil {
		t.Fatal(err)
	}
	primary, err := ParsePrimary(listOf(primaryPlugin))
	if err != nil {
		t.Fatal(err)
	}
	c := &Cluster{config: Config{Policy: policy, Primary: primary}}
	for _, test := range []struct {
		pkey              ib.PKey
		namespace, config string
		allowed           bool
	}{
		{0x8010, "b", `{"pkey":"0x10","ipam":{}}`, true},
		{0x8010, "c", `{"master":"ib0"}`, false},
		{0x8010, "", `{"master":"ib0"}`, false},
		{0x8030, "c", `{"master":"ib0"}`, true},
		{0x8040, "a", `{"master":"ib0"}`, false},
		{0x8020, "c", primaryPlugin, true},
		{0x8040, "c", strings.Replace(primaryPlugin, "0x8020", "0x8040", 1), false},
	} {
		config, err := api.ParseConfig([]byte(test.config))
		if err != nil {
			t.Fatal(err)
		}
		var request api.Request
		wire, _ := json.Marshal(api.Request{Network: &config.Network, Pod: api.Pod{Namespace: test.namespace}})
		if err := json.Unmarshal(wire, &request); err != nil {
			t.Fatal(err)
		}
		if err := c.Permit(test.pkey, &request); (err == nil) != test.allowed {
			t.Errorf("%+v: %v", test, err)
		}
	}
	if err := Policy(nil).permit(testPKey, "a"); err != nil {
		t.Errorf("with no list: %v", err)
	}
}

func TestBadFlagsAreRefused(t *testing.T) {
	for _, rule := range []string{"0x8010", "8010=a", "0x8010=", "0x8010=a, b", "0x8010=A"} {
		if _, err := ParsePolicy([]string{rule}); err == nil {
			t.Errorf("%q passed", rule)
		}
	}
	for plugin, words := range map[string]string{
		`{"type":"bridge"}`:                                                         `"type": "ib-cni"`,
		`{"type":"ib-cni","attach":"routed"}`:                                       `"pkey" is missing`,
		`{"type":"ib-cni","pkey":"0x20","subnets":["10.0.0.0/8"]}`:                  `"attach": "routed"`,
		`{"type":"ib-cni","pkey":"0x20","attach":"routed","ranges":["10.0.0.0/8"]}`: `no "ranges"`,
	} {
		if _, err := ParsePrimary(listOf(plugin)); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%s gave %v", plugin, err)
		}
	}
}

func TestRoutesFollowTheNodes(t *testing.T) {
	config := Config{Node: "a", RunDir: t.TempDir()}
	n := newNodes(config)
	n.synced = true
	note := func(name string, exists bool, podCIDRs ...any) {
		n.note(&unstructured.Unstructured{Object: map[string]any{"metadata": map[string]any{"name": name}, "spec": map[string]any{"podCIDRs": podCIDRs}}}, exists)
	}
	note("a", true, "10.0.1.0/24")
	note("b", true, "10.0.2.0/24", "fd00:2::/64")
	note("c", true, "10.0.3.0/24")
	note("c", false, "10.0.3.0/24")
	note("d", true)
	if err := n.memo.write(n.view()); err != nil {
		t.Fatal(err)
	}
	// The second has not heard from the API server.
	for _, v := range []view{n.view(), newNodes(config).view()} {
		if len(v.Routes) != 1 || fmt.Sprint(v.PodCIDRs, v.Routes[0].Dst, v.Routes[0].Gateway) != "[10.0.1.0/24] 10.0.2.0/24 10.0.2.1" {
			t.Errorf("got %+v", v)
		}
	}
}

func TestEachFaultIsPostedOnceOnItsObject(t *testing.T) {
	e := newEvents(Config{Node: "a"})
	report := agent.Report{
		Ready: true, Ports: make([]partition.PortStatus, 1), Partitions: []partition.Status{{}, {Problem: "the P_Key is gone"}},
		Pods: []agent.PodStatus{{}, {Namespace: "team", Name: "web", Problem: "a host has the address"}},
	}
	for _, fault := range append(faultsIn(report), faultsIn(report)...) {
		e.post(fault)
	}
	var got []string
	for len(e.queue) > 0 {
		object := e.object(<-e.queue)
		about, _, _ := unstructured.NestedStringMap(object.Object, "involvedObject")
		got = append(got, fmt.Sprint(object.Object["reason"], " ", about["kind"], " ", object.GetNamespace(), "/", about["name"]))
	}
	if want := "[PartitionDown Node default/a AddressConflict Pod team/web]"; fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}

func FuzzParseFlags(f *testing.F) {
	f.Add("0x8010=a,*")
	f.Add(string(listOf(primaryPlugin)))
	f.Fuzz(func(t *testing.T, text string) {
		if policy, err := ParsePolicy([]string{text}); err == nil && len(policy) != 1 {
			t.Errorf("one rule gave %v", policy)
		}
		if primary, err := ParsePrimary([]byte(text)); err == nil && primary.network.Attach != api.Routed {
			t.Errorf("a primary network is %s", primary.network.Attach)
		}
	})
}

func FuzzParseBlock(f *testing.F) {
	f.Add("8010-10.60.1.64", "0x8010", "10.60.1.64/27")
	f.Add("8010-10.60.1.64", "0x8010", "10.60.1.64/26")
	f.Add("", "", "")
	f.Fuzz(func(t *testing.T, name, pkey, cidr string) {
		b, valid := parseBlock(&unstructured.Unstructured{Object: map[string]any{"metadata": map[string]any{"name": name}, "spec": map[string]any{"pkey": pkey, "cidr": cidr}}})
		if valid && b.CIDR.Addr().BitLen()-b.CIDR.Bits() != blockBits {
			t.Errorf("%v passed", b)
		}
	})
}
