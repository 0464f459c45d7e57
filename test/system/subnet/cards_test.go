//go:build system

package subnet

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
	"github.com/ib-cni/ib-cni/test/stdhost"
)

// rail returns the config of a network with its own subnet, 10.NUMBER.0.0/16.
func rail(node *lab.Node, number int, pkey ib.PKey, keys ...string) string {
	addresses := fmt.Sprintf(`"subnets": ["10.%[1]d.0.0/16"], "ranges": ["10.%[1]d.%[2]d.0/24"]`, number, uint64(node.GUID-lab.FirstGUID))
	return scene.Config(fmt.Sprint("rail", number), pkey, append(keys, addresses)...)
}

func TestOneInterfacePerRail(t *testing.T) {
	t.Parallel()
	l := scene.Lab(t, lab.Config{Partitions: scene.Partitions})
	devices := []string{"soft0", "soft1:1"}
	var pods [2]*lab.Pod
	var cards [2][2]ib.GUID
	for i := range pods {
		// The lab names its own GUID last.
		extra := ib.GUID(0x300100 + i)
		node := scene.Node(t, l, fmt.Sprint("node", i), lab.NodeConfig{Args: []string{"--guid", extra.String()}})
		cards[i] = [2]ib.GUID{extra, node.GUID}
		var err error
		pods[i], err = node.NewPod(fmt.Sprint("pod", i))
		must(t, err)
		for number, device := range devices {
			_, err := pods[i].Attach(fmt.Sprint("net", number), rail(node, number, red, fmt.Sprintf(`"device": %q`, device)))
			must(t, err)
		}
	}
	a, b := pods[0], pods[1]
	_, err := a.Node.AddPod("lost", rail(a.Node, 9, red, `"device": "soft2"`))
	wantRefusal(t, err, "soft0:1 soft1:1")

	const size = 4 << 20
	for number, attachment := range b.Attachments {
		before := scene.Fabric(t, l)
		must(t, a.TransferTCP(scene.Patient(t), b.Namespace, attachment.Addrs()[0], size))
		after := scene.Fabric(t, l)
		for card, guid := range cards[0] {
			if sent := after.Port(guid).Counters.SentBytes - before.Port(guid).Counters.SentBytes; (sent >= size) != (card == number) {
				t.Errorf("card %d sent %d bytes of a transfer on rail %d", card, sent, number)
			}
		}
	}

	streams := make([]*stream, len(devices))
	for number, attachment := range b.Attachments {
		listener := bind(t, b.Namespace, attachment.Addrs()[0])
		emit(t, bind(t, a.Namespace, a.Attachments[number].Addrs()[0]), localAddr(listener))
		streams[number] = record(t, fmt.Sprint("rail ", number), listener)
	}
	bad, fabric := cards[0][0], controls(l)
	wantUnbroken(t, streams[1:], func() {
		must(t, fabric.FailDevice(bad))
		streams[0].awaitSteady(t, time.Now())
		must(t, fabric.Unplug(bad))
		awaitCutOff(t, a.Node)
		// With no device named, a new network takes the card that works.
		other := scene.PodWith(t, a.Node, "other", rail(a.Node, 2, scene.Blue))
		must(t, other.Ping(scene.Patient(t), scene.PodWith(t, b.Node, "peer", rail(b.Node, 2, scene.Blue)).IPv4(), 56))
		must(t, a.Attachments[1].Check())
	})
	must(t, a.Node.Restart())
	wantUnbroken(t, streams[1:], func() {
		must(t, fabric.Replug(bad))
		streams[0].awaitSteady(t, time.Now())
	})
}

