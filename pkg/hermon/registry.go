package hermon

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
)

// A Registry keeps every card of a provider open and shares them among users.
// Cards come, go and fail one by one; none stops the others.
type Registry struct {
	provider Provider

	mu      sync.Mutex
	current map[DeviceName]*Device
	holds   map[*Device]int // the registry has one on each current device
}

// NewRegistry returns a registry that has not looked for cards yet.
func NewRegistry(provider Provider) *Registry {
	return &Registry{provider: provider, current: make(map[DeviceName]*Device), holds: make(map[*Device]int)}
}

// Scan looks for cards anew and returns the usable ones, mlx5_2 before mlx5_10,
// each held until [Registry.Release]. The error tells of cards left out, or that
// there are none. A failed card is replaced by a fresh opening of the same name.
func (r *Registry) Scan() ([]*Device, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	names, err := r.provider.Devices()
	if err != nil {
		return nil, fmt.Errorf("list RDMA cards: %w", err)
	}
	var faults []error
	for name, device := range r.current {
		if device.Failed() || !slices.Contains(names, name) {
			delete(r.current, name)
			device.publish(Event{Kind: EventDeviceFatal})
			_ = r.release(device) // a card that is gone cannot be expected to close well
		}
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("%w: check that `ibv_devices` lists one (the driver, ib_uverbs and ibverbs-providers are needed), or use --fabric to run on a software fabric", ErrNoDevice)
	}
	slices.SortFunc(names, func(a, b DeviceName) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) })
	var devices []*Device
	for _, name := range names {
		device := r.current[name]
		if device == nil {
			if device, err = Open(r.provider, name); err != nil {
				faults = append(faults, err)
				continue
			}
			r.current[name], r.holds[device] = device, 1
		}
		r.holds[device]++
		devices = append(devices, device)
	}
	return devices, errors.Join(faults...)
}

// Hold adds a hold on a card that the caller holds already.
func (r *Registry) Hold(device *Device) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.holds[device]++
}

// Release gives up one hold on each card. A card that has left the registry
// closes with its last hold.
func (r *Registry) Release(devices ...*Device) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	var faults []error
	for _, device := range devices {
		faults = append(faults, r.release(device))
	}
	return errors.Join(faults...)
}

func (r *Registry) release(device *Device) error {
	if r.holds[device]--; r.holds[device] > 0 {
		return nil
	}
	delete(r.holds, device)
	return device.Close()
}

// Close gives up the registry's own holds.
func (r *Registry) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	var faults []error
	for _, device := range r.current {
		faults = append(faults, r.release(device))
	}
	clear(r.current)
	return errors.Join(faults...)
}
