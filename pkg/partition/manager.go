package partition

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

// Config describes a Manager.
type Config struct {
	RunDir   string
	Registry *hermon.Registry // stays the caller's, to close after the Manager
	Workers  int              // per port; zero for the default
	Log      logrus.FieldLogger
	Gateways []Gateway // see StartGateways
	// OnVanish is told of an attachment whose link went without Detach, as it does
	// with its namespace. It runs on a goroutine of its own and may call Detach.
	OnVanish func(Key, Attachment)
	// OnChange is told that a partition's health may have changed. It must not block.
	OnChange func(Key)
}

// A Manager owns the node's partitions and the engines that they share.
type Manager struct {
	config   Config
	host     *netdev.Namespace
	engines  engines
	opening  singleflight.Group
	gateways gateways

	mu         sync.Mutex
	partitions map[Key]*Partition
	routed     *Partition // the one that has pods in the host's namespace
}

// NewManager prepares the run directory. It needs no card. The calling thread's
// network namespace is the host's from then on.
func NewManager(config Config) (*Manager, error) {
	if config.Log == nil {
		config.Log = logrus.StandardLogger()
	}
	if config.OnVanish == nil {
		config.OnVanish = func(Key, Attachment) {}
	}
	if config.OnChange == nil {
		config.OnChange = func(Key) {}
	}
	m := &Manager{config: config, partitions: make(map[Key]*Partition)}
	m.engines = engines{config: config, byPort: make(map[*hermon.Port]*engine)}
	for _, wanted := range config.Gateways {
		m.gateways.all = append(m.gateways.all, &gateway{Gateway: wanted})
	}
	err := os.MkdirAll(m.pinDir(), 0o700)
	if err == nil && inContainer() {
		err = requireSharedMount(m.pinDir())
	}
	if err != nil {
		return nil, err
	}
	if m.host, err = netdev.Current(); err != nil {
		return nil, err
	}
	return m, nil
}

func (m *Manager) pinDir() string     { return filepath.Join(m.config.RunDir, "netns") }
func (m *Manager) pin(key Key) string { return filepath.Join(m.pinDir(), key.String()) }

// inContainer reports whether the mount namespace is likely to end with the process.
func inContainer() bool { return os.Getpid() == 1 || os.Getenv("KUBERNETES_SERVICE_HOST") != "" }

func requireSharedMount(dir string) error {
	shared, err := netdev.SharesMounts(dir)
	if err == nil && !shared {
		err = fmt.Errorf("%s is not on a shared mount, so every pod would lose its interface when this container stops: mount the run directory from the host with mountPropagation: Bidirectional (rshared in Docker)", dir)
	}
	return err
}

// Close lets go of every partition, and leaves namespaces and pods to the next agent.
func (m *Manager) Close() error {
	m.switchGateways(func(g *gateways) { g.wanted = false })
	// Each waits for several RCU grace periods, which they can share.
	var group errgroup.Group
	for _, p := range m.all() {
		group.Go(func() error { return p.end(false) })
	}
	return errors.Join(group.Wait(), m.host.Close())
}

func (m *Manager) all() []*Partition {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.partitions))
}

func (m *Manager) find(key Key) *Partition {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.partitions[key]
}

// Options are what the networks on one partition must agree on.
type Options struct {
	Mode ipoib.Mode `json:"mode"`
	EoIB bool       `json:"eoib,omitempty"`
}

func (o Options) mode() ipoib.Mode {
	if o.EoIB {
		return ipoib.ModeDatagram
	}
	if o.Mode == "" {
		return ipoib.ModeAuto
	}
	return o.Mode
}

// Open makes a partition's namespace and starts its instance. If the partition is
// open already it is returned, or refused with ErrInvalid if the options differ.
// Opens are not counted: one Close ends them all.
func (m *Manager) Open(ctx context.Context, key Key, options Options) (*Partition, error) {
	opened, err, _ := m.opening.Do(key.String(), func() (any, error) {
		if p := m.find(key); p != nil {
			return p, nil
		}
		p, _, err := m.load(key, options, nil)
		if err != nil {
			return nil, err
		}
		if err = p.tend(ctx); err == nil {
			err = p.instance.awaitStart(ctx)
		}
		if err != nil {
			return nil, errors.Join(err, p.Close())
		}
		m.serve(p)
		return p, nil
	})
	if err != nil {
		return nil, err
	}
	p := opened.(*Partition)
	if p.ethernet != options.EoIB {
		return nil, fmt.Errorf("%w: partition %s runs another link protocol for another network: give both the same link", ErrInvalid, key.PKey)
	}
	if p.mode != options.mode() {
		return nil, fmt.Errorf("%w: mode is %q, but partition %s runs in mode %q for another network: give both the same mode", ErrInvalid, options.mode(), key.PKey, p.mode)
	}
	return p, nil
}

// Adopt takes over the partition that an earlier agent left, without waiting for
// the card: the instance starts when it can. Pods' links that are not among
// attachments are removed. Attachments whose link is missing are returned as gone,
// and need no Detach. If the namespace is missing, an empty one is made. For a
// routed network, call SetRouter next.
func (m *Manager) Adopt(key Key, options Options, attachments []Attachment) (p *Partition, gone []Attachment, err error) {
	if m.find(key) != nil {
		return nil, nil, fmt.Errorf("partition %s is %w", key, ErrInUse)
	}
	if p, gone, err = m.load(key, options, attachments); err != nil {
		return nil, nil, err
	}
	m.serve(p)
	return p, gone, nil
}

func (m *Manager) serve(p *Partition) {
	p.busy.Go(p.supervise)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.partitions[p.key] = p
}

func (m *Manager) forget(p *Partition) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.partitions, p.key)
}

// Prune removes what an earlier agent left of partitions that are not open. Call it
// once, after the last Adopt.
func (m *Manager) Prune() error {
	pins, err := os.ReadDir(m.pinDir())
	faults := []error{err}
	for _, pin := range pins {
		key, err := parseKey(pin.Name())
		if err != nil || m.find(key) != nil {
			continue
		}
		p, _, err := m.load(key, Options{}, nil)
		if err == nil {
			err = p.Close()
		}
		faults = append(faults, err)
	}
	m.leaveStrayGroups()
	return errors.Join(faults...)
}
