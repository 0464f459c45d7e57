package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

const portPollEvery = 20 * time.Millisecond

// A site is an open partition and what its networks share.
type site struct {
	key      partition.Key
	plumbing plumbing
	book     *book
	founder  *api.Network // the network that the others must agree with

	// Guarded by Agent.mu.
	users    int // attachments, and ADDs under way
	idle     *time.Timer
	chosenBy map[choice]bool

	mu          sync.Mutex
	promiscuous int // attachments that ask for it

	routing sync.Mutex
	router  partition.Router
}

// A choice is a network's way of naming its port.
type choice struct {
	network  string
	selector partition.Selector
}

func choiceOf(network *api.Network) choice {
	selector := partition.Selector{PKey: network.PKey, Device: network.Device, Master: network.Master}
	if network.Port != 0 {
		selector.Device = fmt.Sprintf("%s:%d", network.Device, network.Port)
	}
	return choice{network.Name, selector}
}

func options(network *api.Network) partition.Options {
	return partition.Options{Mode: ipoib.Mode(network.Mode), EoIB: network.EoIB}
}

// admit returns why a network cannot share the site, or nil.
func (s *site) admit(network *api.Network) error {
	switch founder := s.founder; {
	case network.EoIB != founder.EoIB:
		return api.Invalid("link", linkName(network.EoIB), "the network %q has pods on %v with link %q, and networks on one port and P_Key must agree", founder.Name, s.key.PKey, linkName(founder.EoIB))
	case network.Mode != founder.Mode:
		return api.Invalid("mode", network.Mode, "the network %q has pods on %v in mode %q, and networks on one port and P_Key must agree", founder.Name, s.key.PKey, founder.Mode)
	case network.Attach != founder.Attach, network.Attach == api.Routed && network.Name != founder.Name:
		return api.Invalid("attach", network.Attach, "the %s network %q has pods on %v, and a routed network needs a P_Key to itself", founder.Attach, founder.Name, s.key.PKey)
	}
	return nil
}

// choose returns a network's partition: the one it has used, while that is open.
func (a *Agent) choose(network *api.Network) (partition.Key, error) {
	choice := choiceOf(network)
	a.mu.Lock()
	for key, site := range a.sites {
		if site.chosenBy[choice] {
			a.mu.Unlock()
			return key, nil
		}
	}
	a.mu.Unlock()
	return a.manager.Choose(choice.selector)
}

// enter returns a network's site, in working order and held until leave.
func (a *Agent) enter(ctx context.Context, network *api.Network) (*site, error) {
	for start := time.Now(); ; {
		site, err := a.tryEnter(ctx, network)
		if !errors.Is(err, partition.ErrTryLater) || time.Since(start) >= a.timing.port {
			return site, err
		}
		select {
		case <-time.After(portPollEvery):
		case <-ctx.Done():
			return nil, err
		}
	}
}

func (a *Agent) tryEnter(ctx context.Context, network *api.Network) (*site, error) {
	key, err := a.choose(network)
	if err != nil {
		return nil, err
	}
	// A site without pods must not stand in the way for the rest of its grace.
	for _, other := range a.allSites() {
		secondRouter := other.key != key && other.founder.Attach == api.Routed && network.Attach == api.Routed
		if secondRouter || other.key == key && other.admit(network) != nil {
			if err := a.closeIfIdle(other); err != nil {
				return nil, err
			}
		}
	}
	unlock, err := a.siteLocks.lock(ctx, key)
	if err != nil {
		return nil, err
	}
	defer unlock()
	site, _ := a.site(key)
	if site == nil {
		plumbing, err := a.manager.Open(ctx, key, options(network))
		if err != nil {
			return nil, err
		}
		site = a.newSite(key, plumbing, network)
	} else if err := site.admit(network); err != nil {
		return nil, err
	} else if err := site.plumbing.Health(); errors.Is(err, partition.ErrTryLater) {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("%w: %w", partition.ErrTryLater, err)
	}
	a.use(site, network)
	return site, nil
}

func (a *Agent) newSite(key partition.Key, plumbing plumbing, founder *api.Network) *site {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.books[key] == nil {
		a.books[key] = newBook(a.timing.freed, a.config.Log.WithField("partition", key.String()))
	}
	s := &site{key: key, plumbing: plumbing, book: a.books[key], founder: founder, chosenBy: make(map[choice]bool)}
	s.book.open(plumbing)
	a.sites[key] = s
	return s
}

func (a *Agent) use(s *site, network *api.Network) {
	a.mu.Lock()
	defer a.mu.Unlock()
	s.users++
	s.chosenBy[choiceOf(network)] = true
	if s.idle != nil {
		s.idle.Stop()
	}
}

// leave ends one use. A site that has no other closes after the grace.
func (a *Agent) leave(s *site) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if s.users--; s.users > 0 {
		return
	}
	s.idle = time.AfterFunc(a.timing.grace, func() {
		a.change(func() {
			if err := a.closeIfIdle(s); err != nil {
				a.config.Log.WithError(err).WithField("partition", s.key.String()).Error("Cannot close the partition")
			}
		})
	})
}

func (a *Agent) closeIfIdle(s *site) error {
	defer a.siteLocks.wait(s.key)()
	a.mu.Lock()
	closing := s.users == 0 && a.sites[s.key] == s
	if closing {
		delete(a.sites, s.key)
		if s.idle != nil {
			s.idle.Stop()
		}
	}
	a.mu.Unlock()
	if !closing {
		return nil
	}
	s.book.free(s.router.Addresses...)
	s.book.close()
	return s.plumbing.Close()
}

func (a *Agent) site(key partition.Key) (_ *site, users int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if s := a.sites[key]; s != nil {
		return s, s.users
	}
	return nil, 0
}

func (a *Agent) allSites() []*site {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.sites))
}

// countPromiscuous adds or takes away one attachment of a network.
func (s *site) countPromiscuous(network *api.Network, change int) error {
	if !network.Promiscuous {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.promiscuous += change
	return s.plumbing.SetPromiscuous(s.promiscuous > 0)
}

// restore puts back what an adopted attachment's ADD had set.
func (a *Agent) restore(s *site, record record) error {
	err := s.countPromiscuous(record.Network, +1)
	if record.Network.Attach == api.Routed && len(s.router.Addresses) == 0 {
		s.book.adopt(record.Router.Addresses)
		s.router = record.Router
		err = errors.Join(err, a.applyRouter(s, record.Network))
	}
	return err
}
