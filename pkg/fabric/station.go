package fabric

import (
	"errors"
	"fmt"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
)

// A station is one process's opening of a port.
type station struct {
	id      wire.StationID
	context wire.Context
	port    *port
	conn    *wire.Conn
	files   []wire.FD
	header  *wire.Header
	knows   map[*station]struct{} // those that it has been introduced to
}

// serveStation returns an error only if it refuses the station.
func (s *Switch) serveStation(conn *wire.Conn, hello *wire.Hello, files []wire.FD) error {
	if hello.Version != wire.Version {
		return fmt.Errorf("it speaks version %d and the card version %d: run ib-fabric and ib-agent of one release", wire.Version, hello.Version)
	}
	if hello.GUID == 0 || hello.Context > wire.MaxContext {
		return fmt.Errorf("GUID %s or context %d is not valid", hello.GUID, hello.Context)
	}
	// What cannot be opened here is never passed on, where it would fail a peer.
	shared, err := wire.OpenStation(files)
	if err != nil {
		return err
	}
	defer shared.Close()
	st := &station{conn: conn, files: files, header: shared.Header, knows: make(map[*station]struct{})}
	if err := s.admit(st, hello); err != nil {
		s.log.WithField("guid", hello.GUID).WithError(err).Warn("Station refused")
		return err
	}
	log := s.log.WithFields(logrus.Fields{"guid": hello.GUID, "context": st.context})
	log.Info("Station plugged in")
	defer log.Info("Station left")
	defer s.dismiss(st)
	for {
		m, err := conn.Receive()
		if err != nil {
			return nil // hanging up is how a station leaves
		}
		s.handle(st, &m)
		wire.CloseAll(m.Files)
	}
}

func (s *Switch) admit(st *station, hello *wire.Hello) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if st.id, err = s.nextID(); err != nil {
		return err
	}
	if st.port, err = s.portFor(hello); err != nil {
		return err
	}
	p := st.port
	if st.context, err = p.contextFor(hello.Context); err != nil {
		return err
	}
	s.stations[st.id.Slot()], p.stations[st.context] = st, st
	if hello.Reports && p.reportsTo == nil {
		p.reportsTo = st
	}
	s.route(p)
	s.reprogramGroupsOf(p)
	info := p.info
	st.conn.Send(wire.Message{
		Kind: wire.KindWelcome, Station: st.id, Context: st.context,
		Port: &info, Reregister: p.isActive(), Files: []wire.FD{s.tableFile},
	})
	return nil
}

// nextID goes round the slots, so that each lap is a new incarnation of them.
func (s *Switch) nextID() (wire.StationID, error) {
	for range wire.MaxStations {
		if s.lastID++; s.lastID != 0 && s.stations[s.lastID.Slot()] == nil {
			return s.lastID, nil
		}
	}
	return 0, errors.New("all of the switch's slots are taken")
}

// dismiss leaves the port as it is: the subnet manager never hears of processes.
func (s *Switch) dismiss(st *station) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := st.port
	s.table.Unroute(p.info.LID, st.context, st.id)
	s.stations[st.id.Slot()] = nil
	delete(p.stations, st.context)
	s.reprogramGroupsOf(p)
	p.departed.add(&st.header.Counters)
	if p.reportsTo == st {
		p.reportsTo = nil
	}
	for other := range st.knows {
		delete(other.knows, st)
		other.conn.Send(wire.Message{Kind: wire.KindGone, Station: st.id})
	}
}

func (s *Switch) handle(st *station, m *wire.Message) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch p := st.port; m.Kind {
	case wire.KindLink:
		s.passLink(st, m)
	case wire.KindMAD:
		s.carryMAD(st, m.Datagram)
	case wire.KindCapture:
		s.record(m.Datagram)
	case wire.KindReports:
		if m.Reports && p.reportsTo == nil {
			p.reportsTo = st
		} else if !m.Reports && p.reportsTo == st {
			p.reportsTo = nil
		}
		st.conn.Send(wire.Message{Kind: wire.KindReports, Reports: p.reportsTo == st})
	}
}

func (s *Switch) passLink(from *station, m *wire.Message) {
	to := s.stations[m.Station.Slot()]
	if to == nil || to.id != m.Station {
		from.conn.Send(wire.Message{Kind: wire.KindGone, Station: m.Station})
		return
	}
	from.introduce(to)
	to.introduce(from)
	to.conn.Send(wire.Message{Kind: wire.KindLink, Station: from.id, Files: m.Files})
}

func (st *station) introduce(other *station) {
	if _, known := st.knows[other]; !known {
		st.knows[other] = struct{}{}
		st.conn.Send(wire.Message{Kind: wire.KindPeer, Station: other.id, Files: other.files})
	}
}