// It is not parallel, since it keeps the cores and the kernel's network lock busy.
func TestManyPartitionsOnOnePort(t *testing.T) {
	const count, podsPerNode, first = 128, 4, ib.PKey(0x8100)
	var partitions strings.Builder
	for i := range ib.PKey(count) {
		fmt.Fprintf(&partitions, "p%d=%s, ipoib : ALL=full;\n", int(i), first+i)
	}
	left, right := scene.TwoNodes(t, partitions.String())
	var pods [2][podsPerNode]*lab.Pod
	var adding errgroup.Group
	for side, node := range []*lab.Node{left, right} {
		for i := range podsPerNode {
			pod, err := node.NewPod(fmt.Sprint(node.Name, i))
			must(t, err)
			pods[side][i] = pod
			adding.Go(func() (err error) {
				for number := i; number < count && err == nil; number += podsPerNode {
					_, err = pod.Attach(fmt.Sprint("net", number), rail(node, number, first+ib.PKey(number)))
				}
				return err
			})
		}
	}
	must(t, adding.Wait())
	if got := len(scene.Report(t, left).Partitions); got != count {
		t.Fatalf("the agent has %d partitions, want %d", got, count)
	}
	for i, to := range pods[1] {
		for _, attachment := range to.Attachments {
			must(t, pods[0][i].TransferTCP(scene.Patient(t), to.Namespace, attachment.Addrs()[0], 256<<10))
		}
	}
}

// sendFlows sends bursts on many flows at once, and checks that each keeps its order.
func sendFlows(t *testing.T, from *lab.Pod, to *lab.Namespace, addr netip.Addr) {
	t.Helper()
	const flows, burst, wanted = 32, 8, 400
	// In the pod's own kernel, new packets may overtake those that waited for a neighbour.
	must(t, from.Ping(scene.Patient(t), addr, 56))
	var running errgroup.Group
	for range flows {
		sender, listener := bind(t, from.Namespace, addrLike(from, addr)), bind(t, to, addr)
		running.Go(func() error { return sendFlow(sender, listener, burst, wanted) })
	}
	must(t, running.Wait())
}

// sendFlow tolerates loss, which a busy machine may cause, until wanted datagrams have arrived.
func sendFlow(sender, listener *net.UDPConn, burst, wanted int) error {
	var sent, latest uint64
	datagram := make([]byte, 1000)
	for deadline := time.Now().Add(lab.Patience); wanted > 0; {
		if time.Now().After(deadline) {
			return fmt.Errorf("the flow to %s lacks %d datagrams", listener.LocalAddr(), wanted)
		}
		for range burst {
			sent++
			binary.BigEndian.PutUint64(datagram, sent)
			if _, err := sender.WriteToUDPAddrPort(datagram, localAddr(listener)); err != nil {
				return err
			}
		}
		if err := listener.SetReadDeadline(time.Now().Add(time.Second)); err != nil {
			return err
		}
		for ; latest < sent; wanted-- {
			if _, err := listener.Read(datagram); err != nil {
				break
			}
			number := binary.BigEndian.Uint64(datagram)
			if number <= latest {
				return fmt.Errorf("on the flow to %s, datagram %d follows %d", listener.LocalAddr(), number, latest)
			}
			latest = number
		}
	}
	return nil
}

func TestWorkersSpreadFlowsAndKeepTheirOrder(t *testing.T) {
	scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
		left, right := scene.TwoNodes(t, scene.Partitions, "--workers", "4")
		a, b := scene.Pod(t, left, "a", red, mode.Key), scene.Pod(t, right, "b", red, mode.Key)
		for _, addr := range scene.Addrs(b) {
			sendFlows(t, a, b.Namespace, addr)
		}
		if got := scene.Partition(t, left, red).Instance.Connections; mode == scene.Connected && got < 3 {
			t.Errorf("the flows use %d connections, want one for most of four workers", got)
		}

		host := startHost(t, left.Lab, stdhost.Config{GUID: hostGUID})
		sendFlows(t, a, host.Namespace, hostAddrs[0])
		if got := host.Senders(); len(got) < 3 {
			t.Errorf("the flows came from the queue pairs %v, want one for most of four workers", got)
		}
	})
}
