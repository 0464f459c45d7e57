package agent

import (
	"errors"
	"os"
	"path/filepath"
)

// ErrSuperseded says that the node is another agent's.
var ErrSuperseded = errors.New("another ib-agent has taken over")

// Dismantle takes every pod's interface and every partition off the node, unless it
// gives ErrSuperseded. No agent can take over from this one afterwards.
func (a *Agent) Dismantle() error {
	a.office.handing.Lock()
	a.office.closing = true
	a.office.handing.Unlock()
	if a.ctx.Err() != nil {
		return ErrSuperseded
	}
	faults := []error{a.stopListening(), a.Unanchor()}
	for _, at := range a.allAttachments() {
		faults = append(faults, a.del(a.ctx, at.Key.ID()))
	}
	for _, site := range a.allSites() {
		faults = append(faults, a.closeIfIdle(site))
	}
	return errors.Join(faults...)
}

// Erase calls also and empties the run directory of an agent that was dismantled and
// closed, and no agent starts there meanwhile. If one was quicker, it does nothing.
func Erase(runDir string, also func() error) error {
	lock, err := openRunLock(runDir)
	if err != nil {
		return err
	}
	defer func() { lock.Close() }()
	if free, err := lock.takeIfFree(); err != nil || !free {
		return err
	}
	entries, err := os.ReadDir(runDir)
	faults := []error{err, also()}
	for _, entry := range entries {
		if path := filepath.Join(runDir, entry.Name()); path != lock.Name() {
			faults = append(faults, os.RemoveAll(path))
		}
	}
	return errors.Join(append(faults, os.Remove(lock.Name()))...)
}
