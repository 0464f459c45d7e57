package partition

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/eoib"
	"github.com/ib-cni/ib-cni/pkg/ether"
)

const (
	// gatewayPatience outlasts the election of a gateway that has just started.
	gatewayPatience = 5 * time.Second
	// maxWaitingLeases may wait for the source filter. A client whose lease is passed
	// over gets it with its next renewal.
	maxWaitingLeases = 1024
)

type eoibInstance struct {
	*eoib.Instance
	partition *Partition
	leases    chan eoib.Lease
	following sync.WaitGroup
}

func (p *Partition) startEoIB(engine *datapath.Engine, uplinks []datapath.Uplink, changed func()) (_ instance, err error) {
	in := &eoibInstance{partition: p, leases: make(chan eoib.Lease, maxWaitingLeases)}
	config := eoib.Config{PKey: p.key.PKey, Uplinks: uplinks, Limits: p.bridge.limits(), OnChange: changed}
	in.Instance, err = eoib.Start(engine, config, func(lease eoib.Lease) {
		select {
		case in.leases <- lease:
		default:
		}
	})
	if errors.Is(err, eoib.ErrUnsupportedPort) {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	} else if err != nil {
		return nil, err
	}
	in.following.Go(func() { p.followLeases(in.leases) })
	return in, nil
}

func (in *eoibInstance) Close() error {
	err := in.Instance.Close()
	close(in.leases)
	in.following.Wait()
	return err
}

func (in *eoibInstance) Forget(mac ether.MAC) { in.Logout(mac) }

func (in *eoibInstance) assign(pod *pod) {
	for _, mac := range pod.macs() {
		if err := in.Login(mac); err != nil {
			in.partition.log.WithError(err).WithField("link", pod.Link).Warn("A pod's MAC has no vNIC")
		}
	}
	for _, addr := range append(addrsOf(pod.Addresses), pod.LinkLocal) {
		if addr.IsValid() {
			in.Assign(addr, pod.mac)
		}
	}
}

// assignTaken leaves the address to whichever of the pod's MACs has it.
func (in *eoibInstance) assignTaken(_ *pod, addr netip.Addr) { in.Release(addr) }

func (in *eoibInstance) describe(status *Status) { status.EoIB = new(in.Status()) }

func (in *eoibInstance) awaitStart(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, gatewayPatience)
	defer cancel()
	if err := in.AwaitHealth(ctx); err != nil {
		return tryLater(err)
	}
	return nil
}

func (in *eoibInstance) awaitPod(ctx context.Context, _ *pod, mac ether.MAC) error {
	ctx, cancel := context.WithTimeout(ctx, gatewayPatience)
	defer cancel()
	err := in.Login(mac)
	if err == nil {
		err = in.AwaitLogin(ctx, mac)
	}
	if err != nil && ctx.Err() != nil {
		return tryLater(err)
	}
	return err
}
