package soft

import (
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
)

// A peer is a station that we exchange packets with, which may be our own.
type peer struct {
	id      wire.StationID
	station *wire.Station // nil until the switch has introduced it
	out     *link

	in       *wire.Link
	consumed wire.Sequence
}

// peerFor returns the peer in a station's slot, and puts the station there if it is free.
func (d *device) peerFor(id wire.StationID) *peer {
	if d.peers[id.Slot()] == nil {
		d.peers[id.Slot()] = &peer{id: id}
	}
	return d.peers[id.Slot()]
}

// linkTo returns the link to a station, or nil. A new one takes packets at once,
// which wait in it while the switch passes it on.
func (d *device) linkTo(id wire.StationID) *link {
	switch p := d.peers[id.Slot()]; {
	case id == 0:
		return nil
	case p != nil && p.id != id: // word that the slot's last holder has gone is on its way
		return nil
	case p != nil && p.out != nil:
		return p.out
	}
	ring, file, err := wire.Create[wire.Link]()
	if err != nil {
		return nil
	}
	defer file.Close()
	p := d.peerFor(id)
	p.out = &link{device: d, peer: p, ring: ring}
	d.conn.Send(wire.Message{Kind: wire.KindLink, Station: id, Files: []wire.FD{file}})
	return p.out
}

// meet takes the station's eventfds out of the message that introduces it.
func (d *device) meet(m *wire.Message) (err error) {
	if p := d.peerFor(m.Station); p.id != m.Station || p.station != nil {
		d.forget(p)
	}
	p := d.peerFor(m.Station)
	if p.station, err = wire.OpenStation(m.Files); err != nil {
		return err
	}
	m.Files = m.Files[:wire.DoorbellFile]
	if p.out != nil {
		p.out.publish()
	}
	return nil
}

func (d *device) acceptLink(from wire.StationID, file wire.FD) (err error) {
	p := d.peers[from.Slot()]
	if p == nil || p.id != from || p.station == nil || p.in != nil {
		return fmt.Errorf("unexpected link from station %d", from)
	}
	if p.in, err = wire.Map[wire.Link](file, wire.ReadWrite); err == nil {
		d.self.Notify(&d.self.Header.Packets, from.Slot())
	}
	return err
}

// forget lets go of a peer, after taking in what it had sent.
func (d *device) forget(p *peer) {
	if p.in != nil {
		everything := unlimited
		d.consume(p, &everything)
		wire.Unmap(p.in)
	}
	if p.out != nil {
		p.out.close()
	}
	if p.station != nil {
		p.station.Close()
		wire.CloseAll([]wire.FD{p.station.Doorbell, p.station.Nudge})
	}
	d.peers[p.id.Slot()] = nil
}
