package soft

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
)

const replugInterval = 100 * time.Millisecond

var errRefused = errors.New("the switch refuses the port")

// An uplink is what a station has from the switch. Without one, it is zero.
type uplink struct {
	conn  *wire.Conn
	table *wire.Table
	id    wire.StationID
	peers []*peer // by slot

	opened bool // changes before Open returns are no events
}

func (d *device) plugIn(ctx context.Context) (_ *wire.Conn, err error) {
	conn, err := wire.Dial(d.dir)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			conn.Close()
		}
	}()
	defer context.AfterFunc(ctx, conn.Interrupt)()
	d.mu.Lock()
	hello := &wire.Hello{
		Version: wire.Version, GUID: d.guid, Context: d.context,
		LID: d.port.LID, PKeys: d.port.PKeys, Reports: d.reportsTo != nil,
	}
	d.mu.Unlock()
	answer, err := conn.Ask(wire.Message{Kind: wire.KindHello, Hello: hello, Files: d.files})
	if err != nil {
		return nil, err
	}
	defer wire.CloseAll(answer.Files)
	if answer.Kind != wire.KindWelcome {
		return nil, fmt.Errorf("%w: %s", errRefused, answer.Error)
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	if d.context != hello.Context || hello.Reports != (d.reportsTo != nil) {
		return nil, errors.New("the station changed while it said hello")
	}
	if d.table, err = wire.Map[wire.Table](answer.Files[0], wire.ReadOnly); err != nil {
		return nil, err
	}
	d.conn, d.id, d.context, d.peers = conn, answer.Station, answer.Context, make([]*peer, wire.MaxStations)
	d.setPort(*answer.Port, answer.Reregister)
	return conn, nil
}

// stayPluggedIn serves conn, if there is one, and then each switch that follows.
func (d *device) stayPluggedIn(ctx context.Context, conn *wire.Conn) {
	for {
		if conn != nil {
			d.serve(ctx, conn)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(replugInterval):
		}
		var err error
		if conn, err = d.plugIn(ctx); errors.Is(err, errRefused) {
			// Our queue pair numbers are another station's now. Reopening gives new ones.
			d.mu.Lock()
			d.suffer(wire.FaultDevice)
			d.mu.Unlock()
		}
	}
}

func (d *device) serve(ctx context.Context, conn *wire.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, conn.Interrupt)()
	for {
		m, err := conn.Receive()
		d.mu.Lock()
		if err == nil {
			err = d.handle(&m)
		}
		if err != nil {
			d.loseSwitch()
		}
		d.transmit()
		d.mu.Unlock()
		wire.CloseAll(m.Files)
		if err != nil {
			return
		}
	}
}

func (d *device) handle(m *wire.Message) error {
	switch m.Kind {
	case wire.KindPort:
		d.setPort(*m.Port, m.Reregister)
	case wire.KindPeer:
		return d.meet(m)
	case wire.KindLink:
		return d.acceptLink(m.Station, m.Files[0])
	case wire.KindGone:
		if p := d.peers[m.Station.Slot()]; p != nil && p.id == m.Station {
			d.forget(p)
		}
	case wire.KindMAD:
		d.deliverMAD(m.Datagram)
	case wire.KindReports:
		d.answerClaim(m.Reports)
	case wire.KindFault:
		d.suffer(m.Fault)
	}
	if d.failed.Load() {
		return errFailed
	}
	return nil
}

func (d *device) loseSwitch() {
	down := d.port
	down.State = hermon.PortDown
	d.setPort(down, false)
	for _, p := range d.peers {
		if p != nil {
			d.forget(p)
		}
	}
	d.answerClaim(true)
	wire.Unmap(d.table)
	d.uplink = uplink{opened: true}
}

// setPort raises no event for a new subnet manager, since ConnectX does not.
func (d *device) setPort(now hermon.PortInfo, reregister bool) {
	was := d.port
	d.port = now
	raiseIf := func(happened bool, kind hermon.EventKind) {
		if happened && d.opened && !d.failed.Load() {
			d.raise(hermon.Event{Kind: kind, Port: onlyPort})
		}
	}
	raiseIf(was.State == hermon.PortActive && now.State != hermon.PortActive, hermon.EventPortDown)
	raiseIf(was.LID != now.LID, hermon.EventLIDChanged)
	raiseIf(was.GID != now.GID, hermon.EventGIDChanged)
	raiseIf(!slices.Equal(was.PKeys, now.PKeys), hermon.EventPKeyChanged)
	raiseIf(reregister, hermon.EventReregister)
	raiseIf(was.State != hermon.PortActive && now.State == hermon.PortActive, hermon.EventPortActive)
}

// isActive asks the table too, so that a link goes down at once for both ends.
func (d *device) isActive() bool { return d.port.State == hermon.PortActive && d.table.IsActive(d.id) }
