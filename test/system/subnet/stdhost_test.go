//go:build system

package subnet

import (
	"fmt"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
	"github.com/ib-cni/ib-cni/test/stdhost"
)

const hostGUID ib.GUID = 0x200001

var hostAddrs = []netip.Addr{netip.MustParseAddr("10.60.200.1"), netip.MustParseAddr("fd60::200:1")}

// startHost starts a standard host, which must have nothing to complain of at the end.
func startHost(t *testing.T, l *lab.Lab, config stdhost.Config) *stdhost.Host {
	t.Helper()
	config.PKey = red
	config.Addresses = []netip.Prefix{netip.PrefixFrom(hostAddrs[0], 16), netip.PrefixFrom(hostAddrs[1], 64)}
	host, err := stdhost.Start(l, "standard host", config)
	must(t, err)
	t.Cleanup(func() {
		if err := host.Err(); err != nil {
			t.Errorf("the standard host objects: %v", err)
		}
		must(t, host.Close())
	})
	return host
}

func hostAndPod(t *testing.T, config stdhost.Config, keys ...string) (*stdhost.Host, *lab.Pod) {
	t.Helper()
	l := scene.Lab(t, lab.Config{Partitions: scene.Partitions})
	pod := scene.Pod(t, scene.Node(t, l, "node", lab.NodeConfig{}), "pod", red, keys...)
	return startHost(t, l, config), pod
}

func exchange(t *testing.T, from, to *lab.Namespace, addr netip.Addr) {
	t.Helper()
	for _, size := range []int{57, 9001} {
		must(t, from.Ping(scene.Patient(t), addr, size))
		must(t, from.EchoUDP(scene.Patient(t), to, addr, size))
	}
	must(t, from.TransferTCP(scene.Patient(t), to, addr, 8<<20))
}

// exchangeBothWays lets each side be the first to ask for the other, in one IP family.
func exchangeBothWays(t *testing.T, host *stdhost.Host, pod *lab.Pod) {
	t.Helper()
	exchange(t, host.Namespace, pod.Namespace, pod.IPv4())
	exchange(t, pod.Namespace, host.Namespace, hostAddrs[0])
	exchange(t, pod.Namespace, host.Namespace, hostAddrs[1])
	exchange(t, host.Namespace, pod.Namespace, pod.IPv6())
}

func awaitKnown(t *testing.T, host *stdhost.Host, pod *lab.Pod) stdhost.LinkAddress {
	t.Helper()
	own := scene.Partition(t, pod.Node, red).Instance.Address
	want := stdhost.LinkAddress{QPN: own.QPN, GID: own.GID} // and never the RC flag
	await(t, func() error {
		for _, addr := range scene.Addrs(pod) {
			if got, _ := host.Neighbour(addr); got != want {
				return fmt.Errorf("the host has %s at %s, want %s", addr, got, want)
			}
		}
		return nil
	})
	return want
}

func TestStandardHost(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]stdhost.Config{
		"on another port":          {GUID: hostGUID},
		"on the agent's port":      {GUID: lab.FirstGUID},
		"sending from another QPN": {GUID: hostGUID, SeparateSender: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			host, pod := hostAndPod(t, config)
			l := pod.Node.Lab
			exchangeBothWays(t, host, pod)
			awaitKnown(t, host, pod)
			scene.AwaitReach(t, pod, red, hostAddrs[0], ipoib.ReachDatagram)

			second := scene.Pod(t, pod.Node, "second", red)
			must(t, host.Ping(scene.Patient(t), second.IPv6(), 56))
			must(t, second.Ping(scene.Patient(t), hostAddrs[0], 56))

			var streams []*stream
			// The first group has bits that an Ethernet address cannot hold.
			for i, group := range []netip.Addr{netip.MustParseAddr("239.129.2.3"), scene.Groups[1]} {
				out, in := netip.AddrPortFrom(group, l.NextPort()), netip.AddrPortFrom(group.Next(), l.NextPort())
				streams = append(streams, record(t, "to the host in "+out.String(), join(t, host.Namespace, out)),
					record(t, "to the pod in "+in.String(), join(t, pod.Namespace, in)))
				emit(t, bind(t, pod.Namespace, addrLike(pod, group)), out)
				emit(t, bind(t, host.Namespace, hostAddrs[i]), in)
			}
			for _, broadcast := range []string{"10.60.255.255", "255.255.255.255"} {
				addr := netip.MustParseAddr(broadcast)
				atHost, atPod := bind(t, host.Namespace, addr), bind(t, pod.Namespace, addr)
				streams = append(streams, record(t, "to the host at "+broadcast, atHost), record(t, "to the pod at "+broadcast, atPod))
				emit(t, bind(t, pod.Namespace, pod.IPv4()), localAddr(atHost))
				emit(t, bind(t, host.Namespace, hostAddrs[0]), localAddr(atPod))
			}
			wantUnbroken(t, streams, func() {})
		})
	}
}

