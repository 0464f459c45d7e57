//go:build system

package partition

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

func awaitTrouble(t *testing.T, n *node) {
	t.Helper()
	eventually(t, func() error {
		if n.partition.Health() == nil {
			return errors.New("the partition is healthy")
		}
		return nil
	})
}

func TestAdoption(t *testing.T) {
	subnet, a, b := twoNodes(t)
	controls := fabric.NewClient(subnet.Dir)
	kept, tuned, far := a.pod("10.0.0.1/24", "fd00::1/64"), a.pod("10.0.0.2/24", "fd00::2/64"), b.pod("10.0.0.3/24", "fd00::3/64")
	unrecorded, deleted := a.pod("10.0.0.4/24"), a.pod("10.0.0.5/24")
	a.stop()
	reach(t, kept.Namespace, tuned)
	run(t, tuned.Namespace, "ip link set net1 address 02:11:22:33:44:55")
	run(t, deleted.Namespace, "ip link del net1")
	must(t, controls.Unplug(a.key.GUID))

	if gone := a.adopt(kept, tuned, deleted); len(gone) != 1 || gone[0].Link != deleted.Link {
		t.Errorf("gone are %v, want %s", gone, deleted.Link)
	}
	must(t, a.Prune())
	wantLinks(t, unrecorded.Namespace, "lo")
	reach(t, tuned.Namespace, kept)
	if _, err := a.attach(newNamespace(t), Request{Addresses: prefixes("10.0.0.6/24")}); !errors.Is(err, ErrTryLater) {
		t.Errorf("with no card, Attach gives %v", err)
	}

	must(t, controls.Replug(a.key.GUID))
	reach(t, far.Namespace, kept)
	reach(t, far.Namespace, tuned)
	reach(t, far.Namespace, a.pod("10.0.0.4/24"))

	a.stop()
	a.start()
	must(t, a.Prune())
	wantLinks(t, kept.Namespace, "lo")
	if pins, err := os.ReadDir(a.pinDir()); err != nil || len(pins) != 0 {
		t.Errorf("Prune left %v (%v)", pins, err)
	}
}

func TestSuccessorRemovesNoLinkUntilItServes(t *testing.T) {
	a := newNode(t, fabrictest.Start(t, everyoneIn), 0xa).open()
	unrecorded := a.pod("10.0.0.1/24")
	a.stop()
	a.start()
	a.Expect()
	_, _, err := a.Adopt(a.key, Options{}, nil)
	must(t, err)
	wantLinks(t, unrecorded.Namespace, "lo", "net1")
	a.Proceed()
	wantLinks(t, unrecorded.Namespace, "lo")
}

func TestAdoptionWhileDownAndWithoutNamespace(t *testing.T) {
	subnet, a, b := twoNodes(t)
	controls := fabric.NewClient(subnet.Dir)
	lost := a.pod("10.0.0.1/24")
	a.stop()
	must(t, errors.Join(netdev.Unpin(a.bridge().Path), os.WriteFile(a.bridge().Path, nil, 0o600), controls.SetLink(a.key.GUID, false)))
	if gone := a.adopt(lost); len(gone) != 1 {
		t.Errorf("gone are %v", gone)
	}
	must(t, controls.SetLink(a.key.GUID, true))
	eventually(t, a.partition.Health)
	reach(t, b.pod("10.0.0.2/24").Namespace, a.pod("10.0.0.1/24"))
}

func TestCardFailsAndReturns(t *testing.T) {
	subnet, a, b := twoNodes(t)
	controls := fabric.NewClient(subnet.Dir)
	one, two, far := a.pod("10.0.0.1/24", "fd00::1/64"), a.pod("10.0.0.2/24"), b.pod("10.0.0.3/24", "fd00::3/64")
	spare := netip.MustParseAddr("10.0.0.9")
	a.partition.Defend(spare)
	other, err := a.Open(t.Context(), Key{GUID: a.key.GUID, PKey: 0x8020}, Options{})
	must(t, err)

	must(t, controls.Unplug(a.key.GUID))
	awaitTrouble(t, a)
	reach(t, one.Namespace, two)
	must(t, controls.Replug(a.key.GUID))
	reach(t, far.Namespace, one)

	instance := func() *ipoib.Instance {
		a.partition.mu.Lock()
		defer a.partition.mu.Unlock()
		return a.partition.asIPoIB()
	}
	failed := instance()
	must(t, controls.FailDevice(a.key.GUID))
	eventually(t, func() error {
		if instance() == failed {
			return errors.New("the failed card's instance still runs")
		}
		return errors.Join(a.partition.Health(), other.Health())
	})
	reach(t, far.Namespace, one)
	if err := b.partition.Claim(t.Context(), spare, 20*time.Second); !errors.As(err, new(*ipoib.ConflictError)) {
		t.Errorf("the spare address is no longer defended: %v", err)
	}
}

