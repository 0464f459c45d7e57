package ipoib

import (
	"errors"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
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
	port := in.engine.Port
	info := port.Info()
	view := link{address: LinkAddr{GID: info.GID}, lid: info.LID, gidIndex: info.GIDIndex}
	if len(in.lanes) > 0 {
		view.address.QPN = in.lanes[0].datagrams.QP.Number()
	}
	view.broadcast, _ = in.broadcast.Group()
	var err error
	view.pkeyIndex, view.pkey, err = port.PKeyFor(in.config.PKey)
	return view, err
}

// Review has the supervisor compare the instance with the port once more. Every
// kind of event ends up here, so none needs a recovery of its own.
func (in *Instance) Review() { datapath.Nudge(in.reviews) }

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
	before := in.Health()
	if fmt.Sprint(err) == fmt.Sprint(before) {
		return false
	}
	in.health.Store(&err)
	switch {
	case err == nil:
		in.log.Info("The partition is back on the fabric")
	case before == nil:
		in.log.WithError(err).Warn("The partition is cut off from the fabric")
	default:
		in.log.WithField("reason", err.Error()).Info("The partition is not back yet")
	}
	return true
}

// mend brings queue pairs and lanes in line with the port and the broadcast group.
func (in *Instance) mend() error {
	if err := in.engine.Health(); err != nil {
		return err
	}
	view, err := in.observeLink()
	if err != nil {
		return err
	}
	for _, l := range in.lanes {
		if err := l.datagrams.Mend(in.datagramAttr(view)); err != nil {
			return err
		}
	}
	if old := in.link.Load(); view != *old {
		if err := in.lanes[0].datagrams.Attach(view.broadcast); err != nil {
			return err
		}
		in.lanes[0].datagrams.Detach(old.broadcast)
		in.link.Store(&view)
		in.tellLanes(func(l *lane) { l.setLink(&view) })
	}
	if _, held := in.broadcast.Group(); !held {
		return errors.New("waiting for the subnet manager to renew the membership of the broadcast group")
	}
	return nil
}

func (in *Instance) datagramAttr(view link) hermon.QPAttr {
	return hermon.QPAttr{Port: in.engine.Port.Number(), PKeyIndex: view.pkeyIndex, QKey: view.broadcast.QKey}
}
