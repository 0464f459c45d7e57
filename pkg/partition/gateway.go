package partition

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"sync"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/eoib"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/undo"
	"github.com/ib-cni/ib-cni/pkg/uplink"
)

const gatewayPoll = 250 * time.Millisecond

// A Gateway asks for an EoIB gateway. It leaves nothing in the kernel: it reaches its
// Ethernet through packet sockets, so it stops bridging the moment that it ends.
type Gateway struct {
	PKey      ib.PKey `json:"pkey"`
	Interface string  `json:"interface,omitempty"` // in the host's namespace; empty for none
}

// GatewayStatus describes one of the node's EoIB gateways.
type GatewayStatus struct {
	Gateway
	Port    string              `json:"port,omitempty"`
	Problem string              `json:"problem,omitempty"`
	Running *eoib.GatewayStatus `json:"running,omitempty"`
}

// gateways run from StartGateways to Close, but not during a handover.
type gateways struct {
	all []*gateway

	mu           sync.Mutex
	wanted, held bool
	cancel       context.CancelFunc // nil unless they run
	supervisors  sync.WaitGroup
}

type gateway struct {
	Gateway

	mu      sync.Mutex
	running *eoib.Gateway
	port    string
	problem error // why it is not running
}

// StartGateways starts those of the config. Each waits for its port and its interface.
func (m *Manager) StartGateways() { m.switchGateways(func(g *gateways) { g.wanted = true }) }

func (m *Manager) switchGateways(change func(*gateways)) {
	g := &m.gateways
	g.mu.Lock()
	defer g.mu.Unlock()
	change(g)
	switch run := g.wanted && !g.held; {
	case run && g.cancel == nil:
		var ctx context.Context
		ctx, g.cancel = context.WithCancel(context.Background())
		for _, one := range g.all {
			g.supervisors.Go(func() { m.superviseGateway(ctx, one) })
		}
	case !run && g.cancel != nil:
		g.cancel()
		g.supervisors.Wait()
		g.cancel = nil
	}
}

func (m *Manager) superviseGateway(ctx context.Context, g *gateway) {
	var last string
	for ctx.Err() == nil {
		err := m.runGateway(ctx, g)
		g.set(nil, "", err)
		if ctx.Err() == nil && err.Error() != last {
			last = err.Error()
			m.config.Log.WithError(err).WithField("pkey", g.PKey).Warn("The EoIB gateway cannot run")
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Second):
		}
	}
}

func (g *gateway) set(running *eoib.Gateway, port string, problem error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.running, g.port, g.problem = running, port, problem
}

// runGateway always returns why it has ended. A gateway that lacks its Ethernet ends
// altogether, so that a standby takes over.
func (m *Manager) runGateway(ctx context.Context, g *gateway) (err error) {
	var held undo.Stack
	defer held.UnwindOnError(&err)
	key, err := m.Choose(Selector{PKey: g.PKey})
	if err != nil {
		return err
	}
	port, err := m.holdPort(key)
	if err != nil {
		return err
	}
	held.Push(func() error { return m.config.Registry.Release(port.Device()) })
	if err := eoib.CheckPort(port); err != nil {
		return err
	}

	// The limits are what any Ethernet card's driver takes.
	const largest = math.MaxUint16 - datapath.EthernetLen
	config := eoib.GatewayConfig{PKey: g.PKey, Limits: datapath.FrameLimits{IPv4: largest, IPv6: largest}}
	config.Name, _ = os.Hostname() // only for people to read
	var sockets *uplink.Group
	if g.Interface != "" {
		if sockets, err = m.openEthernet(g.Interface); err != nil {
			return err
		}
		held.Push(sockets.Close)
		config.Uplinks = []datapath.Uplink{sockets.Sockets[0]}
	}
	engine, err := m.engines.acquire(port)
	if err != nil {
		return err
	}
	held.Push(func() error { return m.engines.release(port) })
	running, err := eoib.StartGateway(engine, config)
	if err != nil {
		return err
	}
	held.Push(running.Close)
	g.set(running, port.String(), nil)
	defer g.set(nil, "", errors.New("the gateway is stopping"))
	for err == nil {
		select {
		case <-ctx.Done():
			return errors.New("the gateway has stopped")
		case <-time.After(gatewayPoll):
			err = m.checkGateway(g, port, sockets)
		}
	}
	return err
}

func (m *Manager) checkGateway(g *gateway, port *hermon.Port, sockets *uplink.Group) error {
	if port.Device().Failed() {
		return fmt.Errorf("the card of port %s has failed or was removed", port)
	}
	if err := usable(port, g.PKey); err != nil || sockets == nil {
		return err
	}
	if _, err := m.findEthernet(g.Interface); err != nil {
		return err
	}
	return sockets.Err()
}

func (m *Manager) findEthernet(name string) (index int, err error) {
	link, err := m.host.LinkByName(name)
	switch {
	case err != nil:
		return 0, fmt.Errorf("find interface %q of --eoib-gateway: %w", name, err)
	case link.Attrs().EncapType != "ether":
		return 0, fmt.Errorf("interface %q is not Ethernet: name another in --eoib-gateway", name)
	case link.Attrs().Flags&net.FlagRunning == 0:
		return 0, fmt.Errorf("interface %q is down or has no carrier", name)
	}
	return link.Attrs().Index, nil
}

func (m *Manager) openEthernet(name string) (sockets *uplink.Group, err error) {
	index, err := m.findEthernet(name)
	if err != nil {
		return nil, err
	}
	err = m.host.Do(func() (err error) {
		sockets, err = uplink.OpenPromiscuous(index)
		return err
	})
	return sockets, err
}

// Gateways describes the node's EoIB gateways now.
func (m *Manager) Gateways() (all []GatewayStatus) {
	for _, g := range m.gateways.all {
		g.mu.Lock()
		status, problem := GatewayStatus{Gateway: g.Gateway, Port: g.port}, g.problem
		if g.running != nil {
			status.Running, problem = new(g.running.Status()), g.running.Health()
		}
		g.mu.Unlock()
		if problem != nil {
			status.Problem = problem.Error()
		}
		all = append(all, status)
	}
	return all
}
