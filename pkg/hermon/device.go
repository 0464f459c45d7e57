package hermon

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A DeviceName is the kernel's name for a card, such as mlx5_0.
type DeviceName string

// DeviceInfo describes a card and its limits.
type DeviceInfo struct {
	GUID     ib.GUID
	Firmware string
	Ports    int

	MaxQPs        int //nolint:revive // queue pairs, not queries per second
	MaxQueueDepth int
	MaxSRQDepth   int // zero without shared receive queues
	MaxCQSize     int
	MaxMRSize     int
	MaxGroups     int // multicast groups with a queue pair attached
	MaxModeration Moderation
}

// A Device is an open card.
type Device struct {
	object
	name   DeviceName
	driver DeviceDriver
	info   DeviceInfo
	ports  []*Port

	querying   sync.Mutex // orders port queries, and keeps Close from freeing the card under one
	failed     atomic.Bool
	eventsDone chan struct{}

	subscribersMu sync.Mutex
	subscribers   map[*Subscription]struct{}
}

// Open opens one card. A [Registry] does so for all of them.
func Open(provider Provider, name DeviceName) (*Device, error) {
	driver, err := provider.Open(name)
	if err != nil {
		return nil, explainAccess("open "+string(name), "uverbs", err)
	}
	d := &Device{
		kind:        "device " + string(name),
		name:        name,
		driver:      driver,
		eventsDone:  make(chan struct{}),
		subscribers: make(map[*Subscription]struct{}),
	}
	if err := d.query(); err != nil {
		_ = driver.Close() // the query's error is the one to report
		return nil, err
	}
	go d.readEvents()
	return d, nil
}

func (d *Device) query() (err error) {
	if d.info, err = d.driver.Query(); err != nil {
		return fmt.Errorf("query %s: %w", d.name, err)
	}
	// A port that cannot be queried counts as down, and spoils no other.
	var faults []error
	for i := range d.info.Ports {
		port := &Port{device: d, number: PortNumber(i + 1)}
		port.info.Store(&PortInfo{State: PortDown})
		if _, err := port.Refresh(); err != nil {
			faults = append(faults, err)
		}
		d.ports = append(d.ports, port)
	}
	if len(faults) == len(d.ports) {
		return errors.Join(append(faults, fmt.Errorf("%s has no port that answers", d.name))...)
	}
	return nil
}

// Name returns the card's name.
func (d *Device) Name() DeviceName { return d.name }

// Info returns the card's description.
func (d *Device) Info() DeviceInfo { return d.info }

// Ports returns the card's ports in order.
func (d *Device) Ports() []*Port { return d.ports }

// Port returns one port.
func (d *Device) Port(number PortNumber) (*Port, error) {
	if number < 1 || int(number) > len(d.ports) {
		return nil, fmt.Errorf("%w: %s has no port %d; its ports are 1 to %d", ErrInvalid, d.name, number, len(d.ports))
	}
	return d.ports[number-1], nil
}

// Failed reports whether the card has had a fatal error or was removed. All that
// can be done with it then is to close everything.
func (d *Device) Failed() bool { return d.failed.Load() }

// Close closes the card, unless objects made from it remain.
func (d *Device) Close() error {
	if err := d.markClosed(); err != nil {
		return err
	}
	d.querying.Lock()
	err := d.driver.Close()
	d.querying.Unlock()
	<-d.eventsDone
	return err
}
