package fabric

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/ib-cni/ib-cni/pkg/fabric/sm"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	portRate ib.Rate = 16 // 100 Gb/s
	// The LIDs below the first port's are for subnet managers.
	firstPortLID ib.LID = 0x10
	portLIDs            = ib.FirstMulticastLID - firstPortLID
)

// A port is one end of a cable. It outlives the stations that open it.
type port struct {
	guid ib.GUID
	lid  ib.LID          // what the subnet manager's next sweep gives it
	info hermon.PortInfo // what its stations have been told

	linkDown, unplugged bool

	stations    map[wire.Context]*station
	lastContext wire.Context
	reportsTo   *station
	departed    Counters
}

func (p *port) isActive() bool { return p.info.State == hermon.PortActive }

// portFor returns the port that a hello names, which may be a new one.
func (s *Switch) portFor(hello *wire.Hello) (*port, error) {
	if p := s.ports[hello.GUID]; p != nil {
		if p.unplugged {
			return nil, errors.New("its card is unplugged")
		}
		return p, nil
	}
	p := &port{
		guid: hello.GUID,
		info: hermon.PortInfo{
			GID: ib.NewGID(ib.DefaultSubnetPrefix, hello.GUID), MTU: wire.PortMTU, Mbps: portRate.Mbps(), PKeys: hello.PKeys,
		},
		stations: make(map[wire.Context]*station),
		// At random, so as seldom to take that of a station yet to return from the last switch.
		lastContext: rand.N(wire.MaxContext),
	}
	wanted := hello.LID
	if wanted < firstPortLID || wanted >= ib.FirstMulticastLID {
		// From the GUID, so that a port has one LID in every run.
		wanted = firstPortLID + ib.LID(hello.GUID&0x7fff)
	}
	if err := s.assignLID(p, wanted); err != nil {
		return nil, err
	}
	s.ports[p.guid] = p
	s.sweep(p, true)
	return p, nil
}

// assignLID gives a port the first free LID from wanted on.
func (s *Switch) assignLID(p *port, wanted ib.LID) error {
	for step := range int(portLIDs) {
		lid := firstPortLID + ib.LID((int(wanted-firstPortLID)+step)%int(portLIDs))
		if s.lids[lid] == nil {
			p.lid, s.lids[lid] = lid, p // the old one stays taken, so that stale packets reach nobody
			return nil
		}
	}
	return errors.New("the subnet has no LID left")
}

// contextFor goes round, so that a restarted process gets none of its old queue
// pair numbers. A station that has a context already must keep it.
func (p *port) contextFor(has wire.Context) (wire.Context, error) {
	if has != 0 {
		if p.stations[has] != nil {
			return 0, fmt.Errorf("another process has context %d of port %s", has, p.guid)
		}
		p.lastContext = has
		return has, nil
	}
	for range wire.MaxContext {
		if p.lastContext = p.lastContext.Next(); p.stations[p.lastContext] == nil {
			return p.lastContext, nil
		}
	}
	return 0, fmt.Errorf("port %s is open %d times already: close one, or use another GUID", p.guid, wire.MaxContext)
}

// sweep brings a port in line with its cable and the subnet manager's plans, and
// tells its stations. Without a manager, a port stays as it is or waits in Init.
func (s *Switch) sweep(p *port, reregister bool) {
	info := p.info
	switch {
	case p.linkDown || p.unplugged:
		info.State, reregister = hermon.PortDown, false
		if s.manager != nil && p.isActive() {
			s.manager.RemovePort(p.guid)
		}
	case s.manager != nil:
		info.State, info.LID, info.SMLID, info.GID = hermon.PortActive, p.lid, s.smLID, ib.NewGID(s.prefix, p.guid)
		s.manager.AddPort(sm.Port{GUID: p.guid, GID: info.GID, LID: info.LID, MTU: info.MTU, Rate: portRate})
		info.PKeys = s.manager.PKeyTable(p.guid, info.PKeys)
	default:
		if reregister = false; !p.isActive() {
			info.State = hermon.PortInit
		}
	}
	if info.State != hermon.PortActive || info.LID != p.info.LID {
		for _, st := range p.stations {
			s.table.Unroute(p.info.LID, st.context, st.id)
		}
	}
	p.info = info
	s.route(p)
	s.followManager()
	p.tell(wire.Message{Kind: wire.KindPort, Port: &info, Reregister: reregister})
}

func (s *Switch) sweepAll(reregister bool) {
	for _, p := range s.ports {
		s.sweep(p, reregister)
	}
}

func (s *Switch) route(p *port) {
	if !p.isActive() {
		return
	}
	for _, st := range p.stations {
		s.table.Route(p.info.LID, st.context, st.id)
	}
}

func (p *port) tell(m wire.Message) {
	for _, st := range p.stations {
		st.conn.Send(m)
	}
}
