//go:build system

package subnet

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/fabric/sm"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
	"github.com/ib-cni/ib-cni/test/stdhost"
)

func groupsFrom(first string, count int) (groups []netip.Addr) {
	for group := netip.MustParseAddr(first); len(groups) < count; group = group.Next() {
		groups = append(groups, group)
	}
	return groups
}

// joinAll returns the way to leave the groups again.
func joinAll(t *testing.T, pod *lab.Pod, groups ...netip.Addr) (leave func()) {
	var conns []*net.UDPConn
	for _, group := range groups {
		conns = append(conns, join(t, pod.Namespace, netip.AddrPortFrom(group, 9)))
	}
	return func() {
		for _, conn := range conns {
			must(t, conn.Close())
		}
	}
}

// awaitNoMembership waits until a port is in no group of any partition.
func awaitNoMembership(t *testing.T, node *lab.Node) {
	t.Helper()
	await(t, func() error {
		for _, group := range scene.Fabric(t, node.Lab).Groups {
			if state, isMember := group.Members[node.GUID]; isMember {
				return fmt.Errorf("%s is still in %s, as %s", node.Name, group.MGID, state)
			}
		}
		return nil
	})
}

func TestJoinAndLeaveCyclesLeaveNothing(t *testing.T) {
	t.Parallel()
	l, a, b := twoPods(t)
	groups := slices.Concat(groupsFrom("239.2.0.0", 50), groupsFrom("ff05::2:0", 50))
	for range 2000 / len(groups) {
		leave := joinAll(t, a, groups...)
		awaitMembers(t, l, members{a.Node.GUID: ib.JoinFull}, groups...)
		leave()
		awaitMembers(t, l, nil, groups...)
	}
	// Leaves that overtake their joins.
	for range 5 {
		leave := joinAll(t, b, groups...)
		time.Sleep(10 * time.Millisecond)
		leave()
	}
	awaitMembers(t, l, nil, groups...)
	for _, pod := range []*lab.Pod{a, b} {
		must(t, pod.Delete())
		awaitNoMembership(t, pod.Node)
	}
}

func TestNextAgentCleansUpAfterAKilledOne(t *testing.T) {
	t.Parallel()
	l, a, b := twoPods(t)
	node, stale, sentTo := a.Node, groupsFrom("239.3.0.0", 10), netip.MustParseAddr("239.4.0.0")
	gone := scene.Pod(t, node, "gone", scene.Blue)
	kept := groupStream(t, b, a, scene.Groups[0])
	leave := joinAll(t, a, stale...)
	joinAll(t, b, sentTo)
	sender := bind(t, a.Namespace, a.IPv4())
	emit(t, sender, netip.AddrPortFrom(sentTo, 9))
	awaitRoles(t, l, sentTo, roles{node.GUID: sendsOnly, b.Node.GUID: receives})
	awaitMembers(t, l, members{node.GUID: ib.JoinFull}, stale...)

	must(t, node.Agent.Kill())
	leave()
	must(t, sender.Close())
	must(t, gone.Delete())
	awaitMembers(t, l, members{node.GUID: ib.JoinFull}, stale...)

	must(t, node.Start())
	wantUnbroken(t, []*stream{kept}, func() {
		awaitMembers(t, l, nil, stale...)
		awaitRoles(t, l, sentTo, roles{b.Node.GUID: receives})
	})
	must(t, a.Delete())
	awaitNoMembership(t, node)
}

// testGroupLimit has exhaust use up the groups that a pod's node can get. The call
// that it returns frees some.
func testGroupLimit(t *testing.T, message string, exhaust func(*lab.Pod) (relieve func())) {
	t.Parallel()
	_, a, b := twoPods(t)
	working := []*stream{groupStream(t, b, a, scene.Groups[0]), groupStream(t, a, b, scene.Groups[1]), echoStream(t, b, a, a.IPv6())}
	awaitSteady(t, time.Now(), working...)
	relieve := exhaust(a)
	wantUnbroken(t, working, func() {
		group := netip.MustParseAddr("239.5.0.0")
		refused := groupStream(t, b, a, group)
		await(t, func() error {
			for _, status := range scene.Partition(t, a.Node, red).Instance.Groups {
				if status.MGID == stdhost.MGID(red, group) {
					return wantText(status.Error, message)
				}
			}
			return fmt.Errorf("status does not list %s", group)
		})
		must(t, a.Node.Agent.AwaitLog(message))
		_, err := a.Node.AddPod("unfindable", scene.Config("other", red, `"subnets": ["fd61::/64"], "ranges": ["fd61::77:0/112"]`))
		wantRefusal(t, err, message)
		relieve()
		refused.awaitSteady(t, time.Now())
	})
}

func TestSubnetRunsOutOfMLIDs(t *testing.T) {
	testGroupLimit(t, "out of multicast LIDs", func(a *lab.Pod) func() {
		l := a.Node.Lab
		node := scene.Node(t, l, "third", lab.NodeConfig{})
		var hogs [5]*lab.Pod // one pod may not have so many groups
		for i := range hogs {
			hogs[i] = scene.Pod(t, node, fmt.Sprint("hog", i), red)
		}
		for i, hog := range hogs {
			joinAll(t, hog, groupsFrom(fmt.Sprintf("239.6.%d.0", i), sm.MaxGroups/len(hogs)+1)...)
		}
		await(t, func() error {
			if count := len(scene.Fabric(t, l).Groups); count < sm.MaxGroups {
				return fmt.Errorf("the subnet has only %d groups", count)
			}
			return nil
		})
		// IPv4 needs no group but the broadcast one, even on a node that is new to the partition.
		late := scene.PodWith(t, scene.Node(t, l, "late", lab.NodeConfig{}), "ipv4-only",
			scene.Config("ipv4", red, `"subnets": ["10.60.0.0/16"], "ranges": ["10.60.200.0/24"]`))
		await(t, func() error { return late.Ping(t.Context(), a.IPv4(), 56) })
		return func() { must(t, hogs[0].Delete()) }
	})
}

func TestCardRunsOutOfGroups(t *testing.T) {
	testGroupLimit(t, "beyond the card's limit", func(a *lab.Pod) func() {
		spare := netip.MustParseAddr("239.6.0.0")
		s := join(t, a.Namespace, netip.AddrPortFrom(spare, 9))
		await(t, func() error {
			return wantText(fmt.Sprint(scene.Partition(t, a.Node, red).Instance.Groups), stdhost.MGID(red, spare).String())
		})
		must(t, controls(a.Node.Lab).FillGroups(a.Node.GUID))
		return func() { must(t, s.Close()) }
	})
}
