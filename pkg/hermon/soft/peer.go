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

// linkTo returns the link to a station, or nil. A new one takes packets at once,
// which wait in it while the switch passes it on.
func (d *device) linkTo(id wire.StationID) *link {
	if id == 0 {
		return nil
	}
	p := d.peers[id.Slot()]
	if p == nil {
		p = &peer{id: id}
		d.peers[id.Slot()] = p
	}
	if p.id != id { // word that the slot's last holder has gone is on its way
		return nil
	}
	if p.out == nil {
		ring, file, err := wire.Create[wire.Link]()
		if err != nil {
			return nil
		}
		defer file.Close()
		p.out = &link{device: d, peer: p, ring: ring}
		d.conn.Send(wire.Message{Kind: wire.KindLink, Station: id, Files: []wire.FD{file}})
	}
	return p.out
}

func (d *device) meet(id wire.StationID, files []wire.FD) (err error) {
	p := d.peers[id.Slot()]
	if p != nil && (p.id != id || p.station != nil) {
		d.forget(p)
		p = nil
	}
	if p == nil {
		p = &peer{id: id}
		d.peers[id.Slot()] = p
	}
	if p.station, err = wire.OpenStation(files); err == nil && p.out != nil {
		p.out.publish()
	}
	return err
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
		_ = p.station.Close() // only our copies of its descriptors
	}
	d.peers[p.id.Slot()] = nil
}
