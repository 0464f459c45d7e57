package soft

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

type attachment struct {
	qp   *queuePair
	mlid ib.LID
}

func (q *queuePair) Attach(mgid ib.GID, mlid ib.LID) error {
	d := q.device
	if err := d.enter(); err != nil {
		return err
	}
	defer d.mu.Unlock()
	if d.groups[mgid] == nil && len(d.groups)+d.groupsLost == maxGroups {
		return unix.ENOMEM
	}
	d.catchUp()
	d.groups[mgid] = append(d.groups[mgid], attachment{q, mlid})
	return nil
}

func (q *queuePair) Detach(mgid ib.GID, mlid ib.LID) error {
	d := q.device
	d.mu.Lock()
	defer d.mu.Unlock()
	d.catchUp()
	if d.groups[mgid] = without(d.groups[mgid], attachment{q, mlid}); len(d.groups[mgid]) == 0 {
		delete(d.groups, mgid)
	}
	return nil
}

// appendListeners appends the stations that hear a multicast packet: those that
// the switch forwards to and, joined or not, those on the sender's own port.
func (d *device) appendListeners(stations []wire.StationID, mgid ib.GID, mlid ib.LID) []wire.StationID {
	stations = d.table.AppendMembers(stations, mlid)
	for context := wire.Context(1); context <= wire.MaxContext; context++ {
		if id := d.table.Unicast(d.port.LID, context); id != 0 && !slices.Contains(stations, id) {
			stations = append(stations, id)
		}
	}
	if d.groups[mgid] == nil {
		stations = without(stations, d.id)
	}
	return stations
}
