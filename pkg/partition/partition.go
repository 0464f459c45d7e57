package partition

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/eoib"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
	"github.com/ib-cni/ib-cni/pkg/undo"
	"github.com/ib-cni/ib-cni/pkg/uplink"
)

var (
	errStarting = fmt.Errorf("%w: the partition is starting", ErrTryLater)
	errClosed   = fmt.Errorf("%w: the partition is closed", ErrTryLater)
)

// A Partition is one P_Key on one port, with its pods.
type Partition struct {
	manager  *Manager
	key      Key
	mode     ipoib.Mode
	ethernet bool // the link is EoIB
	log      logrus.FieldLogger
	bridge   *bridge
	bridged  *side
	ports    uplink.Ports

	ctx     context.Context // ends when the partition does
	cancel  context.CancelFunc
	busy    sync.WaitGroup // calls and goroutines that use what end closes
	wake    chan struct{}
	ended   sync.Once
	started atomic.Bool // there is an instance; read without mu by its callback

	// These belong to whoever calls tend: Open, then the supervisor, then end.
	port    *hermon.Port
	holding undo.Stack // the card
	running undo.Stack // the instance and what it stands on
	tenure

	mu          sync.Mutex
	instance    instance
	portName    string
	problem     error // why there is no instance
	outage      outage
	promiscuous bool
	routed      *side
	router      *router
	pods        map[string]*pod // by link
	macs        map[ipoib.MAC]*pod
	owners      map[netip.Addr]*pod
	claims      map[netip.Addr]bool // held for no pod yet
}

// load takes over what the kernel has of a partition, and makes what it lacks.
func (m *Manager) load(key Key, options Options, attachments []Attachment) (_ *Partition, gone []Attachment, err error) {
	p := &Partition{
		manager: m, key: key, mode: options.mode(), ethernet: options.EoIB, problem: errStarting,
		log:    m.config.Log.WithFields(logrus.Fields{"guid": key.GUID, "pkey": key.PKey}),
		wake:   make(chan struct{}, 1),
		pods:   make(map[string]*pod),
		macs:   make(map[ipoib.MAC]*pod),
		owners: make(map[netip.Addr]*pod),
		claims: make(map[netip.Addr]bool),
	}
	p.begin(m.engines.shared.Load())
	if p.bridge, err = openBridge(m.pin(key), p.ethernet); err != nil {
		return nil, nil, fmt.Errorf("set up the bridge of partition %s: %w", key.PKey, err)
	}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.mu.Lock()
	p.bridged, err = p.openSide(p.bridge.Namespace, filter.Bridged, attachments)
	if err == nil && (p.bridge.hasNode() || slices.ContainsFunc(attachments, func(a Attachment) bool { return a.Routed })) {
		err = p.openRoutedSide(attachments)
	}
	gone = slices.DeleteFunc(slices.Clone(attachments), func(a Attachment) bool { return p.pods[a.Link] != nil })
	p.mu.Unlock()
	if err != nil {
		// Pods that were there before must survive an agent that fails to start.
		return nil, nil, errors.Join(err, p.end(p.bridge.isNew))
	}
	return p, gone, nil
}

// Key names the partition.
func (p *Partition) Key() Key { return p.key }

// enter keeps the partition from ending until p.busy.Done. It needs p.mu.
func (p *Partition) enter() error {
	if p.ctx.Err() != nil {
		return errClosed
	}
	p.busy.Add(1)
	return nil
}

// spawn runs f in the background, unless the partition has ended. It needs p.mu.
func (p *Partition) spawn(f func()) {
	if p.ctx.Err() == nil {
		p.busy.Go(f)
	}
}

// sides needs p.mu.
func (p *Partition) sides() []*side {
	return slices.DeleteFunc([]*side{p.bridged, p.routed}, func(s *side) bool { return s == nil })
}

// Close removes everything: instance, namespace, router and any pod's link.
func (p *Partition) Close() error { return p.end(true) }

// end lets go of the partition, and with remove takes it out of the kernel too.
func (p *Partition) end(remove bool) (err error) {
	p.ended.Do(func() { err = p.dismantle(remove) })
	return err
}

func (p *Partition) dismantle(remove bool) error {
	p.mu.Lock()
	p.cancel()
	p.mu.Unlock()
	p.busy.Wait()
	faults := []error{p.stop(errClosed)}

	p.mu.Lock()
	sides, pods := p.sides(), slices.Collect(maps.Values(p.pods))
	if remove {
		clear(p.pods)
	}
	p.mu.Unlock()
	for _, side := range sides {
		faults = append(faults, side.watchers.Unwind(), side.claims.Unwind())
	}
	if remove {
		// The kernel takes its time to empty a namespace, and the names may be wanted
		// again at once.
		for _, pod := range pods {
			faults = append(faults, pod.side.Remove(pod.index()))
		}
		faults = append(faults, p.removeRouter(), netdev.Unpin(p.manager.pin(p.key)), os.RemoveAll(p.guestDir()))
	}
	for _, side := range sides {
		faults = append(faults, side.filter.Close())
	}
	p.manager.leaveHost(p)
	p.manager.forget(p)
	return errors.Join(append(faults, p.bridge.Close())...)
}

// Health returns why pods cannot reach the fabric, or nil.
func (p *Partition) Health() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.health()
}

func (p *Partition) health() error {
	if p.instance == nil {
		return p.problem
	}
	return p.instance.Health()
}

// Status describes a partition.
type Status struct {
	Key
	Port     string            `json:"port,omitempty"` // mlx5_2:1, while the card is there
	Mode     ipoib.Mode        `json:"mode"`
	Problem  string            `json:"problem,omitempty"`
	Pods     int               `json:"pods"`
	Routed   bool              `json:"routed"`
	Isolated bool              `json:"isolated"` // the port is a limited member
	Filtered map[string]uint64 `json:"filtered"` // frames dropped by source filters, by reason
	Dropped  map[string]uint64 `json:"dropped"`  // and otherwise in the kernel
	Instance *ipoib.Status     `json:"instance,omitempty"`
	EoIB     *eoib.Status      `json:"eoib,omitempty"` // in place of Instance
}

// Status describes the partition now.
func (p *Partition) Status() Status {
	p.mu.Lock()
	defer p.mu.Unlock()
	status := Status{Key: p.key, Port: p.portName, Mode: p.mode, Pods: len(p.pods), Routed: p.routed != nil, Filtered: make(map[string]uint64)}
	if err := p.health(); err != nil {
		status.Problem = err.Error()
	}
	if p.instance != nil {
		p.instance.describe(&status)
	}
	if p.ctx.Err() != nil {
		return status
	}
	status.Dropped = p.kernelDrops()
	for _, side := range p.sides() {
		status.Isolated = status.Isolated || side.filter.IsIsolated()
		if side.checksums != nil {
			status.Filtered[string(filter.Malformed)] += side.checksums.Dropped()
		}
		for reason, count := range side.filter.Counts() {
			if reason == filter.Withheld {
				status.Dropped[string(reason)] += count
			} else {
				status.Filtered[string(reason)] += count
			}
		}
	}
	return status
}

// SetPromiscuous has the instance join all of the partition's groups, or stop.
func (p *Partition) SetPromiscuous(on bool) error {
	p.mu.Lock()
	instance, was := p.asIPoIB(), p.promiscuous
	p.promiscuous = on
	p.mu.Unlock()
	if instance == nil {
		return nil
	}
	err := instance.SetPromiscuous(on)
	if err != nil {
		p.mu.Lock()
		p.promiscuous = was
		p.mu.Unlock()
	}
	return err
}
