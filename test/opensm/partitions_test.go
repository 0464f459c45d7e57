//go:build opensm

package opensm

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/fabric/sm"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A model is the software manager with the simulation's ports.
type model struct {
	*sm.Manager
	tables map[host][]ib.PKey
}

func newModel(t *testing.T, conf string) *model {
	m := &model{Manager: sm.New(fabrictest.Partitions(t, conf)), tables: map[host][]ib.PKey{}}
	for i, h := range hosts {
		m.AddPort(sm.Port{GUID: h.guid, GID: h.gid(), LID: ib.LID(i + 1), MTU: ib.MTU2048, Rate: ib.Rate10Gbps})
	}
	return m
}

// expectSameTables leaves out the manager's host, which only OpenSM takes for SELF.
func (m *model) expectSameTables(s *simulation) {
	s.t.Helper()
	for _, h := range []host{self, peer, other} {
		m.tables[h] = m.PKeyTable(h.guid, m.tables[h])
		s.eventually(func() error {
			info, err := s.portInfo(h)
			if diff := cmp.Diff(info.PKeys, m.tables[h][:len(info.PKeys)]); err == nil && (diff != "" || len(info.PKeys) == 0) {
				err = fmt.Errorf("P_Key table of %s (-OpenSM +model):\n%s", h.name, diff)
			}
			return err
		})
	}
}

// visibleGroups asks for one MLID at a time, as ibsim cuts tables short.
func visibleGroups(t *testing.T, ask func(ib.MAD) ib.MAD) map[string]ib.MCMemberRecord {
	const mostGroups = 32
	groups := map[string]ib.MCMemberRecord{}
	for offset := range ib.LID(mostGroups) {
		answer := ask(memberMAD(ib.MethodGet, ib.MCMemberMLID, ib.MCMemberRecord{MLID: ib.FirstMulticastLID + offset}))
		if answer.Status == ib.StatusNoRecords {
			continue
		}
		check(t, answer.Status.Err())
		record, err := ib.ParseMCMemberRecord(answer.Data)
		check(t, err)
		record.MLID = 0 // OpenSM leaves a gap for a partition that turns out to be empty
		groups[record.MGID.String()] = record
	}
	return groups
}

func (m *model) expectSameGroups(t *testing.T, opensm *caller) {
	t.Helper()
	modelled := visibleGroups(t, func(request ib.MAD) ib.MAD {
		answer, err := ib.ParseMAD(m.Handle(self.guid, request.Marshal()))
		check(t, err)
		return answer
	})
	if diff := cmp.Diff(visibleGroups(t, opensm.ask), modelled); diff != "" || len(modelled) == 0 {
		t.Errorf("%d groups (-OpenSM +model):\n%s", len(modelled), diff)
	}
}

func TestFilesGiveTheSameTablesAndGroups(t *testing.T) {
	t.Parallel()
	files, err := filepath.Glob(filepath.Join(testdataDir(), "partitions", "*.conf"))
	if len(files) == 0 {
		t.Fatal("no partitions files", err)
	}
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			simulate(t, func(s *simulation) {
				conf, err := os.ReadFile(file)
				check(t, err)
				s.bringUp(string(conf))
				m := newModel(t, string(conf))
				m.expectSameTables(s)
				m.expectSameGroups(t, newCaller(t, s.port()))
			})
		})
	}
}

func TestRereadingMovesKeysTheSameWay(t *testing.T) {
	simulate(t, func(s *simulation) {
		const start = "a=0x10,ipoib:ALL=full; b=0x20,ipoib:ALL=full; c=0x30,ipoib:ALL=full;"
		opensm, m := s.bringUp(start), newModel(t, start)
		m.expectSameTables(s)
		c := newCaller(t, s.port())
		for _, conf := range []string{
			"a=0x10,ipoib:ALL=full; c=0x30,ipoib,mtu=3:ALL=limited;",               // a hole, and a group that keeps its MTU
			"a=0x10:ALL=full; d=0x05,ipoib:ALL=full;",                              // a new key fills no hole
			"a=0x10:ALL=full; d=0x05,ipoib:ALL=full; b=0x20,ipoib,mtu=3:ALL=full;", // an old one goes back to its own
			"a=0x10:ALL=full; d=0x05,indx0,ipoib:ALL=full; b=0x20,ipoib:ALL=full;", // the default key gives way
			"a=0x10:ALL=full; d=0x05,ipoib:ALL=full; b=0x20,ipoib:ALL=full;",       // and returns
		} {
			t.Log(conf)
			s.reread(opensm, conf)
			m.SetPartitions(fabrictest.Partitions(t, conf))
			m.expectSameTables(s)
		}
		m.expectSameGroups(t, c)
	})
}
