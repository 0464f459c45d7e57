package partition

import (
	"context"
	"errors"
	"io"
	"net/netip"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
)

// Capture is [ipoib.Instance.Capture] on the instance that runs now.
func (p *Partition) Capture(ctx context.Context, out io.Writer, snapLen int) (missed uint64, err error) {
	instance, err := p.runningInstance()
	if err != nil {
		return 0, err
	}
	return instance.Capture(ctx, out, snapLen)
}

// ProbePeer is [ipoib.Instance.ProbePeer] on the instance that runs now.
func (p *Partition) ProbePeer(ctx context.Context, addr netip.Addr) (ipoib.LinkAddr, error) {
	instance, err := p.runningInstance()
	if err != nil {
		return ipoib.LinkAddr{}, err
	}
	prober, ok := instance.(ipoibInstance)
	if !ok {
		return ipoib.LinkAddr{}, errors.New("only IPoIB partitions can be probed: ping the peer from a pod")
	}
	return prober.ProbePeer(ctx, addr)
}

func (p *Partition) runningInstance() (instance, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.instance == nil {
		return nil, p.problem
	}
	return p.instance, nil
}
