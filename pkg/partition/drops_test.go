//go:build system

package partition

import (
	"errors"
	"fmt"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
)

func (n *node) awaitKernelDrops(t *testing.T, reason string, atLeast uint64) {
	t.Helper()
	eventually(t, func() error {
		if dropped := n.partition.Status().Dropped; dropped[reason] < atLeast {
			return fmt.Errorf("want %d drops as %s: %v", atLeast, reason, dropped)
		}
		return nil
	})
}

func TestKernelsDropsAreCounted(t *testing.T) {
	subnet, a, _ := twoNodes(t)
	sender, narrow := a.pod("10.0.0.1/24"), a.pod("10.0.0.2/24")
	out := openWire(t, sender)
	sendTo := func(to string, times int) {
		for range times {
			out.send(t, append(mac(to), frame(sender.MAC, 0x0800, ip4("10.0.0.1", 17, 0, make([]byte, 1500)))[6:]...))
		}
	}

	sendTo("ff:ff:ff:ff:ff:ff", 3)
	a.awaitKernelDrops(t, string(filter.Withheld), 3)
	bridge, err := a.partition.bridge.LinkByName(bridgeName)
	must(t, err)
	a.awaitDrop(t, filter.ToBridge, func() { sendTo(bridge.Attrs().HardwareAddr.String(), 1) })

	run(t, narrow.Namespace, "ip link set net1 mtu 1280")
	sendTo(narrow.MAC, 5)
	a.awaitKernelDrops(t, dropLinkRefused, 5)
	sendTo(narrow.MAC, 5)
	must(t, a.partition.Detach(narrow.Attachment))
	a.awaitKernelDrops(t, dropLinkRefused, 10)

	controls := fabric.NewClient(subnet.Dir)
	must(t, controls.Unplug(a.key.GUID))
	eventually(t, func() error {
		if a.partition.Status().Instance != nil {
			return errors.New("the instance outlives its card")
		}
		return nil
	})
	sendTo("02:00:00:00:00:99", 7)
	a.awaitKernelDrops(t, dropNoInstance, 7)
}
