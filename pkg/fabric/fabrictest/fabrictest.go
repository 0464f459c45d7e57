// Package fabrictest runs a software fabric inside a test, without root.
package fabrictest

import (
	"errors"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/sm"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A Fabric is a switch that stops when its test ends.
type Fabric struct {
	*fabric.Switch
	Dir string

	config fabric.Config
}

// Start runs a fabric with the text of a partitions.conf. Empty text stands for
// no file, which makes every port a full member of the default partition.
func Start(t testing.TB, partitionsConf string) *Fabric {
	t.Helper()
	return StartWith(t, fabric.Config{Dir: t.TempDir(), Partitions: Partitions(t, partitionsConf)})
}

// StartWith is Start for a test that needs a capture, a log or a directory of its own.
func StartWith(t testing.TB, config fabric.Config) *Fabric {
	t.Helper()
	f := &Fabric{Dir: config.Dir, config: config}
	f.start(t)
	t.Cleanup(func() { f.stop(t) })
	return f
}

// Partitions parses the text of a partitions.conf.
func Partitions(t testing.TB, conf string) *sm.Partitions {
	t.Helper()
	partitions, err := sm.ParsePartitions(strings.NewReader(conf))
	if err != nil {
		t.Fatal(err)
	}
	return partitions
}

func (f *Fabric) start(t testing.TB) {
	t.Helper()
	var err error
	if f.Switch, err = fabric.Start(f.config); err != nil {
		t.Fatal(err)
	}
}

func (f *Fabric) stop(t testing.TB) {
	t.Helper()
	if f.Switch == nil {
		return
	}
	if err := f.Close(); err != nil {
		t.Errorf("stop the switch: %v", err)
	}
}

// Restart replaces the switch, which may have been closed, with a new one of the
// first configuration. Open cards plug into it shortly afterwards.
func (f *Fabric) Restart(t testing.TB) {
	t.Helper()
	f.stop(t)
	f.start(t)
}

// Port opens a card and returns its port, which is active. The card is closed
// when the test ends, and the test fails if it has left objects on it.
func (f *Fabric) Port(t testing.TB, guid ib.GUID) *hermon.Port {
	t.Helper()
	return OpenPort(t, f.Dir, guid)
}

// OpenPort is Port for a switch that runs elsewhere, or not yet.
func OpenPort(t testing.TB, dir string, guid ib.GUID) *hermon.Port {
	t.Helper()
	return OpenFirst(t, soft.New(dir, guid))
}

// OpenFirst is Port for a provider that wraps the model.
func OpenFirst(t testing.TB, provider hermon.Provider) *hermon.Port {
	t.Helper()
	device, err := hermon.Open(provider, "soft0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := device.Close(); err != nil && !errors.Is(err, hermon.ErrClosed) {
			t.Errorf("close card %s: %v", device.Info().GUID, err)
		}
	})
	return device.Ports()[0]
}
