package ipoib

import (
	"errors"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// A link is the instance's place on the fabric at one moment. It never changes;
// a new one replaces it.
type link struct {
	address   LinkAddr
	lid       ib.LID
	gidIndex  uint8
	pkey      ib.PKey // as in the port's table
	pkeyIndex uint16
	broadcast subnet.Group
}

func (k *link) mtu() int { return k.broadcast.MTU.Bytes() - encapsulationLen }

// sameEnd reports whether peers' connections and paths to k still lead to other.
func (k *link) sameEnd(other *link) bool {
	return k.address == other.address && k.lid == other.lid && k.gidIndex == other.gidIndex && k.pkeyIndex == other.pkeyIndex
}

func (in *Instance) observeLink() (link, error) {
	port := in.engine.port
	info := port.Info()
	view := link{address: LinkAddr{GID: info.GID}, lid: info.LID, gidIndex: info.GIDIndex}
	if len(in.lanes) > 0 {
		view.address.QPN = in.lanes[0].qp.Number()
	}
	view.broadcast, _ = in.broadcast.Group()
	var err error
	view.pkeyIndex, view.pkey, err = port.PKeyFor(in.config.PKey)
	return view, err
}

// review has the supervisor compare the instance with the port once more. Every
// kind of event ends up here, so none needs a recovery of its own.
func (in *Instance) review() { nudge(in.reviews) }

// reviewPause keeps a queue pair that fails again and again from taking a core.
const reviewPause = 10 * time.Millisecond

func (in *Instance) supervise() {
	var retry <-chan time.Time
	for {
		select {
		case <-in.ctx.Done():
			return
		case <-in.reviews:
		case <-retry:
		}
		before, wasWell := in.link.Load(), in.Health() == nil
		err := in.mend()
		after := in.link.Load()
		changed := in.setHealth(err)
		if retry = nil; err != nil {
			retry = time.After(time.Second)
		} else if !wasWell || !before.sameEnd(after) {
			in.announceAll()
		}
		if (changed || *before != *after) && in.config.OnChange != nil {
			in.config.OnChange()
		}
		sleep(in.ctx, reviewPause)
	}
}

func (in *Instance) setHealth(err error) (changed bool) {
	if fmt.Sprint(err) == fmt.Sprint(in.Health()) {
		return false
	}
	in.health.Store(&err)
	if err != nil {
		in.log.WithError(err).Warn("partition is cut off from the fabric")
	} else {
		in.log.Info("partition is back on the fabric")
	}
	return true
}

// mend brings queue pairs and lanes in line with the port and the broadcast group.
func (in *Instance) mend() error {
	port := in.engine.port
	if fault := in.engine.fault.Load(); fault != nil {
		return *fault
	}
	if port.Device().Failed() {
		return fmt.Errorf("card %s has failed or was removed", port.Device().Name())
	}
	if state := port.Info().State; state != hermon.PortActive {
		return fmt.Errorf("port %s is %s: check the cable and that a subnet manager runs", port, state)
	}
	view, err := in.observeLink()
	if err != nil {
		return err
	}
	for _, l := range in.lanes {
		if err := l.mendQueuePair(view); err != nil {
			return err
		}
	}
	if old := in.link.Load(); view != *old {
		if err := in.attach(view.broadcast); err != nil {
			return err
		}
		in.detach(old.broadcast)
		in.link.Store(&view)
		in.tellLanes(func(l *lane) { l.setLink(&view) })
	}
	if _, held := in.broadcast.Group(); !held {
		return errors.New("waiting for the subnet manager to renew the membership of the broadcast group")
	}
	return nil
}

func (in *Instance) datagramAttr(view link) hermon.QPAttr {
	return hermon.QPAttr{State: hermon.StateRTS, Port: in.engine.port.Number(), PKeyIndex: view.pkeyIndex, QKey: view.broadcast.QKey}
}

// mendQueuePair keeps the queue pair, because its number is the link address that
// peers know. It runs on the supervisor.
func (l *lane) mendQueuePair(view link) error {
	// First, so that a failure during the repair asks for another.
	l.worker.Call(l.datagrams.Repaired)
	current, err := l.qp.Query()
	if err != nil {
		return err
	}
	wanted := l.in.datagramAttr(view)
	running := current.State == hermon.StateRTS || current.State == hermon.StateSQE
	switch {
	case !running || current.PKeyIndex != wanted.PKeyIndex:
		return l.resetQueuePair(wanted)
	case current.State == hermon.StateSQE || current.QKey != wanted.QKey:
		return l.qp.Modify(wanted, hermon.AttrQKey)
	}
	return nil
}

// resetQueuePair is the only way out of ERR, and to another P_Key index.
func (l *lane) resetQueuePair(wanted hermon.QPAttr) error {
	l.worker.Call(func() {
		l.datagrams.Post()
		l.resetting = true
	})
	l.in.engine.quiesce(l.qp, l.worker)
	// Drivers clean the CQs on the way to RESET, and touch the queues' counters.
	var err error
	l.worker.Call(func() {
		err = l.qp.Modify(hermon.QPAttr{State: hermon.StateReset}, 0)
		l.datagrams.Abandon()
	})
	if err != nil {
		return err
	}
	if err := l.qp.Advance(wanted); err != nil {
		return err
	}
	l.worker.Call(func() { l.resetting = false })
	return nil
}
