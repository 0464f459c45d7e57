package hermon

import (
	"slices"
	"testing"
)

func newRegistry(t *testing.T, provider fakeProvider) *Registry {
	registry := NewRegistry(provider)
	t.Cleanup(func() {
		wantError(t, "closing the registry", registry.Close(), nil)
		for name, card := range provider {
			if card.objects() != 0 {
				t.Errorf("%s is still open", name)
			}
		}
	})
	return registry
}

// scan expects the named cards, and holds none of them.
func scan(t *testing.T, registry *Registry, wantErr error, want ...DeviceName) []*Device {
	t.Helper()
	devices, err := registry.Scan()
	wantError(t, "Scan", err, wantErr)
	var names []DeviceName
	for _, device := range devices {
		names = append(names, device.Name())
	}
	if !slices.Equal(names, want) {
		t.Fatalf("found %v, want %v", names, want)
	}
	wantError(t, "Release", registry.Release(devices...), nil)
	return devices
}

func TestRegistryFollowsHotPlug(t *testing.T) {
	provider := fakeProvider{}
	registry := newRegistry(t, provider)
	scan(t, registry, ErrNoDevice)

	card := newFakeCard()
	provider["mlx5_10"] = card
	device := scan(t, registry, nil, "mlx5_10")[0]
	provider["mlx5_2"] = newFakeCard()
	if scan(t, registry, nil, "mlx5_2", "mlx5_10")[1] != device {
		t.Error("a second scan opened the card again")
	}

	registry.Hold(device)
	events := watch(t, device.Ports()[0])
	delete(provider, "mlx5_10")
	scan(t, registry, nil, "mlx5_2")
	wantEvent(t, events, Event{Kind: EventDeviceFatal})
	if card.objects() != 1 {
		t.Error("the card was closed under its user")
	}
	wantError(t, "Release", registry.Release(device), nil)
	if card.objects() != 0 {
		t.Error("the card outlived its last user")
	}
}

func TestRegistryWorksRoundABadCard(t *testing.T) {
	bad := newFakeCard()
	bad.fail("Query", errInjected)
	registry := newRegistry(t, fakeProvider{"mlx5_0": bad, "mlx5_1": newFakeCard()})
	scan(t, registry, errInjected, "mlx5_1")
	bad.fail("Query", nil)
	scan(t, registry, nil, "mlx5_0", "mlx5_1")
}

func TestRegistryReopensAFailedCard(t *testing.T) {
	card := newFakeCard()
	registry := newRegistry(t, fakeProvider{"mlx4_0": card})
	old := scan(t, registry, nil, "mlx4_0")[0]
	events := watch(t, old.Ports()[0])
	card.events <- Event{Kind: EventQueueFailed}
	wantEvent(t, events, Event{Kind: EventQueueFailed})
	if fresh := scan(t, registry, nil, "mlx4_0")[0]; fresh == old || fresh.Failed() || card.objects() != 1 {
		t.Error("the failed opening was not replaced")
	}
}
