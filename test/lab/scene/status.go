package scene

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
	"github.com/ib-cni/ib-cni/test/lab"
)

// Report returns what `ib-agent status` says.
func Report(t testing.TB, node *lab.Node) (report agent.Report) {
	t.Helper()
	Must(t, node.Status(&report))
	return report
}

// Partition returns the status of a partition whose instance runs.
func Partition(t testing.TB, node *lab.Node, pkey ib.PKey) partition.Status {
	t.Helper()
	report := Report(t, node)
	for _, status := range report.Partitions {
		if status.PKey == pkey && status.Instance != nil {
			return status
		}
	}
	t.Fatalf("%s has no instance of partition %s: %+v", node.Name, pkey, report)
	return partition.Status{}
}

// Fabric returns the software fabric's status.
func Fabric(t testing.TB, l *lab.Lab) fabric.Status {
	t.Helper()
	status, err := fabric.NewClient(l.Fabric.Dir).Status()
	Must(t, err)
	return status
}

// Sent returns what a node's instance put on the fabric during a call.
func Sent(t testing.TB, node *lab.Node, pkey ib.PKey, during func()) (datagrams, frames ipoib.Count) {
	t.Helper()
	before := Partition(t, node, pkey).Instance.Traffic
	during()
	after := Partition(t, node, pkey).Instance.Traffic
	return growth(before.DatagramsSent, after.DatagramsSent), growth(before.FramesSent, after.FramesSent)
}

func growth(before, after ipoib.Count) ipoib.Count {
	return ipoib.Count{Packets: after.Packets - before.Packets, Bytes: after.Bytes - before.Bytes}
}

// Reach says how a node gets to a remote address now, or nothing if it has not tried.
func Reach(t testing.TB, node *lab.Node, pkey ib.PKey, addr netip.Addr) ipoib.Reach {
	t.Helper()
	for _, neighbour := range Partition(t, node, pkey).Instance.Neighbours {
		if neighbour.Addr == addr {
			return neighbour.Mode
		}
	}
	return ""
}

// AwaitReach pings a remote address until status shows that it is reached that way.
func AwaitReach(t testing.TB, from *lab.Pod, pkey ib.PKey, addr netip.Addr, want ipoib.Reach) {
	t.Helper()
	Must(t, lab.Eventually(func() error {
		Must(t, from.Ping(Patient(t), addr, 56))
		if got := Reach(t, from.Node, pkey, addr); got != want {
			return fmt.Errorf("%s reaches %s as %q, want %q", from.Node.Name, addr, got, want)
		}
		return nil
	}))
}