func TestLimitedMembersAreIsolated(t *testing.T) {
	subnet, a, b := twoNodes(t)
	one, two, full := a.pod("10.0.0.1/24"), a.pod("10.0.0.2/24"), b.pod("10.0.0.3/24")
	reach(t, one.Namespace, two)
	limit(t, subnet, a)
	wantCutOff := func() {
		a.awaitDrop(t, filter.Isolated, func() {
			if ping(one.Namespace, two.Addresses[0].Addr()) == nil {
				t.Fatal("two limited pods talk")
			}
		})
	}
	wantCutOff()
	reach(t, one.Namespace, full)

	a.stop()
	controls := fabric.NewClient(subnet.Dir)
	must(t, controls.Unplug(a.key.GUID))
	a.adopt(one, two)
	wantCutOff()

	subnet.SetPartitions(fabrictest.Partitions(t, everyoneIn))
	must(t, controls.Replug(a.key.GUID))
	reach(t, one.Namespace, two)
}

func limit(t *testing.T, subnet *fabrictest.Fabric, n *node) {
	t.Helper()
	subnet.SetPartitions(fabrictest.Partitions(t, "Default=0x7fff : ALL=full; test=0x10, ipoib : 0xa=limited, 0xb=full;"))
	eventually(t, func() error {
		if !n.partition.Status().Isolated {
			return errors.New("not isolated")
		}
		return nil
	})
}

func TestChoose(t *testing.T) {
	subnet := fabrictest.Start(t, "Default=0x7fff : ALL=full; test=0x10, ipoib : 0xb=full, 0xc=full;")
	n := newNode(t, subnet, 0xa, 0xb, 0xc)
	choose := func(selector Selector, want Key, wantErr error, mention string) {
		t.Helper()
		eventually(t, func() error {
			key, err := n.Choose(selector)
			if key != want || !errors.Is(err, wantErr) || !strings.Contains(fmt.Sprint(err), mention) {
				return fmt.Errorf("%+v gives %v, %w", selector, key, err)
			}
			return nil
		})
	}
	choose(Selector{PKey: 0x10}, Key{0xb, testPKey}, nil, "")
	choose(Selector{PKey: testPKey, Device: "soft2"}, Key{0xc, testPKey}, nil, "")
	choose(Selector{PKey: testPKey, Device: "soft0:1"}, Key{}, hermon.ErrNoPKey, "0xffff")
	choose(Selector{PKey: testPKey, Device: "soft0:2"}, Key{}, ErrInvalid, "soft2:1")
	choose(Selector{Master: "ib0"}, Key{}, ErrInvalid, "ib0")
	if _, err := n.Open(t.Context(), Key{0xa, testPKey}, Options{}); !errors.Is(err, hermon.ErrNoPKey) {
		t.Errorf("opening a partition that the port lacks: %v", err)
	}
	if pins, _ := os.ReadDir(n.pinDir()); len(pins) != 0 {
		t.Errorf("a failed Open left %v", pins)
	}

	must(t, fabric.NewClient(subnet.Dir).SetLink(0xb, false))
	choose(Selector{PKey: testPKey}, Key{0xc, testPKey}, nil, "")
	choose(Selector{PKey: testPKey, Device: "soft1"}, Key{}, ErrTryLater, "down")
	if _, err := n.Choose(Selector{PKey: 0x8099}); !errors.Is(err, hermon.ErrNoPKey) || errors.Is(err, ErrTryLater) {
		t.Errorf("an unknown P_Key beside a port that is down: %v", err)
	}
	if ports, err := n.Ports(); err != nil || len(ports) != 3 || ports[1].Active || ports[1].GUID != 0xb {
		t.Errorf("the ports are %+v (%v)", ports, err)
	}
}

func TestContainerNeedsSharedMount(t *testing.T) {
	dir := runDir(t)
	must(t, unix.Mount("private", dir, "tmpfs", 0, ""))
	must(t, unix.Mount("", dir, "", unix.MS_PRIVATE, ""))
	if _, err := NewManager(Config{RunDir: dir}); err == nil || !strings.Contains(err.Error(), "Bidirectional") {
		t.Errorf("on a private mount: %v", err)
	}
}
