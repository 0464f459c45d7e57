package partition

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// withKernel gives each card of a provider two IPoIB interfaces named after it.
type withKernel struct{ hermon.Provider }

type kernelDevice struct {
	hermon.DeviceDriver
	name string
}

type kernelGroups struct {
	hermon.KernelGroups
	name string
}

func (w withKernel) Open(name hermon.DeviceName) (hermon.DeviceDriver, error) {
	driver, err := w.Provider.Open(name)
	return kernelDevice{driver, strings.Replace(string(name), "soft", "ib", 1)}, err
}

func (d kernelDevice) OpenKernelGroups(port hermon.PortNumber) (hermon.KernelGroups, error) {
	groups, err := d.DeviceDriver.OpenKernelGroups(port)
	return kernelGroups{groups, d.name}, err
}

func (g kernelGroups) Interfaces() ([]hermon.KernelInterface, error) {
	return []hermon.KernelInterface{{Name: g.name, PKey: ib.DefaultPKey}, {Name: g.name + ".8010", PKey: 0x0010}}, nil
}

func TestMasterNamesPortAndPKey(t *testing.T) {
	defer goleak.VerifyNone(t)
	registry := hermon.NewRegistry(withKernel{soft.New(t.TempDir(), 0xa, 0xb)})
	defer registry.Close()
	all, release, err := scan(registry)
	defer release()
	if err != nil {
		t.Fatal(err)
	}
	for selector, want := range map[Selector]string{
		{Master: "ib0"}:                    "[soft0:1] 0xffff",
		{Master: "ib1.8010"}:               "[soft1:1] 0x8010",
		{Master: "ib1.8010", PKey: 0x8010}: "[soft1:1] 0x8010",
		{PKey: 0x10}:                       "[soft0:1 soft1:1] 0x8010",
	} {
		if ports, pkey, err := selector.Narrow(all); err != nil || fmt.Sprint(ports, pkey) != want {
			t.Errorf("%+v gives %v, %s, %v; want %s", selector, ports, pkey, err, want)
		}
	}
	for selector, mention := range map[Selector]string{
		{Master: "ib0", PKey: 0x8010}:    "0xffff",
		{Master: "ib2"}:                  "ib1.8010",
		{Master: "ib0", Device: "soft1"}: "ib1",
		{}:                               "pkey",
	} {
		if _, _, err := selector.Narrow(all); !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), mention) {
			t.Errorf("%+v gives %v, which should mention %s", selector, err, mention)
		}
	}
}

// withEthernet makes a provider's first card a RoCE one.
type withEthernet struct{ hermon.Provider }

type ethernetDevice struct{ hermon.DeviceDriver }

func (w withEthernet) Open(name hermon.DeviceName) (hermon.DeviceDriver, error) {
	driver, err := w.Provider.Open(name)
	if name == "soft0" {
		driver = ethernetDevice{driver}
	}
	return driver, err
}

func (ethernetDevice) QueryPort(hermon.PortNumber) (hermon.PortInfo, error) {
	return hermon.PortInfo{State: hermon.PortActive, RoCE: true, PKeys: []ib.PKey{ib.DefaultPKey}}, nil
}

func TestRoCEIsNotChosenBesideInfiniBand(t *testing.T) {
	defer goleak.VerifyNone(t)
	registry := hermon.NewRegistry(withEthernet{soft.New(t.TempDir(), 0xa, 0xb)})
	defer registry.Close()
	m := &Manager{config: Config{Registry: registry}}
	if key, err := m.Choose(Selector{PKey: 0x8010}); !errors.Is(err, ErrTryLater) {
		t.Errorf("with the InfiniBand port down, got %v, %v", key, err)
	}
	if _, err := m.Choose(Selector{PKey: 0x8010, Device: "soft0"}); err != nil {
		t.Errorf("the RoCE card was named: %v", err)
	}
}

func TestLinkLocalSharesAGroup(t *testing.T) {
	group := func(addr netip.Addr) [3]byte { return [3]byte(addr.AsSlice()[13:]) }
	global := netip.MustParsePrefix("fd00::12:3456/64")
	dual := []netip.Prefix{netip.MustParsePrefix("10.0.0.1/8"), global}
	if got := newLinkLocal(dual); !got.IsLinkLocalUnicast() || group(got) != group(global.Addr()) {
		t.Errorf("beside %s came %s", global, got)
	}
	if one, two := newLinkLocal(nil), newLinkLocal(dual[:1]); one == two || group(one) != group(two) {
		t.Errorf("pods without IPv6 got %s and %s", one, two)
	}
}
