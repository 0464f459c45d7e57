//go:build system

package partition

import (
	"strings"
	"testing"
)

func TestUnicastFromTheFabricSkipsTheBridge(t *testing.T) {
	_, a, b := twoNodes(t)
	near, far := a.pod("10.0.0.1/24"), b.pod("10.0.0.2/24")
	reach(t, near.Namespace, far)
	entered := func() uint64 {
		link, err := a.partition.bridge.LinkByName(uplinkName)
		must(t, err)
		return link.Attrs().Statistics.RxPackets
	}
	before := entered()
	run(t, near.Namespace, "ping -f -c 500 10.0.0.2")
	if crossed := entered() - before; crossed > 100 {
		t.Errorf("%d frames entered the bridge during 500 pings", crossed)
	}
}

func TestBridgeLearnsOnlyTheNeighboursInUse(t *testing.T) {
	_, a, b := twoNodes(t)
	near, used, stranger := a.pod("10.0.0.1/24"), b.pod("10.0.0.2/24"), b.pod("10.0.0.3/24")
	reach(t, near.Namespace, used)
	heard := openWire(t, near)
	broadcast := ip4("10.0.0.3", 17, 0, make([]byte, 8))
	openWire(t, stranger).send(t, append(mac("01:00:5e:00:00:01"), frame(stranger.MAC, 0x0800, broadcast)[6:]...))
	heard.await(t, append(mac("01:00:5e:00:00:01"), frame("02:1a:00:00:00:01", 0x0800, broadcast)[6:]...))
	if entries := run(t, a.bridge(), "bridge fdb show dev "+uplinkName); !strings.Contains(entries, "02:1b:0a:00:00:02") || strings.Contains(entries, "02:1b:0a:00:00:03") {
		t.Errorf("the bridge knows:\n%s", entries)
	}
}
