// Package stdhost is a standard IPoIB host on the software fabric, for tests: the
// kernel's IP stack behind a TUN device, with the ipoib driver's and the neighbour
// layer's work done here as Linux does it.
//
// It is a second opinion on the wire format, so it shares no codec with the agent.
// Every destination is on the link, and port events are not followed.
package stdhost

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/undo"
	"github.com/ib-cni/ib-cni/test/lab"
)

// Interface is the name of the host's link.
const Interface = "ib0"

// Config describes a host.
type Config struct {
	// GUID names the port, which may be a node's.
	GUID      ib.GUID
	PKey      ib.PKey
	Addresses []netip.Prefix
	// SeparateSender transmits from another QPN than the advertised one, as vendors'
	// drivers do.
	SeparateSender bool
}

// A Host runs until it is closed, which must be before its lab is.
type Host struct {
	*lab.Namespace

	config    Config
	card      *card
	admin     *admin
	tun       *os.File
	address   LinkAddress
	broadcast ib.MCMemberRecord

	ctx           context.Context
	tasks         sync.WaitGroup
	teardown      undo.Stack
	groupsChanged chan struct{}

	mu          sync.Mutex
	neighbours  map[netip.Addr]*neighbour
	paths       map[ib.GID]*path
	senders     map[ib.QPN]bool
	faults      []error
	answerDelay time.Duration
	toIgnore    int
	ignored     map[netip.Addr]int
}

// Start plugs a host into the lab's fabric, and returns once it can be found.
func Start(l *lab.Lab, name string, config Config) (_ *Host, err error) {
	ctx, cancel := context.WithCancel(context.Background())
	h := &Host{
		config: config, ctx: ctx, groupsChanged: make(chan struct{}, 1),
		neighbours: make(map[netip.Addr]*neighbour), paths: make(map[ib.GID]*path),
		senders: make(map[ib.QPN]bool), ignored: make(map[netip.Addr]int),
	}
	defer h.teardown.UnwindOnError(&err)
	defer func() {
		if err != nil {
			cancel()
		}
	}()
	if h.Namespace, err = l.NewNamespace(name); err != nil {
		return nil, err
	}
	if err := h.plugIn(l.Fabric.Dir); err != nil {
		return nil, fmt.Errorf("plug in %s: %w", name, err)
	}
	if err := h.Do(h.openTUN); err != nil {
		return nil, fmt.Errorf("make %s of %s: %w", Interface, name, err)
	}
	joined := make(memberships)
	h.teardown.Push(func() error { return h.detachAll(joined) })
	if err := h.followGroups(joined); err != nil {
		return nil, err
	}
	h.teardown.Push(func() error {
		h.mu.Lock() // tasks are started under the lock
		cancel()
		h.mu.Unlock()
		err := h.tun.SetReadDeadline(time.Now())
		h.tasks.Wait()
		return err
	})
	h.run(func() error { return h.card.receive(ctx, h.fromFabric) })
	h.run(h.readTUN)
	h.run(func() error { return h.keepGroups(joined) })
	return h, nil
}

// Close stops the host as a power cut would: its memberships stay with the subnet manager.
func (h *Host) Close() error { return h.teardown.Unwind() }

func (h *Host) run(task func() error) {
	h.tasks.Go(func() {
		if err := task(); err != nil && h.ctx.Err() == nil {
			h.mu.Lock()
			defer h.mu.Unlock()
			h.fault(err)
		}
	})
}

// after calls f later, with h.mu held as it must be now.
func (h *Host) after(delay time.Duration, f func()) {
	time.AfterFunc(delay, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.ctx.Err() == nil {
			f()
		}
	})
}

// fault needs h.mu.
func (h *Host) fault(err error) {
	const enough = 16
	if err != nil && len(h.faults) < enough {
		h.faults = append(h.faults, err)
	}
}

// Err tells of packets that broke the standard, and of the host's own failures.
func (h *Host) Err() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return errors.Join(append(slices.Clone(h.faults), h.checksumErrors())...)
}

// Address returns the link address that the host advertises.
func (h *Host) Address() LinkAddress { return h.address }

// MTU returns the largest IP packet of the link.
func (h *Host) MTU() int { return h.broadcast.MTU.Bytes() - encapsulationLen }

// Neighbour looks an address up in the neighbour table.
func (h *Host) Neighbour(addr netip.Addr) (_ LinkAddress, known bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if n := h.neighbours[addr]; n != nil {
		return n.address, n.isResolved()
	}
	return LinkAddress{}, false
}

// Senders returns the queue pairs that unicast has come from.
func (h *Host) Senders() []ib.QPN {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Sorted(maps.Keys(h.senders))
}

// DelayAnswers makes the host answer ARP requests and neighbour solicitations late.
func (h *Host) DelayAnswers(delay time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.answerDelay = delay
}

// IgnoreAnnouncements loses the next count gratuitous ARPs or unsolicited
// advertisements for each address.
func (h *Host) IgnoreAnnouncements(count int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.toIgnore = count
	clear(h.ignored)
}

// Ignored counts the announcements for addr that were lost since IgnoreAnnouncements.
func (h *Host) Ignored(addr netip.Addr) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.ignored[addr]
}

func (h *Host) owns(addr netip.Addr) bool {
	return slices.ContainsFunc(h.config.Addresses, func(own netip.Prefix) bool { return own.Addr() == addr })
}
