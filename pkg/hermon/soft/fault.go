package soft

import (
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
)

// suffer acts out a fault that the operator asked the switch for.
func (d *device) suffer(fault wire.Fault) {
	if fault == wire.FaultDevice {
		d.die()
		return
	}
	if fault == wire.FaultGroups {
		d.groupsLost = maxGroups - len(d.groups)
		return
	}
	for _, q := range d.qps {
		switch {
		case q == nil || q.attr.State == hermon.StateReset || q.attr.State == hermon.StateError:
		case fault == wire.FaultQueuePairs:
			d.raise(hermon.Event{Kind: hermon.EventQPFailed, QPN: q.number})
			q.enterError()
		case fault == wire.FaultSend && q.kind == hermon.UD:
			// A card enters SQE only over a failed send, whose completion is all the notice there is.
			q.failNextSend = true
		}
	}
}

func (d *device) die() {
	d.failed.Store(true)
	d.raise(hermon.Event{Kind: hermon.EventDeviceFatal})
	d.unplug()
	for _, q := range d.qps {
		if q != nil {
			q.reset()
		}
	}
	for len(d.armed) > 0 {
		d.armed[0].signal()
	}
	for _, channel := range d.channels {
		channel.inbox.Close()
	}
}
