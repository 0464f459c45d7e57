package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// This file is the old agent's side of a handover; see parley.go.

// Calls wait through both of the first two, and must still be answered in time.
const (
	drainLimit   = 5 * time.Second
	prepareLimit = 15 * time.Second
	// pauseLimit is how long traffic may stand still for a successor that hangs.
	pauseLimit = 2 * time.Second
)

// succession is package partition's part in a handover.
type succession interface {
	Hold(context.Context) ([]partition.Legacy, error)
	Pause(partition.Key)
	Abandon()
	Recover() error

	Expect()
	Prepare(context.Context, []partition.Legacy) error
	Resume(partition.Key) error
	Proceed()
	AwaitInstances()
}

// An office is what makes an agent the one that serves a run directory, beside its
// listener.
type office struct {
	lock       runLock
	successors *net.UnixListener

	handing sync.Mutex // held through a handover
	closing bool       // guarded by handing
	leftAt  time.Time  // when a successor took over; guarded by handing
}

func (a *Agent) acceptSuccessors() {
	defer context.AfterFunc(a.ctx, func() { _ = a.office.successors.SetDeadline(time.Now()) })()
	for a.ctx.Err() == nil {
		if conn, err := a.office.successors.AcceptUnix(); err == nil {
			a.running.Go(func() { a.receive(parley{conn}) })
		} else if a.ctx.Err() == nil {
			a.config.Log.WithError(err).Warn("Cannot accept another agent's call")
			time.Sleep(acceptBackoff)
		}
	}
}

// receive greets another agent, and hands over if it asks.
func (a *Agent) receive(successor parley) {
	defer successor.Close()
	defer context.AfterFunc(a.ctx, func() { _ = successor.CloseRead() })()
	greeting := remark{Step: stepGreeting, Version: parleyVersion, OldestVersion: oldestParleyVersion, Generation: a.config.Generation, Release: api.Release()}
	if checkPeer(successor.UnixConn) != nil || successor.say(greeting) != nil {
		return
	}
	request, err := successor.hear(transferTimeout)
	defer closeFDs(request.fds)
	if err != nil || request.Step != stepRequest || request.Version < oldestParleyVersion || request.Version > parleyVersion {
		return
	}
	a.office.handing.Lock()
	defer a.office.handing.Unlock()
	if a.office.closing || a.ctx.Err() != nil {
		return
	}
	log := a.config.Log.WithFields(logrus.Fields{"release": request.Release, "generation": request.Generation})
	log.Info("Handing over")
	if err := a.handOver(successor, request); err != nil {
		log.WithError(err).Warn("The handover failed: carrying on")
		return
	}
	log.Info("Handed over")
}

func (a *Agent) handOver(successor parley, request remark) (err error) {
	ctx, cancel := context.WithTimeout(a.ctx, drainLimit)
	defer cancel()
	// Calls that come from now on wait in the listener's backlog.
	drained := a.gate.shut()
	defer func() {
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = errors.Join(err, a.fence(request))
		}
		if err != nil {
			successor.Close()
			err = errors.Join(err, a.manager.Recover(), a.listener.SetDeadline(time.Time{}))
			a.gate.open()
		}
	}()
	legacies, err := a.hold(ctx, drained)
	if err != nil {
		return errors.Join(err, successor.say(remark{Step: stepBusy}))
	}
	for _, legacy := range legacies {
		if err := successor.say(remark{Step: stepLegacy, Legacy: &legacy, fds: legacy.Sockets}); err != nil {
			return err
		}
	}
	if err := successor.say(remark{Step: stepHeld, Books: a.bequeathBooks()}); err != nil {
		return err
	}
	if err := a.pauseOnRequest(successor); err != nil {
		return err
	}
	fds, err := rawFDs(a.listener, a.office.successors)
	if err == nil {
		err = successor.say(remark{Step: stepYours, fds: fds})
	}
	if err == nil {
		a.retire()
	}
	return err
}

// hold returns once nothing changes any more.
func (a *Agent) hold(ctx context.Context, drained <-chan struct{}) ([]partition.Legacy, error) {
	if err := a.listener.SetDeadline(time.Now()); err != nil {
		return nil, err
	}
	select {
	case <-drained:
	case <-ctx.Done():
		return nil, fmt.Errorf("calls are still under way after %v", drainLimit)
	}
	for _, site := range a.allSites() {
		if err := a.closeIfIdle(site); err != nil {
			return nil, err
		}
	}
	return a.manager.Hold(ctx)
}

func (a *Agent) pauseOnRequest(successor parley) error {
	for patience := prepareLimit + pauseLimit; ; patience = pauseLimit {
		r, err := successor.hear(patience)
		switch {
		case err != nil || r.Step == stepDone:
			return err
		case r.Step != stepPause:
			return r.outOfTurn()
		}
		a.manager.Pause(r.Partition)
		if err := successor.say(remark{Step: stepPaused}); err != nil {
			return err
		}
	}
}

// retire lets go of the run directory at once, so that it is free if the successor
// dies. The rest waits for Close.
func (a *Agent) retire() {
	a.manager.Abandon()
	a.office.leftAt = time.Now()
	a.mu.Lock()
	a.cancel()
	a.mu.Unlock()
	a.listener.SetUnlinkOnClose(false)
	a.office.successors.SetUnlinkOnClose(false)
	if err := a.vacate(); err != nil {
		a.config.Log.WithError(err).Warn("Cannot let go of the run directory")
	}
}

// vacate closes whichever of the sockets and the lock are open.
func (a *Agent) vacate() error {
	var faults []error
	for _, listener := range []*net.UnixListener{a.listener, a.office.successors} {
		if listener != nil {
			faults = append(faults, listener.Close())
		}
	}
	if a.office.lock.File != nil {
		faults = append(faults, a.office.lock.Close())
	}
	for i, err := range faults {
		if errors.Is(err, net.ErrClosed) || errors.Is(err, os.ErrClosed) {
			faults[i] = nil
		}
	}
	return errors.Join(faults...)
}

// finishHandover comes first in Close. It waits for a handover under way, and then
// goes on delivering what peers send until they know the successor's link address.
func (a *Agent) finishHandover() error {
	a.office.handing.Lock()
	a.office.closing = true
	left := a.office.leftAt
	a.office.handing.Unlock()
	if len(a.allSites()) > 0 {
		time.Sleep(time.Until(left.Add(a.timing.linger)))
	}
	return nil
}
