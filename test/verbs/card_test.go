//go:build verbs

package verbs

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/rdmacore"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// spareCards adds two cards that a test may break.
func spareCards(t *testing.T, a, b hermon.DeviceName) {
	t.Helper()
	check(t, addCards(a, b))
	t.Cleanup(func() {
		check(t, command("ip", "link", "delete", linkOf(a)))
		eventually(t, "the cards to go", func() bool {
			names, err := rdmacore.New().Devices()
			return err == nil && !slices.Contains(names, a) && !slices.Contains(names, b)
		})
	})
}

// watchFor returns a function that waits for the next event of a kind.
func watchFor(t *testing.T, port *hermon.Port) func(hermon.EventKind) {
	events := make(chan hermon.Event, 1024)
	t.Cleanup(port.Subscribe(func(event hermon.Event) { events <- event }).Close)
	return func(kind hermon.EventKind) {
		t.Helper()
		for timeout := time.After(patience); ; {
			select {
			case event := <-events:
				if event.Kind == kind {
					return
				}
			case <-timeout:
				t.Fatalf("no event %q on %s", kind, port)
			}
		}
	}
}

func TestHotPlug(t *testing.T) {
	checkLeaks(t)
	registry := hermon.NewRegistry(rdmacore.New())
	defer func() { check(t, registry.Close()) }()
	find := func(name hermon.DeviceName) (found *hermon.Device) {
		devices, _ := registry.Scan() // a card on its way out may fail to open
		for _, device := range devices {
			if device.Name() == name {
				found = device
			}
		}
		check(t, registry.Release(devices...))
		return found
	}
	steady := find("rxe0")
	if steady == nil || find("plug0") != nil {
		t.Fatal("the registry should start with rxe0 and without plug0")
	}
	spareCards(t, "plug0", "plug1")
	device := find("plug0")
	if device == nil {
		t.Fatal("the new card was not found")
	}
	registry.Hold(device)
	await := watchFor(t, device.Ports()[0])
	pd, err := device.AllocPD()
	check(t, err)

	// Unlike a ConnectX, Soft-RoCE raises no event, and waits for its users to go.
	removed := make(chan error, 1)
	go func() { removed <- command("rdma", "link", "delete", "plug0") }()
	eventually(t, "the card to leave the registry", func() bool { return find("plug0") == nil })
	await(hermon.EventDeviceFatal)
	check(t, errors.Join(pd.Close(), registry.Release(device)))
	check(t, <-removed)

	check(t, command("rdma", "link", "add", "plug0", "type", "rxe", "netdev", linkOf("plug0")))
	if again := find("plug0"); again == nil || again.Failed() || !device.Failed() {
		t.Error("the card did not come back as a new one")
	}
	if find("rxe0") != steady || steady.Failed() {
		t.Error("another card was disturbed")
	}
}

func TestPortEvents(t *testing.T) {
	checkLeaks(t)
	spareCards(t, "flap0", "flap1")
	port := openPort(t, "flap0")
	await, before := watchFor(t, port), port.Info()

	check(t, command("ip", "link", "set", linkOf("flap0"), "down"))
	await(hermon.EventPortDown)
	eventually(t, "the port to be down", func() bool { return port.Info().State == hermon.PortDown })
	second, err := hermon.Open(rdmacore.New(), "flap0")
	check(t, err)
	check(t, second.Close())

	check(t, command("ip", "link", "set", linkOf("flap0"), "up"))
	await(hermon.EventPortActive)
	eventually(t, "the port to be as before", func() bool {
		info := port.Info()
		return info.State == hermon.PortActive && info.GID == before.GID && info.MTU == ib.MTU4096
	})

	check(t, command("ip", "address", "add", "fe80::77/64", "dev", linkOf("flap0")))
	await(hermon.EventGIDChanged)
	eventually(t, "the link's own address to be the GID", func() bool {
		info := port.Info()
		return info.GID == netip.MustParseAddr("fe80::77").As16() && info.GIDIndex != 0
	})
}

// allocUnderLimit allocates on a thread that lacks CAP_IPC_LOCK.
func allocUnderLimit(t *testing.T, pd *hermon.PD, limit uint64) error {
	var usual unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &usual))
	check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: usual.Max}))
	defer func() { check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &usual)) }()
	outcome := make(chan error)
	go func() {
		// The thread ends with the goroutine. Once its credentials have changed,
		// even back, the kernel refuses its writes to a verbs device.
		runtime.LockOSThread()
		var none [2]unix.CapUserData
		err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
		if err == nil {
			_, err = pd.AllocMR(1 << 20)
		}
		outcome <- err
	}()
	return <-outcome
}

func TestMemlock(t *testing.T) {
	checkLeaks(t)
	pd, err := openPort(t, "rxe0").Device().AllocPD()
	check(t, err)
	defer func() { check(t, pd.Close()) }()
	for _, limit := range []uint64{0, 64 << 10} {
		if err := allocUnderLimit(t, pd, limit); !errors.Is(err, hermon.ErrMemlock) || !strings.Contains(err.Error(), "ulimit -l") {
			t.Errorf("under a limit of %d, got %v", limit, err)
		}
	}
	status, err := os.ReadFile("/proc/self/status")
	check(t, err)
	if !strings.Contains(strings.Join(strings.Fields(string(status)), " "), "VmPin: 0 kB") {
		t.Errorf("memory stayed pinned:\n%s", status)
	}
}

// More groups than one socket may join, at any usual optmem_max.
func TestManyGroups(t *testing.T) {
	checkLeaks(t)
	var steps undo.Stack
	port := openPort(t, "rxe0")
	defer func() { check(t, steps.Unwind()) }()
	pd, err := port.Device().AllocPD()
	check(t, err)
	steps.Push(pd.Close)
	cq, err := port.Device().CreateCQ(hermon.CQConfig{Size: 2})
	check(t, err)
	steps.Push(cq.Close)
	config := hermon.QPConfig{Type: hermon.UD, Depths: hermon.Depths{Send: 1, Receive: 1}, SendCQ: cq, ReceiveCQ: cq}
	qp, err := pd.OpenQP(config, hermon.QPAttr{State: hermon.StateRTS, Port: 1})
	check(t, err)
	steps.Push(qp.Close)

	const groups = 2500
	address := netip.MustParseAddr("239.1.0.0")
	for range groups {
		address = address.Next()
		mgid := ib.IPMulticastMGID(ib.BroadcastMGID(0x8010, ib.ScopeLink), address)
		check(t, qp.Attach(mgid, 0))
		steps.Push(func() error { return qp.Detach(mgid, 0) })
	}
	joined, err := exec.Command("ip", "-6", "maddress", "show", "dev", linkOf("rxe0")).Output()
	check(t, err)
	if count := strings.Count(string(joined), "ff12:401b:8010:"); count != groups {
		t.Errorf("the link is in %d groups of %d", count, groups)
	}
}
