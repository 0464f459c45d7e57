package agent

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// A fakeNode stands in for the kernel and the fabric, and outlives agents as they do.
type fakeNode struct {
	mu         sync.Mutex
	partitions map[partition.Key]*fakePartition
	links      int
	portDown   bool
	foreign    netip.Prefix // other hosts answer for these
	probing    int
	// A gate that is not nil holds up the calls of its kind until it is closed.
	probeGate, attachGate chan struct{}
	attachErr             error
}

type fakePartition struct {
	node        *fakeNode
	key         partition.Key
	open        bool
	links       map[string]partition.Attachment
	claims      map[netip.Addr]bool
	router      partition.Router
	routes      []partition.Route
	promiscuous bool
}

func (n *fakeNode) lock() (unlock func()) { n.mu.Lock(); return n.mu.Unlock }

func (n *fakeNode) set(change func()) { defer n.lock()(); change() }

func (n *fakeNode) Choose(selector partition.Selector) (partition.Key, error) {
	if selector.PKey == 0x8099 {
		return partition.Key{}, hermon.ErrNoPKey
	}
	return partition.Key{GUID: 1, PKey: selector.PKey}, nil
}

func (n *fakeNode) Open(_ context.Context, key partition.Key, options partition.Options) (plumbing, error) {
	if err := n.health(); err != nil {
		return nil, err
	}
	p, _, err := n.Adopt(key, options, nil)
	return p, err
}

func (n *fakeNode) Adopt(key partition.Key, _ partition.Options, links []partition.Attachment) (_ plumbing, gone []partition.Attachment, _ error) {
	defer n.lock()()
	p := &fakePartition{node: n, key: key, open: true, links: map[string]partition.Attachment{}, claims: map[netip.Addr]bool{}}
	for _, link := range links {
		if old := n.partitions[key]; old != nil && old.links[link.Link].Link != "" {
			p.links[link.Link] = link
		} else {
			gone = append(gone, link)
		}
	}
	n.partitions[key] = p
	return p, gone, nil
}

func (n *fakeNode) Prune() error {
	defer n.lock()()
	maps.DeleteFunc(n.partitions, func(_ partition.Key, p *fakePartition) bool { return !p.open })
	return nil
}

func (n *fakeNode) Ports() ([]partition.PortStatus, error) {
	return []partition.PortStatus{{Name: "card:1", GUID: 1, Active: n.health() == nil}}, nil
}

func (n *fakeNode) PortsWithDrops() ([]partition.PortStatus, error) { return n.Ports() }

func (n *fakeNode) Close() error {
	defer n.lock()()
	for _, p := range n.partitions {
		p.open = false
	}
	return nil
}

func (n *fakeNode) health() error {
	defer n.lock()()
	if n.portDown {
		return fmt.Errorf("%w: the port is down", partition.ErrTryLater)
	}
	return nil
}

func pass(ctx context.Context, gate chan struct{}) error {
	if gate != nil {
		select {
		case <-gate:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (p *fakePartition) Claim(ctx context.Context, addr netip.Addr, _ time.Duration) error {
	var gate chan struct{}
	p.node.set(func() { gate = p.node.probeGate; p.node.probing++ })
	defer p.node.set(func() { p.node.probing-- })
	if err := pass(ctx, gate); err != nil {
		return err
	}
	if err := p.Conflict(addr); err != nil {
		return err
	}
	p.Defend(addr)
	return nil
}

func (p *fakePartition) Conflict(addr netip.Addr) error {
	defer p.node.lock()()
	if p.node.foreign.Contains(addr) {
		return &ipoib.ConflictError{Addr: addr, Holder: ipoib.LinkAddr{QPN: 0xabc}}
	}
	return nil
}

func (p *fakePartition) Attach(_ context.Context, request partition.Request) (link partition.Attachment, err error) {
	var gate chan struct{}
	p.node.set(func() {
		gate, err = p.node.attachGate, p.node.attachErr
		if i := slices.IndexFunc(request.Addresses, func(address netip.Prefix) bool { return !p.claims[address.Addr()] }); i >= 0 {
			err = fmt.Errorf("%v was not claimed", request.Addresses[i])
		}
		if err == nil {
			p.node.links++
			link = partition.Attachment{Link: fmt.Sprint("link", p.node.links), IfName: request.IfName, Routed: request.Routed, Addresses: request.Addresses, Routes: request.Routes}
			p.links[link.Link] = link
		}
	})
	if gate != nil {
		<-gate
	}
	return link, err
}

func (p *fakePartition) Check(link partition.Attachment, _ *os.File) error {
	for _, address := range link.Addresses {
		if err := p.Conflict(address.Addr()); err != nil {
			return err
		}
	}
	return p.Health()
}

func (p *fakePartition) change(change func()) error { p.node.set(change); return nil }

func (p *fakePartition) Defend(addr netip.Addr)   { p.node.set(func() { p.claims[addr] = true }) }
func (p *fakePartition) Release(addr netip.Addr)  { p.node.set(func() { delete(p.claims, addr) }) }
func (p *fakePartition) Health() error            { return p.node.health() }
func (p *fakePartition) Status() partition.Status { return partition.Status{Key: p.key} }

func (p *fakePartition) Detach(link partition.Attachment) error {
	return p.change(func() { delete(p.links, link.Link) })
}

func (p *fakePartition) SetRouter(router partition.Router) error {
	return p.change(func() { p.router = router })
}

func (p *fakePartition) SetRoutes(routes []partition.Route) error {
	return p.change(func() { p.routes = routes })
}

func (p *fakePartition) SetPromiscuous(on bool) error {
	return p.change(func() { p.promiscuous = on })
}

func (p *fakePartition) Close() error {
	return p.change(func() { delete(p.node.partitions, p.key) })
}
