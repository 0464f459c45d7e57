// Package agent keeps a node's attachments. It serves the plugin's socket, gives
// pods addresses that nobody else holds, opens a partition for its first pod and
// closes it after the last, and takes over what an earlier agent left.
package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// Config describes an agent.
type Config struct {
	RunDir   string
	Provider hermon.Provider
	Workers  int // per port; zero for the default
	// WaitForCard has the agent idle on a node without a card, and not fail.
	WaitForCard bool
	// Cluster is nil on a lone host, where networks without "ranges" are refused.
	Cluster Cluster
	Log     logrus.FieldLogger
	// Gateways are the EoIB gateways that the agent plays.
	Gateways []partition.Gateway
	// Generation orders the agents of a run directory: none takes over from a higher.
	Generation uint64

	stoodBy bool
	// OnRequest, if set, is told how each request went.
	OnRequest func(verb api.Verb, took time.Duration, err error)
}

// timing holds the agent's waits.
type timing struct {
	// grace keeps a partition open after its last pod, for that pod's successor.
	grace time.Duration
	// port is how long ADD waits for a port that is down.
	port time.Duration
	// freed is how long ADD waits for an address when there is none. The kernel
	// tears a namespace down some time after its last user has gone.
	freed time.Duration
	// linger is how long an agent that has handed over still takes packets.
	linger time.Duration
}

var defaultTiming = timing{grace: 2 * time.Second, port: 5 * time.Second, freed: time.Second, linger: ipoib.HandoverLinger}

// An Agent serves one run directory.
type Agent struct {
	config   Config
	timing   timing
	records  *records
	manager  manager
	gateways func() []partition.GatewayStatus
	listener *net.UnixListener
	office   office
	gate     gate
	guest    bool // a predecessor has not let go yet

	ctx     context.Context // ends with Close, or when a successor has taken over
	cancel  context.CancelFunc
	running sync.WaitGroup
	held    undo.Stack

	attachmentLocks locks[api.ID]
	siteLocks       locks[partition.Key]
	// attaching is read-locked from the making of a link until it is in attachments.
	attaching sync.RWMutex
	anchor    anchor

	mu          sync.Mutex
	attachments map[api.ID]*attachment
	sites       map[partition.Key]*site
	// books outlive their sites, so that a freed address comes last even then.
	books map[partition.Key]*book
}

// Start adopts the attachments recorded in the run directory, from the agent that
// serves it if there is one, and serves its socket until it is Done.
func Start(config Config) (_ *Agent, err error) {
	a := newAgent(config, defaultTiming)
	defer a.held.UnwindOnError(&err)
	registry := hermon.NewRegistry(config.Provider)
	a.held.Push(registry.Close)
	if err := a.lookForCards(registry); err != nil {
		return nil, err
	}
	var m *partition.Manager
	a.gateways = func() []partition.GatewayStatus { return m.Gateways() }
	err = a.start(func() (_ manager, err error) {
		m, err = partition.NewManager(partition.Config{
			RunDir: config.RunDir, Registry: registry, Workers: config.Workers, Log: config.Log,
			OnVanish: a.linkVanished, Gateways: config.Gateways,
		})
		return kernelManager{m}, err
	})
	if err != nil {
		return nil, err
	}
	m.StartGateways()
	return a, nil
}

func newAgent(config Config, timing timing) *Agent {
	a := &Agent{
		config:      config,
		timing:      timing,
		gateways:    func() []partition.GatewayStatus { return nil },
		attachments: make(map[api.ID]*attachment),
		sites:       make(map[partition.Key]*site),
		books:       make(map[partition.Key]*book),
	}
	a.ctx, a.cancel = context.WithCancel(context.Background())
	return a
}

func (a *Agent) lookForCards(registry *hermon.Registry) error {
	devices, err := registry.Scan()
	switch {
	case len(devices) == 0 && !a.config.WaitForCard:
		return err
	case len(devices) == 0:
		a.config.Log.WithError(err).Warn("Idling until a card appears")
	case err != nil:
		a.config.Log.WithError(err).Warn("Leaving out cards that do not work")
	}
	return registry.Release(devices...)
}

func (a *Agent) start(newManager func() (manager, error)) (err error) {
	if err := os.MkdirAll(a.config.RunDir, 0o700); err != nil {
		return fmt.Errorf("make the run directory: %w: run as root, or choose another with --run-dir", err)
	}
	a.held.Push(a.vacate)
	predecessor, err := a.claimRunDir()
	if err != nil {
		return err
	}
	if predecessor != nil {
		defer predecessor.Close()
	}
	if a.records, err = openRecords(a.config.RunDir, a.config.Log); err != nil {
		return err
	}
	if a.manager, err = newManager(); err != nil {
		return err
	}
	a.held.Push(a.manager.Close)
	a.held.Push(a.stop)
	if err := a.takeOffice(predecessor); err != nil {
		return err
	}
	a.held.Push(a.finishHandover)
	a.background(a.accept)
	log := a.config.Log.WithField("socket", a.listener.Addr().String())
	if problem := readiness(a.manager.Ports()); problem != nil {
		log = log.WithField("waitingFor", problem.Error())
	}
	log.Info("Serving")
	return nil
}

// Close rolls back the calls under way and lets go of the cards. Pods keep their
// links and addresses, for the next agent to adopt.
func (a *Agent) Close() error { return a.held.Unwind() }

func (a *Agent) stop() error {
	a.mu.Lock()
	a.cancel()
	a.mu.Unlock()
	faults := []error{a.stopListening()}
	a.running.Wait()
	for _, site := range a.allSites() {
		if !a.guest {
			faults = append(faults, a.closeIfIdle(site))
		}
		site.book.close()
	}
	return errors.Join(faults...)
}

// background runs work that Close waits for, unless Close has begun.
func (a *Agent) background(work func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ctx.Err() == nil {
		a.running.Go(work)
	}
}
