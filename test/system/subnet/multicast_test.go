//go:build system

package subnet

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// A protocol is a way for pods to report their groups.
type protocol struct {
	name, setting, version string
	group                  netip.Addr
}

func inEachProtocol(t *testing.T, test func(*testing.T, protocol)) {
	t.Parallel()
	for _, p := range []protocol{
		{"IGMPv2", "ipv4/conf/eth0/force_igmp_version", "2", scene.Groups[0]},
		{"IGMPv3", "ipv4/conf/eth0/force_igmp_version", "3", scene.Groups[0]},
		{"MLDv1", "ipv6/conf/eth0/force_mld_version", "1", scene.Groups[1]},
		{"MLDv2", "ipv6/conf/eth0/force_mld_version", "2", scene.Groups[1]},
	} {
		t.Run(p.name, func(t *testing.T) {
			t.Parallel()
			test(t, p)
		})
	}
}

func (p protocol) pod(t *testing.T, node *lab.Node, name string) *lab.Pod {
	pod := scene.Pod(t, node, name, red)
	scene.Sysctl(t, pod.Namespace, p.setting, p.version)
	return pod
}

// fanOut starts a stream from each sender, and records it at each listener but itself.
func fanOut(t *testing.T, group netip.Addr, senders []*lab.Pod, listeners ...*lab.Pod) (streams []*stream) {
	for _, from := range senders {
		target := netip.AddrPortFrom(group, from.Node.Lab.NextPort())
		for _, to := range listeners {
			if to != from {
				streams = append(streams, record(t, from.Name+" to "+to.Name, join(t, to.Namespace, target)))
			}
		}
		emit(t, bind(t, from.Namespace, addrLike(from, group)), target)
	}
	return streams
}

func TestEveryMemberGetsEachPacketOnce(t *testing.T) {
	inEachProtocol(t, func(t *testing.T, p protocol) {
		one, two := scene.TwoNodes(t, scene.Partitions)
		l := one.Lab
		three := scene.Node(t, l, "third", lab.NodeConfig{})
		a, near, b, c := p.pod(t, one, "a"), p.pod(t, one, "near"), p.pod(t, two, "b"), p.pod(t, three, "c")

		streams := fanOut(t, p.group, []*lab.Pod{a}, near, b)
		wantUnbroken(t, streams, func() {})
		awaitRoles(t, l, p.group, roles{one.GUID: receives, two.GUID: receives})

		streams = append(streams, fanOut(t, p.group, []*lab.Pod{c}, a, near, b)...)
		wantUnbroken(t, streams, func() {
			awaitRoles(t, l, p.group, roles{one.GUID: receives, two.GUID: receives, three.GUID: sendsOnly})
			// Promotion must not interrupt what the node sends.
			wantUnbroken(t, fanOut(t, p.group, []*lab.Pod{b}, a, near, c), func() {})
			awaitRoles(t, l, p.group, roles{one.GUID: receives, two.GUID: receives, three.GUID: receives})
		})
	})
}

func TestNodeLeavesWithItsLastListener(t *testing.T) {
	inEachProtocol(t, func(t *testing.T, p protocol) {
		left, right := scene.TwoNodes(t, scene.Partitions)
		l, first, last, sender := left.Lab, p.pod(t, left, "first"), p.pod(t, left, "last"), p.pod(t, right, "sender")
		target := netip.AddrPortFrom(p.group, l.NextPort())
		leaving := join(t, first.Namespace, target)
		awaitRoles(t, l, p.group, roles{left.GUID: receives})
		staying := join(t, last.Namespace, target)
		emit(t, bind(t, sender.Namespace, addrLike(sender, p.group)), target)
		awaitSteady(t, time.Now(), record(t, "to the first", leaving))
		wantUnbroken(t, []*stream{record(t, "to the last", staying)}, func() {
			must(t, leaving.Close())
			// In the old protocols, a pod that has heard another's report leaves in silence.
			must(t, first.Delete())
			time.Sleep(1500 * time.Millisecond) // longer than a doubtful membership lasts
		})
		must(t, staying.Close())
		await(t, func() error {
			if state := groupOf(scene.Fabric(t, l), p.group).Members[left.GUID]; state&ib.JoinFull != 0 {
				return fmt.Errorf("the node is still a member, as %s", state)
			}
			return nil
		})
	})
}

