package scene

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/test/lab"
)

// A Mode is a value of the mode key, with the way that it leads to between agents.
type Mode struct {
	Key   string
	Reach ipoib.Reach
}

// The modes.
var (
	Connected = Mode{`"mode": "auto"`, ipoib.ReachConnected}
	Datagram  = Mode{`"mode": "datagram"`, ipoib.ReachDatagram}
)

// InBothModes runs a subtest for each mode.
func InBothModes(t *testing.T, test func(*testing.T, Mode)) {
	for _, mode := range []Mode{Connected, Datagram} {
		t.Run(string(mode.Reach), func(t *testing.T) { test(t, mode) })
	}
}

// Addrs returns the addresses of a pod's first interface.
func Addrs(pod *lab.Pod) []netip.Addr { return pod.Attachments[0].Addrs() }

// Talk checks ping and UDP, whole and in fragments, and a little TCP, to every address.
func Talk(t testing.TB, from, to *lab.Pod) {
	t.Helper()
	for _, addr := range Addrs(to) {
		TalkTo(t, from, to, addr)
	}
}

// TalkTo is Talk for one address.
func TalkTo(t testing.TB, from, to *lab.Pod, addr netip.Addr) {
	t.Helper()
	for _, size := range []int{57, 20001} {
		Must(t, from.Ping(Patient(t), addr, size))
		Must(t, from.EchoUDP(Patient(t), to.Namespace, addr, size))
	}
	Must(t, from.TransferTCP(Patient(t), to.Namespace, addr, 1<<20))
}

// Silent checks that an address does not answer.
func Silent(t testing.TB, from *lab.Pod, addr netip.Addr) {
	t.Helper()
	if from.Ping(Brief(t), addr, 56) == nil {
		t.Errorf("%s reaches %s", from.Name, addr)
	}
}

// Bulk sends size bytes by TCP to another node, and checks that they went that way.
func Bulk(t testing.TB, from, to *lab.Pod, pkey ib.PKey, addr netip.Addr, size int64, way ipoib.Reach) (carried ipoib.Count) {
	t.Helper()
	AwaitReach(t, from, pkey, addr, way)
	datagrams, frames := Sent(t, from.Node, pkey, func() {
		Must(t, from.TransferTCP(within(t, 3*lab.Patience), to.Namespace, addr, size))
	})
	// Datagrams stand in while a worker connects, so a connection need not carry all.
	if way == ipoib.ReachConnected && frames.Bytes > uint64(size)/2 {
		return frames
	}
	if way != ipoib.ReachDatagram || frames.Packets > 0 || datagrams.Bytes < uint64(size) {
		t.Fatalf("%d bytes to %s should go %s, but datagrams had %+v and connections %+v", size, addr, way, datagrams, frames)
	}
	return datagrams
}

// LargeFrames checks that frames above 64 KiB cross a connection to another node.
func LargeFrames(t testing.TB, from, to *lab.Pod, pkey ib.PKey, addr netip.Addr, size int64) {
	t.Helper()
	// TCP would otherwise size its frames by the speed of the machine.
	Sysctl(t, from.Namespace, "ipv4/tcp_min_tso_segs", "255")
	Sysctl(t, to.Namespace, "ipv4/tcp_rmem", "4096 4194304 4194304")
	Must(t, lab.Eventually(func() error {
		frames := Bulk(t, from, to, pkey, addr, size, ipoib.ReachConnected)
		mean := frames.Bytes / frames.Packets
		t.Logf("frames to %s have %d bytes on average", addr, mean)
		if mean <= math.MaxUint16 {
			return errors.New("the frames are not above 64 KiB")
		}
		return nil
	}))
}

// Multicast sends size random bytes to a group on eth0 until a member has them.
func Multicast(ctx context.Context, from, member *lab.Pod, group netip.Addr, size int) error {
	target := net.UDPAddrFromAddrPort(netip.AddrPortFrom(group, from.Node.Lab.NextPort()))
	var listener, sender *net.UDPConn
	for pod, conn := range map[*lab.Pod]**net.UDPConn{member: &listener, from: &sender} {
		// For the sender, this selects the interface.
		err := pod.Do(func() error {
			link, err := net.InterfaceByName("eth0")
			if err == nil {
				*conn, err = net.ListenMulticastUDP("udp", link, target)
			}
			return err
		})
		if err != nil {
			return err
		}
		defer (*conn).Close()
	}
	sent, got := make([]byte, size), make([]byte, math.MaxUint16)
	rand.Read(sent)
	var sendErr error
	for ctx.Err() == nil {
		_, sendErr = sender.WriteToUDP(sent, target) // an ICMP error may fail one call
		if err := listener.SetReadDeadline(time.Now().Add(100 * time.Millisecond)); err != nil {
			return err
		}
		if n, err := listener.Read(got); err == nil && bytes.Equal(got[:n], sent) {
			return nil
		} else if err == nil {
			return lab.ErrCorrupt
		}
	}
	return fmt.Errorf("%d bytes from %s to %s in %s: %w", size, from.Name, group, member.Name, errors.Join(ctx.Err(), sendErr))
}

// Groups are a multicast group of each IP family.
var Groups = []netip.Addr{netip.MustParseAddr("239.1.2.3"), netip.MustParseAddr("ff05::1:2:3")}

// Apart checks two partitions on two nodes, with a pair of pods in each. The pairs
// have the same addresses, and stranger, of the second partition, has others.
func Apart(t testing.TB, first, second [2]*lab.Pod, stranger *lab.Pod) {
	t.Helper()
	for i, addr := range Addrs(first[1]) {
		if twin := Addrs(second[1])[i]; twin != addr {
			t.Fatalf("the partitions gave %s and %s, want the same", addr, twin)
		}
		// A packet that strayed to the twin would be answered with a reset.
		done := make(chan error, 2)
		for _, pair := range [][2]*lab.Pod{first, second} {
			ctx := Patient(t)
			go func() { done <- pair[0].TransferTCP(ctx, pair[1].Namespace, addr, 2<<20) }()
		}
		Must(t, errors.Join(<-done, <-done))

		Must(t, second[0].Ping(Patient(t), Addrs(stranger)[i], 56))
		Silent(t, first[0], Addrs(stranger)[i])
		Silent(t, first[1], Addrs(stranger)[i])
		Must(t, Multicast(Patient(t), first[0], first[1], Groups[i], 100))
		if Multicast(Brief(t), first[0], second[1], Groups[i], 100) == nil {
			t.Errorf("%s crosses from one partition to the other", Groups[i])
		}
	}
}
