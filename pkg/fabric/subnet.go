package fabric

import (
	"slices"
	"time"

	"github.com/ib-cni/ib-cni/pkg/fabric/sm"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ib/erf"
)

// subnet is the switch's side of the subnet manager.
type subnet struct {
	partitions *sm.Partitions
	prefix     uint64
	smLID      ib.LID
	manager    *sm.Manager // nil while it is away
	returning  *time.Timer
	members    map[ib.LID][]ib.GUID // as programmed into the table
	saRequests uint64
}

// SetPartitions is the subnet manager's rereading of its partitions file.
func (s *Switch) SetPartitions(partitions *sm.Partitions) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.partitions = partitions; s.manager != nil && !s.closed {
		s.manager.SetPartitions(partitions)
		s.sweepAll(false)
	}
}

func (s *Switch) restartSM(restart Restart) {
	s.cancelReturn()
	s.manager = nil
	if restart.Away == 0 {
		s.startSM(restart)
		return
	}
	var returning *time.Timer
	returning = time.AfterFunc(restart.Away, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.returning == returning {
			s.startSM(restart)
		}
	})
	s.returning = returning
}

func (s *subnet) cancelReturn() {
	if s.returning != nil {
		s.returning.Stop()
		s.returning = nil
	}
}

// startSM starts a manager, which knows no memberships and so forwards no multicast.
func (s *Switch) startSM(restart Restart) {
	s.manager, s.returning = sm.New(s.partitions), nil
	if restart.NewLID {
		s.smLID = s.smLID%(firstPortLID-1) + 1
	}
	for mlid := range s.members {
		s.program(mlid, nil)
	}
	s.sweepAll(!restart.Silent)
	s.log.WithField("lid", s.smLID).Info("Subnet manager started")
}

// followManager carries out what the manager has decided since the last call.
func (s *Switch) followManager() {
	if s.manager == nil {
		return
	}
	for mlid, guids := range s.manager.TakeForwarding() {
		s.program(mlid, guids)
	}
	for _, report := range s.manager.TakeReports() {
		if p := s.ports[report.To]; p.isActive() {
			s.sendMAD(p, p.reportsTo, report.MAD)
		}
	}
}

func (s *Switch) program(mlid ib.LID, guids []ib.GUID) {
	var ids []wire.StationID
	for _, guid := range guids {
		for _, st := range s.ports[guid].stations {
			ids = append(ids, st.id)
		}
	}
	s.table.SetMembers(mlid, ids)
	if s.members[mlid] = guids; len(guids) == 0 {
		delete(s.members, mlid)
	}
}

// reprogramGroupsOf follows a station's coming or going.
func (s *Switch) reprogramGroupsOf(p *port) {
	for mlid, guids := range s.members {
		if slices.Contains(guids, p.guid) {
			s.program(mlid, guids)
		}
	}
}

// carryMAD takes a MAD across the fabric, which may lose or delay it.
func (s *Switch) carryMAD(from *station, mad *erf.Datagram) {
	s.record(mad)
	if s.table.Loses() {
		return
	}
	if s.table.Delay() == 0 {
		s.answerMAD(from, mad)
		return
	}
	time.AfterFunc(2*s.table.Delay(), func() { // there and back
		s.mu.Lock()
		defer s.mu.Unlock()
		s.answerMAD(from, mad)
	})
}

func (s *Switch) answerMAD(from *station, mad *erf.Datagram) {
	reachesSA := from.port.isActive() && mad.DLID == s.smLID && mad.DestQPN == ib.ManagementQPN &&
		mad.QKey == ib.ManagementQKey && mad.PKey.Admits(ib.DefaultPKey)
	if s.closed || s.manager == nil || !reachesSA {
		return
	}
	if parsed, err := ib.ParseMAD(mad.Payload); err == nil && !parsed.Method.IsResponse() {
		s.saRequests++
	}
	response := s.manager.Handle(from.port.guid, mad.Payload)
	// First, so that a group is forwarded by the time that its joiner hears of it.
	s.followManager()
	if response != nil {
		s.sendMAD(from.port, from, response)
	}
}

// sendMAD sends from the subnet administrator to a port, where nobody may be listening.
func (s *Switch) sendMAD(p *port, listener *station, mad []byte) {
	datagram := &erf.Datagram{
		SLID: s.smLID, DLID: p.info.LID, PKey: ib.DefaultPKey, QKey: ib.ManagementQKey,
		SourceQPN: ib.ManagementQPN, DestQPN: ib.ManagementQPN, Payload: mad,
	}
	s.recordTransfer(*datagram)
	if listener != nil && !s.table.Loses() {
		listener.conn.Offer(wire.Message{Kind: wire.KindMAD, Datagram: datagram})
	}
}
