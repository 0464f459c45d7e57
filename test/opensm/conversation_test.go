//go:build opensm

package opensm

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// An outcome is all that an SA says to one step.
type outcome struct {
	Method        ib.Method
	Attribute     ib.Attribute
	Status        ib.MADStatus
	ComponentMask ib.ComponentMask
	Capabilities  []ib.ClassPortInfo
	Paths         []ib.PathRecord
	Groups        []ib.MCMemberRecord
	Subscriptions []ib.InformInfo
	Notices       []ib.Notice
}

// A witness is host self on one of the two fabrics. They differ in their LIDs and
// in what their links can do, so it puts those in relative terms.
type witness struct {
	*caller
	ports map[ib.GID]hermon.PortInfo
}

const (
	portsOwnMTU  ib.MTU  = 0xff
	portsOwnRate ib.Rate = 0xff
	portsOwnLID  ib.LID  = 0xffff
)

func (w witness) relativeLimits(mtu *ib.MTU, rate *ib.Rate) {
	own := w.ports[self.gid()]
	if *mtu == own.MTU {
		*mtu = portsOwnMTU
	}
	if rate.Mbps() == own.Mbps {
		*rate = portsOwnRate
	}
}

func (w witness) relativeLID(gid ib.GID, lid *ib.LID) {
	if port, known := w.ports[gid]; known && port.LID == *lid {
		*lid = portsOwnLID
	}
}

func (w witness) take(s step) outcome {
	w.t.Helper()
	answer := w.ask(s.request)
	o := outcome{Method: answer.Method, Attribute: answer.Attribute, Status: answer.Status, ComponentMask: answer.ComponentMask}
	records := answer.Records()
	if answer.Method != ib.MethodGetTableResponse && answer.Status == ib.StatusOK {
		records = [][]byte{answer.Data}
	}
	for _, record := range records {
		check(w.t, w.read(&o, record))
	}
	for _, trap := range s.traps {
		notice := w.nextNotice()
		if notice.Trap != trap {
			w.t.Errorf("%s: trap %d, want %d", s.what, notice.Trap, trap)
		}
		notice.IssuerLID, notice.IssuerGID = 0, ib.GID{}
		o.Notices = append(o.Notices, notice)
	}
	return o
}

func (w witness) read(o *outcome, record []byte) error {
	switch o.Attribute {
	case ib.AttributeClassPortInfo:
		info, err := ib.ParseClassPortInfo(record)
		info.CapabilityMask &= ib.CapabilityMulticast
		info.CapabilityMask2 &= ib.Capability2SendOnlyFull
		o.Capabilities = append(o.Capabilities, info)
		return err
	case ib.AttributePathRecord:
		path, err := ib.ParsePathRecord(record)
		w.relativeLimits(&path.MTU, &path.Rate)
		w.relativeLID(path.SGID, &path.SLID)
		w.relativeLID(path.DGID, &path.DLID)
		o.Paths = append(o.Paths, path)
		return err
	case ib.AttributeMCMemberRecord:
		group, err := ib.ParseMCMemberRecord(record)
		w.relativeLimits(&group.MTU, &group.Rate)
		o.Groups = append(o.Groups, group)
		return err
	default:
		info, err := ib.ParseInformInfo(record)
		o.Subscriptions = append(o.Subscriptions, info)
		return err
	}
}

func TestBothFabricsGiveTheSameAnswers(t *testing.T) {
	simulate(t, func(s *simulation) {
		s.claimReports()
		s.bringUp(scriptPartitions)
		opensm := witness{newCaller(t, s.port()), map[ib.GID]hermon.PortInfo{}}
		software := witness{ports: map[ib.GID]hermon.PortInfo{}}
		fabric := fabrictest.Start(t, scriptPartitions)
		for _, h := range hosts {
			info, err := s.portInfo(h)
			check(t, err)
			port := fabric.Port(t, h.guid)
			opensm.ports[h.gid()], software.ports[h.gid()] = info, port.Info()
			if h == self {
				software.caller = newCaller(t, port)
			}
		}

		for _, step := range slices.Concat(pathSteps(), joinSteps(), creationSteps(), reportSteps()) {
			want, got := opensm.take(step), software.take(step)
			if want.Status != step.status {
				t.Errorf("%s: OpenSM says %v, the script %v", step.what, want.Status, step.status)
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("%s (-OpenSM +software):\n%s", step.what, diff)
			}
		}
	})
}
