package fabric

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	maxDelay = time.Minute
	// portsInError is how many GUIDs an error lists.
	portsInError = 16
)

func (s *Switch) serveCommand(conn *wire.Conn, body []byte) error {
	var c command
	if err := json.Unmarshal(body, &c); err != nil {
		return err
	}
	status, err := s.execute(c)
	if err != nil {
		return err
	}
	if body, err = json.Marshal(status); err == nil {
		conn.Send(wire.Message{Kind: wire.KindCommand, Body: body})
	}
	return err
}

func (s *Switch) execute(c command) (Status, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return Status{}, errors.New("the switch has stopped")
	}
	if c.Verb == verbStatus {
		return s.status(), nil
	}
	if err := s.apply(c); err != nil {
		return Status{}, fmt.Errorf("%s: %w", c.Verb, err)
	}
	log := s.log.WithField("command", c.Verb)
	if c.GUID != 0 {
		log = log.WithField("guid", c.GUID)
	}
	log.Info("Command carried out")
	return Status{}, nil
}

func (s *Switch) apply(c command) error {
	switch c.Verb {
	case verbRestartSM:
		if c.Restart.Away < 0 {
			return fmt.Errorf("it cannot be away for %s: give a time such as 5s", c.Restart.Away)
		}
		s.restartSM(c.Restart)
	case verbSetPrefix:
		if c.Prefix == 0 || ib.NewGID(c.Prefix, 0).IsMulticast() {
			return fmt.Errorf("0x%016x is zero or multicast: give one such as 0xfec0000000000001", c.Prefix)
		}
		s.prefix = c.Prefix
		s.sweepAll(false)
	case verbImpair:
		if isShare := c.Loss >= 0 && c.Loss <= 1; !isShare || c.Delay < 0 || c.Delay > maxDelay {
			return fmt.Errorf("loss %v or delay %s is out of range: loss is a share from 0 to 1, and delay at most %s", c.Loss, c.Delay, maxDelay)
		}
		s.table.Impair(c.Loss, c.Delay)
	default:
		p := s.ports[c.GUID]
		if p == nil {
			known := slices.Sorted(maps.Keys(s.ports))
			return fmt.Errorf("port %s has never plugged in; the fabric has %d: %v", c.GUID, len(known), known[:min(len(known), portsInError)])
		}
		return s.applyToPort(c.Verb, p)
	}
	return nil
}

func (s *Switch) applyToPort(what verb, p *port) (err error) {
	switch what {
	case verbLinkUp, verbLinkDown:
		s.setCable(p, what == verbLinkDown, p.unplugged)
	case verbChangeLID:
		if err = s.assignLID(p, p.lid); err == nil {
			s.sweep(p, false)
		}
	case verbFailSend:
		return p.inflict(wire.FaultSend)
	case verbFailQueuePairs:
		return p.inflict(wire.FaultQueuePairs)
	case verbFillGroups:
		return p.inflict(wire.FaultGroups)
	case verbFailDevice:
		if err = p.inflict(wire.FaultDevice); err == nil {
			wasDown := p.linkDown
			s.setCable(p, true, p.unplugged)
			s.setCable(p, wasDown, p.unplugged)
		}
	case verbUnplug:
		if err = os.WriteFile(wire.UnpluggedPath(s.dir, p.guid), nil, 0o600); err == nil {
			p.tell(wire.Message{Kind: wire.KindFault, Fault: wire.FaultDevice})
			s.setCable(p, p.linkDown, true)
		}
	case verbReplug:
		if err = os.RemoveAll(wire.UnpluggedPath(s.dir, p.guid)); err == nil {
			s.setCable(p, p.linkDown, false)
		}
	default:
		return errors.New("the switch knows no such command")
	}
	return err
}

// setCable has a port that comes up reregister, as OpenSM does with any new port.
func (s *Switch) setCable(p *port, linkDown, unplugged bool) {
	p.linkDown, p.unplugged = linkDown, unplugged
	s.sweep(p, !p.isActive())
}

func (p *port) inflict(fault wire.Fault) error {
	if len(p.stations) == 0 {
		return fmt.Errorf("no process has port %s open", p.guid)
	}
	p.tell(wire.Message{Kind: wire.KindFault, Fault: fault})
	return nil
}
