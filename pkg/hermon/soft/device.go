package soft

import (
	"context"
	"errors"
	"math"
	"math/bits"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

const (
	onlyPort      hermon.PortNumber = 1
	maxQueuePairs                   = 1 << 13
	maxDepth                        = 1 << 15
	maxGroups                       = 8192
	maxMessage                      = 1 << 30

	errFailed = unix.EIO
)

// A device is one opening of a card: a station of the fabric.
type device struct {
	dir      string
	guid     ib.GUID
	files    []wire.FD
	self     *wire.Station
	counters *wire.Counters
	events   wire.Queue[hermon.Event]
	failed   atomic.Bool
	unplug   context.CancelFunc
	teardown undo.Stack

	mu sync.Mutex
	uplink
	port    hermon.PortInfo
	context wire.Context
	memory
	management
	qps        [maxQueuePairs]*queuePair
	lastSerial ib.QPN
	groups     map[ib.GID][]attachment
	groupsLost int // entries of the multicast table that a fault has taken
	armed      []*completionQueue
	transmitter
	receiver
	clock
}

func open(dir string, guid ib.GUID) (_ hermon.DeviceDriver, err error) {
	d := &device{
		dir: dir, guid: guid,
		port: hermon.PortInfo{
			State: hermon.PortDown, GID: ib.NewGID(ib.DefaultSubnetPrefix, guid),
			MTU: wire.PortMTU, PKeys: []ib.PKey{ib.DefaultPKey},
		},
		lastSerial: ib.QPN(rand.Uint32()),
		groups:     make(map[ib.GID][]attachment),
		wake:       make(chan struct{}, 1),
	}
	defer d.teardown.UnwindOnError(&err)
	if d.files, err = wire.NewStationFiles(); err != nil {
		return nil, err
	}
	d.teardown.Push(func() error { wire.CloseAll(d.files); return nil })
	if d.self, err = wire.OpenStation(d.files); err != nil {
		return nil, err
	}
	d.teardown.Push(func() error { d.self.Close(); return nil })
	d.counters = &d.self.Header.Counters
	nudge, err := d.self.Nudge.Dup()
	if err != nil {
		return nil, err
	}
	nudges := os.NewFile(uintptr(nudge), "nudge")

	var background sync.WaitGroup
	ctx, unplug := context.WithCancel(context.Background())
	d.unplug = unplug
	d.teardown.Push(func() error {
		unplug()
		defer background.Wait()
		return nudges.Close()
	})
	conn, err := d.plugIn(ctx)
	if errors.Is(err, errRefused) {
		return nil, err
	}
	d.opened = true
	background.Go(func() { d.stayPluggedIn(ctx, conn) })
	background.Go(func() { d.answerNudges(nudges) })
	background.Go(func() { d.keepTime(ctx) })
	return d, nil
}

func (d *device) Close() error {
	d.events.Close()
	return d.teardown.Unwind()
}

// enter takes the lock, unless the card has failed. Calls that only free
// something take it regardless.
func (d *device) enter() error {
	d.mu.Lock()
	if d.failed.Load() {
		d.mu.Unlock()
		return errFailed
	}
	return nil
}

func (d *device) raise(event hermon.Event) { d.events.Push(event, math.MaxInt) }

func (d *device) drop(reason wire.Drop) { d.counters.Drops[reason].Add(1) }

func (d *device) NextEvent() (hermon.Event, error) {
	event, ok := d.events.Pop()
	if !ok {
		return event, os.ErrClosed
	}
	return event, nil
}

func (d *device) Query() (hermon.DeviceInfo, error) {
	if d.failed.Load() {
		return hermon.DeviceInfo{}, errFailed
	}
	return hermon.DeviceInfo{
		GUID: d.guid, Firmware: "model", Ports: 1,
		MaxQPs: maxQueuePairs, MaxQueueDepth: maxDepth, MaxSRQDepth: maxDepth, MaxCQSize: 1 << 20,
		MaxMRSize: len(d.self.Memory) / 2, MaxGroups: maxGroups,
		MaxModeration: hermon.Moderation{Count: math.MaxUint16, Period: math.MaxUint16 * time.Microsecond},
	}, nil
}

func (d *device) QueryPort(hermon.PortNumber) (hermon.PortInfo, error) {
	if err := d.enter(); err != nil {
		return hermon.PortInfo{}, err
	}
	defer d.mu.Unlock()
	return d.port, nil
}

func (d *device) QueryDrops(hermon.PortNumber) map[hermon.DropReason]uint64 {
	drops := make(map[hermon.DropReason]uint64)
	for reason := wire.NoDrop + 1; int(reason) < len(d.counters.Drops); reason++ {
		if reason != wire.DropSequence && reason != wire.DropDuplicate { // a connection's retries
			drops[hermon.DropReason(reason.String())] = d.counters.Drops[reason].Load()
		}
	}
	return drops
}

// pkeyAt reads the table for each packet, as a card does: when an entry moves,
// a queue pair finds itself in another partition or in none.
func (d *device) pkeyAt(index uint16) ib.PKey {
	if int(index) >= len(d.port.PKeys) {
		return 0
	}
	return d.port.PKeys[index]
}

// roundUp returns the power of two that a queue of at least n entries gets.
func roundUp(n int) int { return 1 << bits.Len(uint(n-1)) }
