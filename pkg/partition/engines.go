package partition

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/hermon"
)

// engines keeps one engine for each port in use. A card that is opened anew has
// new ports, so nobody is handed the engine of a failed one.
type engines struct {
	config Config
	shared atomic.Bool // with another process, during a handover

	mu     sync.Mutex
	byPort map[*hermon.Port]*engine
}

type engine struct {
	*datapath.Engine
	users int
}

// acquire returns the engine of a port whose card the caller holds until release.
func (e *engines) acquire(port *hermon.Port) (*datapath.Engine, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.byPort[port] == nil {
		journal := e.journalDir(port)
		if err := os.MkdirAll(journal, 0o700); err != nil {
			return nil, err
		}
		started, err := datapath.NewEngine(port, datapath.Config{Workers: e.config.Workers, JournalDir: journal, Log: e.config.Log})
		if err != nil {
			return nil, fmt.Errorf("open port %s: %w", port, err)
		}
		started.Subnet.Share(e.shared.Load())
		e.byPort[port] = &engine{Engine: started}
	}
	e.byPort[port].users++
	return e.byPort[port].Engine, nil
}

func (e *engines) release(port *hermon.Port) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	shared := e.byPort[port]
	if shared.users--; shared.users > 0 {
		return nil
	}
	delete(e.byPort, port)
	return shared.Close()
}

func (e *engines) journalDir(port *hermon.Port) string {
	return filepath.Join(e.config.RunDir, "groups", guidOf(port).String())
}

// leaveStrayGroups ends a dead agent's memberships on the ports that have no
// partition left, where no engine would start and find them in the journal.
func (m *Manager) leaveStrayGroups() {
	ports, release, _ := scan(m.config.Registry) // a card that is gone is in no group
	defer release()
	for _, port := range ports {
		entries, _ := fs.Glob(os.DirFS(m.engines.journalDir(port)), "*/*") // the pattern is sound
		if len(entries) == 0 || slices.ContainsFunc(m.all(), func(p *Partition) bool { return p.key.GUID == guidOf(port) }) {
			continue
		}
		_, err := m.engines.acquire(port)
		if err == nil {
			err = m.engines.release(port)
		}
		if err != nil {
			m.config.Log.WithError(err).Warn("Cannot leave the last agent's multicast groups")
		}
	}
}

// holdPort finds a partition's port, and holds its card for the caller.
func (m *Manager) holdPort(key Key) (*hermon.Port, error) {
	ports, release, leftOut := scan(m.config.Registry)
	defer release()
	for _, port := range ports {
		if guidOf(port) == key.GUID {
			m.config.Registry.Hold(port.Device())
			return port, nil
		}
	}
	return nil, errors.Join(fmt.Errorf("%w: no working card has the port with GUID %s", ErrTryLater, key.GUID), leftOut)
}
