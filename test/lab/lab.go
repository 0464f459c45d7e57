// Package lab runs the real binaries on one machine, for the system tests, the
// benchmark and the demo: a software fabric, nodes with agents, and pods attached
// through libcni. Every node and pod is a network namespace with no route out.
//
// The program must call Isolate first, and run from within the checkout after
// `make build plugins`.
package lab

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/undo"
)

// Patience is how long the lab waits for what should take a moment. It is generous
// enough for an emulated guest on a loaded machine.
const Patience = time.Minute

// Config describes a lab. The zero value has a software fabric with only the default
// partition.
type Config struct {
	// Partitions is the text of an OpenSM partitions.conf.
	Partitions string
	// Capture names a file for what crosses the fabric. One under /run vanishes with
	// the process.
	Capture string
	// NoFabric leaves out the software fabric, so agents use the machine's cards.
	NoFabric bool
	// Programs is a directory to use in place of the checkout's bin.
	Programs string
}

// A Lab owns a directory and all that runs in it. Labs do not disturb each other, and
// nodes and pods may be added from several goroutines.
type Lab struct {
	// Dir is short enough for the paths of sockets.
	Dir    string
	Fabric *Fabric // nil with NoFabric

	checkout string
	programs string

	mu        sync.Mutex
	teardown  undo.Stack
	processes []*Process
	serial    int
	nodes     int
}

// New starts a lab.
func New(config Config) (_ *Lab, err error) {
	if !isolated() {
		return nil, errors.New("call lab.Isolate first, in main or TestMain")
	}
	l := new(Lab)
	defer l.teardown.UnwindOnError(&err)
	if l.checkout, err = findCheckout(); err != nil {
		return nil, err
	}
	l.programs = cmp.Or(config.Programs, filepath.Join(l.checkout, "bin"))
	if l.Dir, err = os.MkdirTemp(scratchDir, "lab"); err != nil {
		return nil, err
	}
	l.onClose(func() error { return os.Remove(l.Dir) })
	// Detaching a mount of its own also drops the namespaces that agents left pinned.
	if err := unix.Mount("lab", l.Dir, "tmpfs", 0, "mode=0755"); err != nil {
		return nil, fmt.Errorf("mount %s: %w", l.Dir, err)
	}
	l.onClose(func() error { return unix.Unmount(l.Dir, unix.MNT_DETACH) })
	if !config.NoFabric {
		if l.Fabric, err = l.startFabric(config); err != nil {
			return nil, err
		}
	}
	return l, nil
}

// Close kills the lab's processes and removes its namespaces and files.
func (l *Lab) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.teardown.Unwind()
}

// Binary returns the path of one of the project's programs.
func (l *Lab) Binary(name string) string { return filepath.Join(l.programs, name) }

// PluginPath is CNI_PATH: the project's programs, then the reference plugins and cnitool.
func (l *Lab) PluginPath() []string {
	return []string{l.Binary(""), filepath.Join(l.checkout, ".cache", "plugins")}
}

// Logs returns what every process has printed, to explain a failure.
func (l *Lab) Logs() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	var logs strings.Builder
	for _, p := range l.processes {
		fmt.Fprintf(&logs, "--- %s\n%s", p.name, p.Log())
	}
	return logs.String()
}

func (l *Lab) onClose(step func() error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.teardown.Push(step)
}

// next counts up one of the lab's counters.
func (l *Lab) next(counter *int) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	*counter++
	return *counter
}

func findCheckout() (string, error) {
	start, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for dir := start; ; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
		if dir == "/" {
			return "", fmt.Errorf("%s is not in a checkout of ib-cni: change to one", start)
		}
	}
}

// Eventually calls try until it succeeds, and returns its last error if Patience runs
// out first.
func Eventually(try func() error) error { return retry(nil, try) }

// retry is Eventually that also gives up once hopeless is closed.
func retry(hopeless <-chan struct{}, try func() error) error {
	deadline := time.Now().Add(Patience)
	for {
		err := try()
		if err == nil || time.Now().After(deadline) {
			return err
		}
		select {
		case <-hopeless:
			return try()
		case <-time.After(10 * time.Millisecond):
		}
	}
}