// A role is a join state, less what makes no difference to traffic.
type role string

const (
	receives  role = "receives"
	sendsOnly role = "sends only"
)

type roles = map[ib.GUID]role

func awaitRoles(t *testing.T, l *lab.Lab, group netip.Addr, want roles) {
	t.Helper()
	await(t, func() error {
		got := roles{}
		for guid, state := range groupOf(scene.Fabric(t, l), group).Members {
			if got[guid] = sendsOnly; state&(ib.JoinFull|ib.JoinNonMember) != 0 {
				got[guid] = receives
			}
		}
		if fmt.Sprint(got) != fmt.Sprint(want) {
			return fmt.Errorf("group %s has %v, want %v", group, got, want)
		}
		return nil
	})
}

// overhear sends to a group until a packet reaches the link of a pod that has not joined it.
func overhear(t *testing.T, from, by *lab.Pod, group netip.Addr) {
	t.Helper()
	var tap int
	must(t, by.Do(func() (err error) {
		const everyProtocol = unix.ETH_P_ALL << 8 // in network order
		tap, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, everyProtocol)
		return err
	}))
	defer unix.Close(tap)
	sender, marker, packet := bind(t, from.Namespace, addrLike(from, group)), []byte(rand.Text()), make([]byte, 2048)
	await(t, func() error {
		_, err := sender.WriteToUDPAddrPort(marker, netip.AddrPortFrom(group, 9))
		for err == nil {
			var n int
			if n, err = unix.Read(tap, packet); err == nil && bytes.HasSuffix(packet[:n], marker) {
				return nil
			}
		}
		return fmt.Errorf("%s has seen no packet for %s: %w", by.Name, group, err)
	})
}

func TestRoutersGetAGroupThatDoesNotExist(t *testing.T) {
	t.Parallel()
	l, a, router := twoPods(t)
	for i, routers := range []string{"224.0.0.2", "ff02::2"} {
		group := scene.Groups[i]
		join(t, router.Namespace, netip.AddrPortFrom(netip.MustParseAddr(routers), l.NextPort()))
		overhear(t, a, router, group)
		awaitMembers(t, l, nil, group)

		wantUnbroken(t, []*stream{groupStream(t, a, router, group)}, func() {})
		awaitRoles(t, l, group, roles{a.Node.GUID: sendsOnly, router.Node.GUID: receives})
	}
}

func TestPromiscuousPodHearsEveryGroup(t *testing.T) {
	t.Parallel()
	l, a, b := twoPods(t)
	old, young, quiet := scene.Groups[0], scene.Groups[1], netip.MustParseAddr("239.7.0.0")
	joinAll(t, b, old)
	awaitMembers(t, l, members{b.Node.GUID: ib.JoinFull}, old)
	monitor := scene.Pod(t, scene.Node(t, l, "third", lab.NodeConfig{}), "monitor", red, `"promiscuous": true`)
	joinAll(t, b, young)
	leave := joinAll(t, b, quiet)
	awaitMembers(t, l, members{b.Node.GUID: ib.JoinFull, monitor.Node.GUID: ib.JoinNonMember}, old, young, quiet)
	overhear(t, a, monitor, old)
	overhear(t, a, monitor, young)

	leave()
	awaitMembers(t, l, nil, quiet) // the monitor keeps no group alive
	scene.Pod(t, monitor.Node, "ordinary", red)
	must(t, monitor.Delete())
	awaitRoles(t, l, young, roles{a.Node.GUID: sendsOnly, b.Node.GUID: receives})
}

func TestGroupsAreRegainedAfterARestart(t *testing.T) {
	inEachProtocol(t, func(t *testing.T, p protocol) {
		left, right := scene.TwoNodes(t, scene.Partitions)
		s := groupStream(t, p.pod(t, right, "sender"), p.pod(t, left, "listener"), p.group)
		s.awaitSteady(t, time.Now())
		for _, stop := range []func(*lab.Process) error{(*lab.Process).Stop, (*lab.Process).Kill} {
			must(t, errors.Join(stop(left.Agent), left.Start()))
			t.Logf("the group is back after %s", s.awaitSteady(t, time.Now()).Round(time.Millisecond))
		}
	})
}
