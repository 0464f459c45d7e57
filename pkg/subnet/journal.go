package subnet

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	journalVersion = 1
	entryFormat    = "%x-%04x-%x"
)

// An entry is one state that a MAD may have set.
type entry struct {
	mgid  ib.GID
	pkey  ib.PKey
	state ib.JoinState
}

func (e entry) name() string {
	return fmt.Sprintf(entryFormat, e.mgid[:], uint16(e.pkey), uint8(e.state))
}

func parseEntry(name string) (e entry, valid bool) {
	var mgid []byte
	if _, err := fmt.Sscanf(name, entryFormat, &mgid, &e.pkey, &e.state); err != nil {
		return entry{}, false
	}
	copy(e.mgid[:], mgid)
	return e, e.name() == name && e.mgid.IsMulticast() && e.pkey.IsValid() && e.pkey.IsFull() && slices.Contains(leavingOrder, e.state)
}

// A journal is a directory with an empty file for each entry. So a change is
// atomic and of constant cost, and an agent and its successor can both write. A
// nil journal keeps nothing.
type journal struct {
	dir    string
	log    logrus.FieldLogger
	warned sync.Once
}

func openJournal(parent string, port ib.GUID, log logrus.FieldLogger) (*journal, error) {
	if parent == "" {
		return nil, nil
	}
	dir := filepath.Join(parent, fmt.Sprintf("groups-v%d-%s", journalVersion, port))
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("make the journal of multicast groups: %w: give the agent a run directory that it can write to", err)
	}
	return &journal{dir: dir, log: log}, nil
}

func (j *journal) add(e entry) {
	if j != nil {
		j.check(os.WriteFile(filepath.Join(j.dir, e.name()), nil, 0o600))
	}
}

func (j *journal) remove(e entry) {
	if j == nil {
		return
	}
	if err := os.Remove(filepath.Join(j.dir, e.name())); !errors.Is(err, fs.ErrNotExist) {
		j.check(err)
	}
}

func (j *journal) entries() (entries []entry) {
	files, err := os.ReadDir(j.dir)
	j.check(err)
	for _, file := range files {
		if e, valid := parseEntry(file.Name()); valid {
			entries = append(entries, e)
		}
	}
	return entries
}

// check only warns: a full disk should not cut pods off.
func (j *journal) check(err error) {
	if err != nil {
		j.warned.Do(func() {
			j.log.WithError(err).Warn("The journal of multicast groups is incomplete: if the agent is killed, some memberships will linger")
		})
	}
}

// inherit takes over what a predecessor left, once there has been time to claim it
// again. The workers then release whatever nobody wants.
func (s *Subnet) inherit(ctx context.Context) {
	for s.journal != nil && sleep(ctx, s.timing.grace, nil) {
		if !s.shared.Load() {
			s.adoptJournal()
		}
		select {
		case <-ctx.Done():
		case <-s.wakeHeir:
		}
	}
}

func (s *Subnet) adoptJournal() {
	for _, e := range s.journal.entries() {
		if e == canaryEntry {
			s.canary.mu.Lock()
			s.canary.mayBeSet = true
			s.canary.mu.Unlock()
			continue
		}
		s.mu.Lock()
		g := s.groupNamed(e.mgid, e.pkey)
		g.inherited |= e.state
		s.wake(g)
		s.mu.Unlock()
	}
}
