package agent

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/api"
)

func TestPodsGetTheirSubnetsLength(t *testing.T) {
	h := newHarness(t)
	const dual = `"subnets":["fd60::/64","10.60.0.0/16"],"ranges":["fd60::1:0/112","10.60.1.0/24"],"exclude":["10.60.1.1"],"routes":[{"dst":"0.0.0.0/0","gw":"10.60.1.2"}]`
	h.want(h.add("a", dual), "10.60.1.3/16,fd60::1:1/64")
	h.want(h.add("b", asking("10.60.9.9", dual)), "10.60.9.9/16,fd60::1:2/64")
	h.wantError(h.try(api.Add, "c", asking("10.61.0.1", dual)), types.ErrInvalidNetworkConfig, "10.60.0.0/16")
	h.wantError(h.try(api.Add, "c", asking("10.60.9.9", dual)), api.CodeAddressInUse, `by "b"`)
	h.wantError(h.try(api.Add, "c", `"subnets":["10.60.0.0/16"]`), types.ErrInvalidNetworkConfig, `"ranges" is missing`)
}

func TestAddTakesAnAddressProbedAhead(t *testing.T) {
	h := newHarness(t)
	const wide = `"ranges":["10.0.0.0/8"]`
	h.add("a", wide)
	h.eventually("spares are claimed", func() bool {
		claims := h.partitions[testKey].claims
		return claims[netip.MustParseAddr("10.0.0.2")] && claims[netip.MustParseAddr("10.0.0.4")]
	})
	h.set(func() { h.probeGate = make(chan struct{}) })
	h.want(h.add("b", wide), "10.0.0.2/8")
	h.want(h.add("c", asking("10.0.0.4", wide)), "10.0.0.4/8")
}

func TestABurstProbesAllAtOnce(t *testing.T) {
	h := newHarness(t)
	const pods = 250
	gate := make(chan struct{})
	h.set(func() { h.probeGate = gate })
	var burst errgroup.Group
	for i := range pods {
		burst.Go(func() error { return h.try(api.Add, fmt.Sprint(i), `"ranges":["10.0.0.0/24"]`) })
	}
	h.eventually("every ADD has its probe", func() bool { return h.probing >= pods })
	close(gate)
	h.must(burst.Wait())
	distinct := map[netip.Prefix]bool{}
	for _, pod := range h.agent.Report().Pods {
		distinct[pod.Addresses[0]] = true
	}
	h.want(len(distinct), "250")
}

func TestAddressesOfOtherHostsAreSkipped(t *testing.T) {
	h := newHarness(t)
	h.set(func() { h.foreign = netip.MustParsePrefix("10.0.0.0/30") })
	h.want([]string{h.add("a", smallRange), h.add("b", smallRange), h.add("c", smallRange)}, "[10.0.0.4/29 10.0.0.5/29 10.0.0.6/29]")
	h.wantError(h.try(api.Add, "d", smallRange), api.CodeExhausted, "abc")
	h.wantError(h.try(api.Add, "d", asking("10.0.0.2/24", `"ipam":{}`)), api.CodeAddressInUse, "10.0.0.2")
	h.set(func() { h.foreign = netip.MustParsePrefix("10.0.0.2/31") })
	h.want(h.add("d", smallRange), "10.0.0.1/29")
}

func TestASpareThatAHostTookSinceIsSkipped(t *testing.T) {
	h := newHarness(t)
	h.add("a", smallRange)
	h.eventually("the spare is claimed", func() bool { return len(h.partitions[testKey].claims) == 3 })
	h.set(func() { h.foreign = netip.MustParsePrefix("10.0.0.2/32") })
	h.want(h.add("b", smallRange), "10.0.0.3/29")
}

func TestProxyARPEndsTheSearch(t *testing.T) {
	h := newHarness(t)
	h.set(func() { h.foreign = netip.MustParsePrefix("10.0.0.0/8") })
	h.wantError(h.try(api.Add, "a", `"ranges":["10.0.0.0/8"]`), api.CodeAddressInUse, "proxy ARP")
	h.wantNothingLeft()
}

func TestNetworksShareAPartitionsAddresses(t *testing.T) {
	h := newHarness(t)
	const other = smallRange + `,"name":"other","probeWindow":"1s"`
	distinct := map[string]bool{h.add("first", smallRange): true}
	for i := range 5 {
		distinct[h.add(fmt.Sprint(i), other)] = true
	}
	h.want(len(distinct), "6")
	h.wantError(h.try(api.Add, "late", smallRange), api.CodeExhausted, "10.0.0.0/29")
	h.want(h.add("elsewhere", smallRange+`,"pkey":"0x8020"`), "10.0.0.1/29")
}

func TestAFreedAddressComesLastEvenAfterThePartitionClosed(t *testing.T) {
	h := newHarness(t)
	h.timing.grace = 0
	h.restart()
	distinct := map[string]bool{}
	for range 6 {
		distinct[h.add("a", smallRange)] = true
		h.must(h.Delete(keyOf("a")))
		h.wantNothingLeft()
	}
	h.want(len(distinct), "6")
}

func TestADeadPodsAddressGoesToTheADDThatWaits(t *testing.T) {
	h := newHarness(t)
	h.timing.freed = time.Minute
	h.restart()
	const single = `"ranges":["10.0.0.7/32"]`
	h.add("dead", single)
	var waiting errgroup.Group
	waiting.Go(func() error { return h.try(api.Add, "next", single) })
	h.eventually("the ADD is under way", func() bool { _, users := h.agent.site(testKey); return users == 2 })
	h.agent.linkVanished(testKey, h.agent.attachment(keyOf("dead").ID()).Link)
	h.must(waiting.Wait())
	h.want(h.podNames(), "[next]")
}
