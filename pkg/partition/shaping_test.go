//go:build system

package partition

import (
	"fmt"
	"strings"
	"testing"
)

// A frame is charged to the socket that wrote it until the pod's IP stack has it.
func TestPodThatShapesItsInputStallsNobodyElse(t *testing.T) {
	_, a, b := twoNodes(t)
	slow, other, far := a.pod("10.0.0.1/24"), a.pod("10.0.0.2/24"), b.pod("10.0.0.3/24")
	reach(t, far.Namespace, slow)
	for _, command := range []string{
		"ip link add queue up type ifb",
		"tc qdisc add dev queue root tbf rate 8bit burst 64k limit 100m",
		"tc qdisc add dev net1 ingress",
		"tc filter add dev net1 ingress protocol ip u32 match u32 0 0 action mirred egress redirect dev queue",
	} {
		run(t, slow.Namespace, command)
	}
	out := openWire(t, far)
	packet := ip4("10.0.0.3", 17, 0, make([]byte, 1400))
	copy(packet[16:], ip("10.0.0.1"))
	toSlow := append(mac("02:1b:0a:00:00:01"), frame(far.MAC, 0x0800, packet)[6:]...)
	const frames = 30_000
	eventually(t, func() error {
		for range frames / 10 {
			out.send(t, toSlow)
		}
		var bytes string
		var held int
		_, backlog, _ := strings.Cut(run(t, slow.Namespace, "tc -s qdisc show dev queue"), "backlog")
		_, err := fmt.Sscanf(backlog, "%s %dp", &bytes, &held)
		must(t, err)
		if held < frames {
			return fmt.Errorf("the pod holds %d frames, and the uplink refused %d", held, a.partition.Status().Instance.Drops["uplink_refused"])
		}
		return nil
	})
	reach(t, far.Namespace, other)
}