func TestStandardHostReachesRoutedPods(t *testing.T) {
	t.Parallel()
	host, pod := hostAndPod(t, stdhost.Config{GUID: hostGUID}, `"attach": "routed"`)
	exchangeBothWays(t, host, pod)
	awaitKnown(t, host, pod)
}

func TestOversizePacketsToAStandardHost(t *testing.T) {
	t.Parallel()
	host, pod := hostAndPod(t, stdhost.Config{GUID: hostGUID}, `"mtu": 65520`)
	ping := func(addr netip.Addr, fragmentation string) (string, error) {
		return pod.Run("ping", "-n", "-c", "1", "-w", "5", "-s", "30000", "-M", fragmentation, addr.String())
	}
	await(t, func() error { // whole from the pod, so the agent fragments it
		_, err := ping(hostAddrs[0], "dont")
		return err
	})
	for _, addr := range hostAddrs {
		await(t, func() error {
			if _, err := ping(addr, "do"); err == nil {
				t.Fatalf("a packet to %s that forbids fragmentation has passed", addr)
			}
			return wantText(scene.IP(t, pod.Namespace, "route get %s", addr), "mtu "+strconv.Itoa(host.MTU()))
		})
	}
	exchangeBothWays(t, host, pod)
}

func TestStandardHostLearnsARestartedAgent(t *testing.T) {
	t.Parallel()
	host, pod := hostAndPod(t, stdhost.Config{GUID: hostGUID})
	pingPod := func() {
		for _, addr := range scene.Addrs(pod) {
			must(t, host.Ping(scene.Patient(t), addr, 56))
		}
	}
	pingPod()
	before := awaitKnown(t, host, pod)
	must(t, pod.Node.Agent.Kill())
	host.IgnoreAnnouncements(1)
	must(t, pod.Node.Start())
	await(t, func() error { return pod.Attachments[0].Check() })
	// The host is silent meanwhile, so it cannot learn by asking.
	if awaitKnown(t, host, pod) == before {
		t.Fatal("the new agent has the old QPN")
	}
	for _, addr := range scene.Addrs(pod) {
		if host.Ignored(addr) != 1 {
			t.Errorf("no announcement of %s was lost", addr)
		}
	}
	pingPod()
}

func TestStandardHostThatAnswersLate(t *testing.T) {
	t.Parallel()
	host, pod := hostAndPod(t, stdhost.Config{GUID: hostGUID})
	const late = 1200 * time.Millisecond
	host.DelayAnswers(late)
	for _, addr := range hostAddrs {
		start := time.Now()
		must(t, pod.Ping(scene.Patient(t), addr, 56))
		if took := time.Since(start); took < late {
			t.Errorf("%s was reached after %s, before it had answered", addr, took)
		}
	}
}

func TestStandardHostKeepsItsAddresses(t *testing.T) {
	t.Parallel()
	_, pod := hostAndPod(t, stdhost.Config{GUID: hostGUID})
	for i, subnet := range []string{"10.60.0.0/16", "fd60::/64"} {
		only := netip.PrefixFrom(hostAddrs[i], hostAddrs[i].BitLen())
		keys := fmt.Sprintf(`"probeWindow": "10s", "subnets": [%q], "ranges": [%q]`, subnet, only)
		_, err := pod.Node.AddPod("rival", scene.Config(fmt.Sprint("rival", i), red, keys))
		wantRefusal(t, err, hostAddrs[i].String()+" is in use")
	}
}
