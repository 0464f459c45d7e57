package agent

import (
	"context"
	"net/netip"
	"sync"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipam"
)

const shared = `"subnets":["10.0.0.0/16"]`

// A fakeCluster holds the ranges that it is told to, and forbids P_Key 0x8020.
type fakeCluster struct {
	ipam.Fixed
	mu      sync.Mutex
	routes  []api.Route
	refused []uint
}

func newClusterHarness(t *testing.T, held string) (*harness, *fakeCluster) {
	h, c := newHarness(t), new(fakeCluster)
	c.hold(held)
	h.cluster = c
	h.restart()
	return h, c
}

func (c *fakeCluster) hold(addresses string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.Ranges = []netip.Prefix{netip.MustParsePrefix(addresses)}
}

func (c *fakeCluster) Held() []ipam.Block {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.Fixed.Held()
}

func (c *fakeCluster) Routes() []api.Route { return c.routes }

func (c *fakeCluster) Blocks(context.Context, ib.PKey, *api.Network) (ipam.Source, error) {
	return c, nil
}

func (c *fakeCluster) Permit(pkey ib.PKey, _ *api.Request) error {
	if pkey == 0x8020 {
		return api.Errorf(api.CodeForbidden, "forbidden")
	}
	return nil
}

func (c *fakeCluster) Refused(_ *api.Request, err *types.Error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.refused = append(c.refused, err.Code)
}

func TestAWithdrawnBlockGivesNoMoreAddresses(t *testing.T) {
	h, c := newClusterHarness(t, "10.0.1.0/27")
	h.want(h.add("a", shared), "10.0.1.1/27")
	h.want(h.agent.Usage()[testKey.PKey].Taken, "[10.0.1.1]")
	c.hold("10.0.2.0/27")
	h.want(h.add("b", shared), "10.0.2.1/27")
	h.must(h.Delete(keyOf("a")))
	h.eventually("its spares are let go", func() bool {
		for addr := range h.partitions[testKey].claims {
			if addr.Less(netip.MustParseAddr("10.0.2.0")) {
				return false
			}
		}
		return true
	})
	h.want(h.add("c", shared), "10.0.2.2/27")
}

func TestALostBlockCostsNoPodAnIPFamily(t *testing.T) {
	const dualStack = `"subnets":["10.0.0.0/16","fd00::/64"]`
	h, c := newClusterHarness(t, "fd00::/123")
	h.wantError(h.try(api.Add, "a", dualStack), types.ErrTryAgainLater, "10.0.0.0/16")
	c.mu.Lock()
	c.Ranges = append(c.Ranges, netip.MustParsePrefix("10.0.1.0/27"))
	c.mu.Unlock()
	h.want(h.add("a", dualStack), "10.0.1.1/27,fd00::1/123")
}

func TestAForbiddenPodOpensNoPartition(t *testing.T) {
	h, c := newClusterHarness(t, "10.0.1.0/27")
	h.set(func() { h.portDown = true }) // so that opening would fail otherwise
	h.wantError(h.try(api.Add, "a", smallRange+`,"pkey":"0x8020"`), api.CodeForbidden, "forbidden")
	h.stop()
	h.want(c.refused, "[108]")
}

func TestTheAnchorHoldsAPodlessNodeAcrossAgents(t *testing.T) {
	h, c := newClusterHarness(t, "10.0.1.0/24")
	c.routes = []api.Route{{Dst: netip.MustParsePrefix("10.0.2.0/24"), Gateway: netip.MustParseAddr("10.0.2.1")}}
	network := h.request(api.Add, "", `"attach":"routed"`).Network
	h.must(h.agent.Anchor(t.Context(), network))
	h.timing.grace = 0
	h.restart()
	h.set(func() {
		h.want(h.partitions[testKey].router.Addresses, "[10.0.1.1/24]")
		h.want(h.partitions[testKey].routes[0].Via, "10.0.2.1")
	})

	c.hold("10.0.3.0/24") // the node has registered anew
	if h.agent.Anchor(t.Context(), network) == nil {
		t.Error("the node changed its address in place")
	}
	h.wantNothingLeft()
	h.must(h.agent.Anchor(t.Context(), network))
	h.want(h.add("a", `"attach":"routed"`), "10.0.3.2/24")

	h.must(h.agent.Dismantle())
	h.wantNothingLeft()
	h.restart()
	h.want(h.podNames(), "[]")
	h.wantNothingLeft()
}
