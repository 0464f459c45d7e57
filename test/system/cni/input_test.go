//go:build system

package cni

import (
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func configOf(keys string) string {
	return `{"cniVersion": "1.0.0", "name": "input", "type": "ib-cni", ` + keys + `}`
}

func TestSpellingsOfOnePartition(t *testing.T) {
	t.Parallel()
	node, other := scene.TwoNodes(t, scene.Partitions)
	peer := scene.Pod(t, other, "peer", red)
	for i, pkey := range []string{"0x8010", "0X8010", "0x10", "0x0010"} {
		keys := fmt.Sprintf(`"pkey": %q, "mtu": %s, "subnets": ["10.60.0.0/16"], "ranges": ["10.60.1.0/24"]`, pkey, []string{`1500`, `"1500"`}[i%2])
		pod := scene.PodWith(t, node, pkey, configOf(keys))
		reach(t, peer.Namespace, pod)
		wantText(t, scene.IP(t, pod.Namespace, "link show eth0"), "mtu 1500")
	}
	if partitions := scene.Report(t, node).Partitions; len(partitions) != 1 {
		t.Errorf("the node has %+v", partitions)
	}
}

func TestAFailedAddLeavesNothing(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	pod, _ := prepare(t, node, scene.Network(node, red))
	const (
		invalid = types.ErrInvalidNetworkConfig
		onRed   = `"pkey": "0x8010", `
		ranged  = onRed + `"ranges": ["10.60.1.0/24", "fd60::/112"], `
		// The kernel refuses this once the link and its addresses are there.
		badRoute = `"routes": [{"dst": "10.71.0.0/16", "gw": "10.99.0.1"}]`
	)
	leased := hostLocal(node, "host-local")
	for _, c := range []struct {
		keys  string
		code  uint
		words []string
	}{
		{`"pkey": 8010, "ipam": {}`, invalid, []string{`"pkey"`, "0x8010", "0x1f4a"}},
		{`"pkey": "10", "ipam": {}`, invalid, []string{`"pkey"`, "0x10", "0xa"}},
		{`"pkey": "0x0", "ipam": {}`, invalid, []string{`"pkey"`, "0x0 ", "0x7fff"}},
		{`"pkey": "0x8000", "ipam": {}`, invalid, []string{`"pkey"`, "0x8000", "0x7fff"}},
		{`"pkey": "0x8099", ` + leased, api.CodeNoPort, []string{"0x8099", "0x8010"}},
		{`"ipam": {}`, invalid, []string{`"pkey" is missing`}},
		{`"p_key": "0x8010", "ipam": {}`, invalid, []string{`"p_key"`, `did you mean "pkey"`}},
		{onRed + `"subnet": "10.60.0.0/16"`, invalid, []string{`did you mean "subnets"`}},
		{onRed + `"subnets": ["10.60.0.0/16"]`, invalid, []string{`"ranges" is missing`}},
		{onRed + `"ipam": {"type": "dhcp"}`, invalid, []string{"RFC 4390"}},
		{onRed + `"ipam": {"type": "absent"}`, invalid, []string{"absent", "CNI_PATH"}},
		{ranged + `"mtu": "big"`, invalid, []string{`"mtu"`, "big", "65520"}},
		{ranged + `"mtu": 65521`, invalid, []string{`"mtu"`, "65521", "65520"}},
		{ranged + `"mtu": 9000, "mode": "datagram"`, invalid, []string{"mtu", "9000", "2044"}},
		{ranged + `"mode": "connected"`, invalid, []string{`"mode"`, "connected", `"auto" or "datagram"`}},
		{ranged + `"attach": "macvlan"`, invalid, []string{`"attach"`, "macvlan", `"bridged" or "routed"`}},
		{ranged + `"device": "mlx5_9"`, invalid, []string{"device", "mlx5_9"}},
		{ranged + wish("10.99.0.1"), invalid, []string{`"ips"`, "10.99.0.1", "10.60.1.0/24"}},
		{ranged + badRoute, invalid, []string{"10.71.0.0/16", "10.99.0.1"}},
		{onRed + badRoute + ", " + leased, invalid, []string{"10.71.0.0/16"}},
		{ranged + routed + `, "args": {"cni": {"mac": "01:00:00:00:00:01"}}`, invalid, []string{`"mac"`, "unicast"}},
		{ranged + `"mtu": 1500,`, types.ErrDecodingFailure, nil},
	} {
		t.Run("", func(t *testing.T) {
			wantCode(t, newCall(pod, api.Add, configOf(c.keys)).run(), c.code, c.words...)
			awaitBare(t, node, pod)
			if c.code != types.ErrDecodingFailure {
				must(t, newCall(pod, api.Del, configOf(c.keys)).run())
			}
		})
	}
	for _, path := range []string{pod.Path + "-missing", node.Lab.Binary("ib-cni"), node.Path} {
		wantCode(t, newCall(pod, api.Add, configOf(onRed+leased), "CNI_NETNS="+path).run(), types.ErrInvalidNetNS, "CNI_NETNS")
		awaitBare(t, node, pod)
	}
	wantCode(t, newCall(pod, api.Add, configOf(ranged+routed), "CNI_IFNAME=lo").run(), api.CodeInterfaceExists, `"lo"`)
	awaitBare(t, node, pod)
}

func TestExcludedAndFreedAddressesComeLast(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	keys := `"pkey": "0x8010", "ranges": ["10.60.0.0/29"], "exclude": ["10.60.0.2/31"]`
	var got []byte
	for range 6 {
		pod := scene.PodWith(t, node, "pod", configOf(keys))
		got = append(got, pod.IPv4().As4()[3])
		must(t, pod.Delete())
	}
	if want := []byte{1, 4, 5, 6, 1, 4}; !slices.Equal(got, want) {
		t.Errorf("pods got %v, want %v", got, want)
	}
	if got := scene.PodWith(t, node, "pod", configOf(keys+", "+wish("10.60.0.2"))).IPv4(); got != addr("10.60.0.2") {
		t.Errorf("a pod that asks for an excluded address got %v", got)
	}
}

func TestTheManualsExamples(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile("../../../docs/configuration.md")
	must(t, err)
	examples := regexp.MustCompile("(?s)```json\n(.*?)```").FindAllStringSubmatch(string(manual), -1)
	if len(examples) == 0 {
		t.Fatal("the manual has no examples")
	}
	for _, example := range examples {
		node, config := oneNode(t), example[1]
		first, eth0 := prepare(t, node, config)
		t.Run(eth0.Network.Name, func(t *testing.T) {
			if strings.Contains(config, `"master"`) {
				config = withoutMaster(t, first, config)
			}
			pods := []*lab.Pod{scene.PodWith(t, node, "one", config), scene.PodWith(t, node, "two", config)}
			if len(scene.Addrs(pods[0])) == 0 {
				scene.IP(t, pods[0].Namespace, "addr add 10.9.0.1/24 dev eth0")
				scene.IP(t, pods[1].Namespace, "addr add 10.9.0.2/24 dev eth0")
				must(t, pods[0].Ping(scene.Patient(t), netip.MustParseAddr("10.9.0.2"), 56))
			}
			reach(t, pods[0].Namespace, pods[1])
			for _, pod := range pods {
				if eth0.Network.CNIVersion >= "0.4.0" {
					must(t, pod.Attachments[0].Check())
				}
				must(t, pod.Delete())
			}
		})
	}
}

// withoutMaster takes an ipoib-cni config as far as a machine with no kernel IPoIB
// interface can: it is accepted, and the agent looks for the interface. It returns the
// config with a P_Key in its place. host-local stands in for whereabouts, which needs
// a cluster.
func withoutMaster(t *testing.T, pod *lab.Pod, config string) string {
	config = strings.Replace(config, `"whereabouts", "range"`, `"host-local", "subnet"`, 1)
	wantCode(t, newCall(pod, api.Add, config).run(), types.ErrInvalidNetworkConfig, `master "ib0" is not an IPoIB interface`)
	awaitBare(t, pod.Node, pod)
	return strings.Replace(config, `"master": "ib0"`, `"pkey": "0x8010"`, 1)
}
