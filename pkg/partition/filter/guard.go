package filter

import (
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// guardInterval is how long routed pods go unfiltered after a reload of the host's
// firewall has flushed every table. Listening for that instead would have the kernel
// describe each of kube-proxy's changes to us.
const guardInterval = time.Second

func (f *Filter) startGuard() (stop func()) {
	stopped := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		for ticks := time.Tick(guardInterval); ; {
			select {
			case <-stopped:
				return
			case <-ticks:
				f.restoreIfFlushed()
			}
		}
	})
	return sync.OnceFunc(func() {
		close(stopped)
		running.Wait()
	})
}

func (f *Filter) restoreIfFlushed() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if _, err := f.conn.ListTableOfFamily(f.table.Name, f.table.Family); f.installed && errors.Is(err, unix.ENOENT) {
		_ = f.restore() // tried again at the next tick
	}
}

func (f *Filter) restore() error {
	if len(f.hidden) == 0 {
		return f.install()
	}
	return errors.Join(f.masquerade(), f.install())
}
