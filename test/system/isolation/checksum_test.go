//go:build system

package isolation

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/offload"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// newOffloadInjector sends frames that start with an offload header.
func newOffloadInjector(t *testing.T, pod *lab.Pod) injector {
	out := newInjector(t, pod)
	raw, err := out.socket.SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) { must(t, unix.SetsockoptInt(int(fd), unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1)) }))
	return out
}

func (p path) dccp(payload []byte) []byte {
	return p.frame(unix.IPPROTO_DCCP, slices.Concat([]byte{0, 9, 0, 9}, payload))
}

// The checksum is aimed at a port, since newer kernels let none start in the IP header,
// and at DCCP's, since some put a UDP checksum back in its place.
func TestPendingChecksumRewritesNothingFiltered(t *testing.T) {
	const ethernetLen, headLen, portAt = 14, 8, 2
	inBothAttachments(t, func(t *testing.T, routed bool, keys []string) {
		left, right := scene.TwoNodes(t, scene.Partitions)
		rogue := scene.Pod(t, left, "rogue", red, keys...)
		out := newOffloadInjector(t, rogue)
		for _, node := range []*lab.Node{left, right} {
			target := scene.Pod(t, node, "target on "+node.Name, red, keys...)
			v4, v6 := pathsTo(t, rogue, target)
			seen := newTap(t, target)
			for portsAt, way := range map[int]path{20: v4, 40: v6} {
				none, onPort := make([]byte, offload.HeaderLen), make([]byte, offload.HeaderLen)
				offload.Header{NeedsChecksum: true, ChecksumStart: portsAt, ChecksumOffset: portAt}.Encode(onPort, ethernetLen)
				forged, honest := marked(way.dccp), marked(way.dccp)
				out.send(slices.Concat(onPort, forged.frames[0]))
				must(t, seen.await(honest.shows, func() { out.send(slices.Concat(none, honest.frames[0])) }))
				if seen.saw(forged.shows) && !seen.saw(signature{forged.frames[0][ethernetLen+portsAt:][:headLen]}) {
					t.Errorf("%s got a packet that was changed after the filter", target.Name)
				}
			}
		}
		if refused := drops(t, left)["malformed_from_pod"]; !routed && refused != 2 {
			t.Errorf("the agent refused %d frames, want the two for the fabric", refused)
		}
		if refused := filtered(t, left, "malformed"); routed && refused != 4 {
			t.Errorf("the host refused %d frames, want all four", refused)
		}
	})
}
