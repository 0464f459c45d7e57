//go:build system

package traffic

import (
	"fmt"
	"slices"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func TestPartitionsWithTheSameAddresses(t *testing.T) {
	t.Parallel()
	scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
		left, right := scene.TwoNodes(t, scene.Partitions)
		pairIn := func(pkey ib.PKey) [2]*lab.Pod {
			return [2]*lab.Pod{scene.Pod(t, left, "client", pkey, mode.Key), scene.Pod(t, right, "server", pkey, mode.Key)}
		}
		scene.Apart(t, pairIn(red), pairIn(blue), scene.Pod(t, right, "stranger", blue, mode.Key))
	})
}

func TestLimitedMembers(t *testing.T) {
	t.Parallel()
	scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
		left, right := scene.TwoNodes(t, "red=0x8010, ipoib : 0x100001=limited, 0x100002=limited, 0x100003=full;")
		full := scene.Pod(t, scene.Node(t, left.Lab, "full", lab.NodeConfig{}), "full", red, mode.Key)
		limited := scene.Pod(t, left, "limited", red, mode.Key)
		others := []*lab.Pod{scene.Pod(t, left, "near", red, mode.Key), scene.Pod(t, right, "far", red, mode.Key)}
		for _, pod := range append(others, limited) {
			scene.Talk(t, pod, full)
			scene.Talk(t, full, pod)
		}
		scene.Bulk(t, limited, full, red, full.IPv4(), 16<<20, mode.Reach)
		for _, other := range others {
			for _, addr := range scene.Addrs(other) {
				scene.Silent(t, limited, addr)
			}
		}
		if status := scene.Partition(t, left, red); !status.Isolated || status.Filtered["limited_member"] == 0 {
			t.Errorf("status does not show the isolation: %+v", status)
		}
	})
}

func TestDelegatedIPAM(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	var pods [2]*lab.Pod
	for i, node := range []*lab.Node{left, right} {
		// With one address to give, a second pod shows that DEL reached the plugin.
		config := scene.Config("delegated", red, fmt.Sprintf(`"ipam": {"type": "host-local", "dataDir": "%s-ipam", "ranges": [
			[{"subnet": "10.62.0.0/16", "rangeStart": "10.62.%[2]d.9", "rangeEnd": "10.62.%[2]d.9"}],
			[{"subnet": "fd62::/64", "rangeStart": "fd62::%[2]d:9", "rangeEnd": "fd62::%[2]d:9"}]]}`, node.RunDir, i+1))
		must(t, scene.PodWith(t, node, "first", config).Delete())
		pods[i] = scene.PodWith(t, node, "second", config)
		must(t, pods[i].Attachments[0].Check())
	}
	if got := fmt.Sprint(scene.Addrs(pods[1])); got != "[10.62.2.9 fd62::2:9]" {
		t.Errorf("the pod has %s", got)
	}
	scene.Talk(t, pods[0], pods[1])
}

func TestBroadcastGroups(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		partitions string
		scope      ib.Scope
		qkey       ib.QKey
		mtu        int
	}{
		"created":    {"red=0x8010 : ALL=full;", ib.ScopeLink, 0x0b1b, 2048},
		"site scope": {"red=0x8010, mtu=5 :\nmgid=ff15:401b::ffff:ffff,scope=5,Q_Key=0x1234\nALL=full;", 5, 0x1234, 4096},
	} {
		t.Run(name, func(t *testing.T) {
			left, right := scene.TwoNodes(t, c.partitions)
			client, server := scene.Pod(t, left, "client", red, scene.Datagram.Key), scene.Pod(t, right, "server", red, scene.Datagram.Key)
			scene.Talk(t, client, server)
			for _, group := range scene.Groups {
				must(t, scene.Multicast(scene.Patient(t), client, server, group, c.mtu-52))
			}
			groups := scene.Fabric(t, left.Lab).Groups
			if !slices.ContainsFunc(groups, func(g fabric.GroupStatus) bool {
				return g.MGID == ib.BroadcastMGID(red, c.scope) && len(g.Members) == 2
			}) {
				t.Errorf("the nodes are not in the broadcast group: %+v", groups)
			}
			for _, g := range groups {
				if _, isIP := g.MGID.IPoIBPartition(); isIP && g.PKey == red && (g.MGID.Scope() != c.scope || g.QKey != c.qkey || g.MTU != c.mtu) {
					t.Errorf("group %+v differs from %+v", g, c)
				}
			}
			if got := scene.Report(t, left).Pods[0].MTU; got != c.mtu-4 {
				t.Errorf("the pod's MTU is %d, want %d", got, c.mtu-4)
			}
		})
	}
}
