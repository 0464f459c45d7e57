package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// This file is the new agent's side of a handover; see parley.go.

// greetingLimit outlasts the other agent's own start.
const greetingLimit = 30 * time.Second

// claimRunDir makes this the run directory's only agent, or else returns the one
// that is, which has been asked to hand over.
func (a *Agent) claimRunDir() (predecessor *parley, err error) {
	if a.office.lock, err = openRunLock(a.config.RunDir); err != nil {
		return nil, err
	}
	// An agent that was just killed still takes a call, and never answers it.
	const retryEvery = 2 * time.Millisecond
	var other parley
	defer func() {
		if predecessor == nil && other.UnixConn != nil {
			other.Close()
		}
	}()
	for start := time.Now(); time.Since(start) < greetingLimit; time.Sleep(retryEvery) {
		if free, err := a.office.lock.takeIfFree(); err != nil {
			return nil, err
		} else if free {
			return nil, a.listen()
		}
		if other.UnixConn == nil {
			other, _ = dialAgent(a.config.RunDir) // it may be starting or stopping
		} else if other.hasSpoken() {
			if greeting, err := other.expect(stepGreeting, 0, transferTimeout); err == nil {
				if err := a.request(other, greeting); err != nil {
					return nil, err
				}
				return &other, nil
			}
			other.Close()
			other.UnixConn = nil
		}
	}
	return nil, fmt.Errorf("another ib-agent holds %s and does not answer: stop it first, or choose another --run-dir", a.config.RunDir)
}

func (a *Agent) listen() (err error) {
	// Listening comes before reading the records: see api.Client.Delete. Callers
	// wait in the backlog meanwhile.
	if a.listener, err = listen(a.config.RunDir, api.SocketName); err == nil {
		a.office.successors, err = listen(a.config.RunDir, handoverSocketName)
	}
	return err
}

func greet(runDir string, patience time.Duration) (parley, remark, error) {
	other, err := dialAgent(runDir)
	if err != nil {
		return other, remark{}, err
	}
	greeting, err := other.expect(stepGreeting, 0, patience)
	if err != nil {
		other.Close()
	}
	return other, greeting, err
}

func (a *Agent) request(other parley, greeting remark) error {
	if !a.config.outranks(greeting.Generation) {
		return outranked(a.config.Generation, greeting.Generation)
	}
	version := min(greeting.Version, parleyVersion)
	if version < max(greeting.OldestVersion, oldestParleyVersion) {
		return fmt.Errorf("ib-agent %.40q on %s speaks handover versions %d to %d, and this one %d to %d: go through the releases between, or stop it first",
			greeting.Release, a.config.RunDir, greeting.OldestVersion, greeting.Version, oldestParleyVersion, parleyVersion)
	}
	a.config.Log.WithFields(logrus.Fields{"release": greeting.Release, "generation": greeting.Generation}).Info("Taking over")
	self, err := openOwnProcess()
	if err != nil {
		return err
	}
	defer unix.Close(self)
	return other.say(remark{Step: stepRequest, Version: version, Generation: a.config.Generation, Release: api.Release(), fds: []int{self}})
}

// takeOffice adopts what an agent left, or takes it from one that is running.
func (a *Agent) takeOffice(predecessor *parley) error {
	if predecessor == nil {
		if err := a.adopt(); err != nil {
			return err
		}
		if err := a.tidy(); err != nil {
			return err
		}
	} else {
		if err := a.takeOver(*predecessor); err != nil {
			return fmt.Errorf("take over from the running agent: %w", err)
		}
		a.manager.Proceed()
		// There is no way back, so a fault here must not leave the node without an agent.
		if err := a.tidy(); err != nil {
			a.config.Log.WithError(err).Error("Cannot catch up after the handover")
		}
		a.gate.open()
	}
	a.manager.AwaitInstances()
	a.background(a.acceptSuccessors)
	return nil
}

// tidy closes the partitions that have no pods left.
func (a *Agent) tidy() error {
	var faults []error
	for _, site := range a.allSites() {
		faults = append(faults, a.closeIfIdle(site))
	}
	return errors.Join(append(faults, a.manager.Prune())...)
}

func (a *Agent) takeOver(predecessor parley) (err error) {
	a.gate.shut()
	a.manager.Expect()
	// Until the end, whatever is in the kernel is the predecessor's.
	a.guest = true
	legacies, books, err := hearLegacies(predecessor)
	if err == nil {
		err = a.adopt()
	}
	if err != nil {
		for _, legacy := range legacies {
			closeFDs(legacy.Sockets)
		}
		return err
	}
	ctx, cancel := context.WithTimeout(a.ctx, prepareLimit)
	defer cancel()
	a.inheritBooks(ctx, books)
	if err := a.manager.Prepare(ctx, legacies); err != nil {
		return err
	}
	defer func() {
		if err != nil { // before the hang-up has the predecessor go on
			for _, legacy := range legacies {
				a.manager.Pause(legacy.Key)
			}
		}
	}()
	for _, legacy := range legacies {
		if err := a.swap(predecessor, legacy.Key); err != nil {
			return err
		}
	}
	return a.succeed(predecessor)
}

func hearLegacies(predecessor parley) (legacies []partition.Legacy, _ []bookLegacy, _ error) {
	for {
		r, err := predecessor.hear(greetingLimit)
		switch {
		case err != nil:
			return legacies, nil, err
		case r.Step == stepLegacy && r.Legacy != nil:
			r.Legacy.Sockets = r.fds
			legacies = append(legacies, *r.Legacy)
		case r.Step == stepHeld:
			return legacies, r.Books, nil
		case r.Step == stepBusy:
			return legacies, nil, fmt.Errorf("%w: it is busy: see its log", errInterrupted)
		default:
			return legacies, nil, r.outOfTurn()
		}
	}
}

// swap is all the time for which nobody reads a partition's uplink.
func (a *Agent) swap(predecessor parley, key partition.Key) error {
	if err := predecessor.say(remark{Step: stepPause, Partition: key}); err != nil {
		return err
	}
	if _, err := predecessor.expect(stepPaused, 0, transferTimeout); err != nil {
		return err
	}
	return a.manager.Resume(key)
}

func (a *Agent) succeed(predecessor parley) error {
	if err := a.office.lock.share(); err != nil {
		return err
	}
	if err := predecessor.say(remark{Step: stepDone}); err != nil {
		return err
	}
	yours, err := predecessor.expect(stepYours, 2, transferTimeout)
	if err != nil {
		return err
	}
	a.guest = false
	var faults [2]error
	a.listener, faults[0] = inheritListener(yours.fds[0])
	a.office.successors, faults[1] = inheritListener(yours.fds[1])
	return errors.Join(faults[:]...)
}

func inheritListener(fd int) (*net.UnixListener, error) {
	file := os.NewFile(uintptr(fd), "inherited socket")
	defer file.Close()
	listener, err := net.FileListener(file)
	if err != nil {
		return nil, err
	}
	if local, ok := listener.(*net.UnixListener); ok {
		return local, nil
	}
	return nil, errors.Join(errors.New("the other agent passed a socket of the wrong kind"), listener.Close())
}
