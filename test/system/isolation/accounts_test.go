//go:build system

package isolation

import (
	"fmt"
	"maps"
	"net"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// A stopped agent makes every queue on the way overflow, the card's too.
func TestEveryPacketArrivesOrIsCounted(t *testing.T) {
	const sent, chatter = 20000, 100 // the latter allows for ARP, ND and handshakes
	for side, name := range []string{"sender stopped", "receiver stopped"} {
		t.Run(name, func(t *testing.T) {
			scene.InBothModes(t, func(t *testing.T, mode scene.Mode) {
				left, right := scene.TwoNodes(t, scene.Partitions)
				from, to := scene.Pod(t, left, "from", red, mode.Key), scene.Pod(t, right, "to", red, mode.Key)
				scene.AwaitReach(t, from, red, to.IPv4(), mode.Reach)
				sender, receiver := connectUDP(t, from, to)
				arrived := countArrivals(t, receiver)
				_, before := losses(t, left, right)

				stopped := []*lab.Node{left, right}[side].Agent
				must(t, stopped.Signal(unix.SIGSTOP))
				for range sent {
					_, err := sender.Write(make([]byte, 1000))
					must(t, err)
				}
				must(t, stopped.Signal(unix.SIGCONT))
				must(t, lab.Eventually(func() error {
					reasons, lost := losses(t, left, right)
					// On a connection, these two may count packets that arrive after all.
					doubtful := reasons["send_failed"] + reasons["card_no_receive"]
					if lost -= before; lost == 0 || arrived.Load()+lost < sent || arrived.Load()+lost > sent+chatter+doubtful {
						return fmt.Errorf("of %d packets %d arrived, and %d are counted: %v", sent, arrived.Load(), lost, reasons)
					}
					t.Log(arrived.Load(), "arrived; dropped:", reasons)
					return nil
				}))
			})
		})
	}
}

func countArrivals(t *testing.T, conn *net.UDPConn) *atomic.Uint64 {
	raw, err := conn.SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) { must(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 128<<20)) }))
	arrived := new(atomic.Uint64)
	go func() {
		for buf := make([]byte, 2000); ; arrived.Add(1) {
			if _, err := conn.Read(buf); err != nil {
				return
			}
		}
	}()
	return arrived
}

// losses returns what `ib-agent status` counts on some nodes, but for what is routine.
func losses(t *testing.T, nodes ...*lab.Node) (reasons map[string]uint64, total uint64) {
	reasons = make(map[string]uint64)
	for _, node := range nodes {
		report := scene.Report(t, node)
		for reason, count := range agent.Drops(report.Partitions[0]) {
			reasons[reason] += count
		}
		for reason, count := range report.Ports[0].Drops {
			reasons["card_"+string(reason)] += count
		}
	}
	maps.DeleteFunc(reasons, func(reason string, count uint64) bool {
		return count == 0 || reason == "withheld_copy" || reason == "own_multicast" || reason == "no_group"
	})
	for _, count := range reasons {
		total += count
	}
	return reasons, total
}
