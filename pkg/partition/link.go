package partition

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
)

// An instance carries a partition's frames over the fabric, by either link protocol.
type instance interface {
	io.Closer
	Health() error
	Limited() bool
	MTU() int
	Capture(ctx context.Context, out io.Writer, snapLen int) (missed uint64, err error)

	Claim(context.Context, netip.Addr, time.Duration) error
	Defend(netip.Addr)
	Conflict(netip.Addr) error
	Release(netip.Addr)
	// Forget undoes assign for one MAC.
	Forget(ether.MAC)

	// These need Partition.mu.
	assign(*pod)
	assignTaken(*pod, netip.Addr)
	describe(*Status)

	// awaitStart returns once a new instance can take pods, and awaitPod once hosts on
	// the fabric can find the pod behind a MAC.
	awaitStart(context.Context) error
	awaitPod(context.Context, *pod, ether.MAC) error
}

// startInstance starts the one that the partition's options ask for.
func (p *Partition) startInstance(ctx context.Context, engine *datapath.Engine, uplinks []datapath.Uplink, changed func()) (instance, error) {
	if p.ethernet {
		return p.startEoIB(engine, uplinks, changed)
	}
	started, err := ipoib.Start(ctx, engine, ipoib.Config{
		PKey: p.key.PKey, Mode: p.mode, Uplinks: uplinks, Limits: p.bridge.limits(), OnChange: changed, Inheritance: p.inheritance,
	})
	return ipoibInstance{started, p}, err
}

// asIPoIB is for what only IPoIB has: routers, a choice of groups, probes and a handover
// without a gap. It needs p.mu, and returns nil unless such an instance runs.
func (p *Partition) asIPoIB() *ipoib.Instance {
	running, _ := p.instance.(ipoibInstance)
	return running.Instance
}

type ipoibInstance struct {
	*ipoib.Instance
	partition *Partition
}

func (in ipoibInstance) assign(pod *pod) {
	if pod.Routed {
		for _, addr := range addrsOf(pod.Addresses) {
			if router := in.partition.router; router != nil {
				in.AssignRouted(addr, router.mac)
			} else {
				in.Defend(addr)
			}
		}
		return
	}
	for _, addr := range pod.addresses() {
		in.Assign(addr, pod.mac)
	}
	in.partition.expectGateways(pod.Routes)
	if pod.takesAddresses() {
		// The source filter decides which of these the pod gets.
		in.Allow(pod.mac, []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)})
	} else if len(pod.Allowed) > 0 {
		in.Allow(pod.mac, pod.Allowed)
	}
}

func (in ipoibInstance) assignTaken(pod *pod, addr netip.Addr) { in.Assign(addr, pod.mac) }
func (in ipoibInstance) describe(status *Status)               { status.Instance = new(in.Status()) }
func (ipoibInstance) awaitStart(context.Context) error         { return nil } // Start has waited

func (in ipoibInstance) awaitPod(ctx context.Context, pod *pod, mac ether.MAC) error {
	if _, ok := firstIPv6(pod.Addresses); !ok {
		return nil
	}
	if err := in.AwaitGroups(ctx, mac); err != nil {
		return fmt.Errorf("join the groups of the pod's IPv6 addresses: %w", err)
	}
	return nil
}
