package soft_test

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

var broadcast = ib.BroadcastMGID(ib.DefaultPKey, ib.ScopeLink)

type saClient struct {
	*host
	hermon.SAChannel
	tid uint64
}

func (h *host) sa() *saClient { return &saClient{host: h, SAChannel: own(h, must(h.port.OpenSA()))} }

func (c *saClient) ask(mad ib.MAD, timeout time.Duration) error {
	c.tid++
	mad.TID = c.tid
	to := hermon.MADAddress{DLID: c.port.Info().SMLID, QPN: ib.ManagementQPN, QKey: ib.ManagementQKey}
	return c.Send(to, mad.Marshal(), timeout)
}

// call fails if an earlier request is answered.
func (c *saClient) call(mad ib.MAD) ib.MAD {
	c.Helper()
	check(c, c.ask(mad, deadline))
	answer := c.next()
	if uint32(answer.TID) != uint32(c.tid) || answer.TID>>32 == 0 || answer.Status != ib.StatusOK {
		c.Fatalf("request %d got TID %#x, status %v", c.tid, answer.TID, answer.Status)
	}
	return answer
}

func (c *saClient) next() ib.MAD {
	c.Helper()
	defer time.AfterFunc(deadline, func() { c.Close() }).Stop()
	mad, _, err := c.Receive()
	check(c, err)
	return must(ib.ParseMAD(mad))
}

// join joins a group, and creates it if need be.
func (c *saClient) join(mgid ib.GID) destination {
	c.Helper()
	record := ib.MCMemberRecord{MGID: mgid, PortGID: c.port.Info().GID, PKey: ib.DefaultPKey, QKey: ib.IPoIBQKey, JoinState: ib.JoinFull}
	answer := c.call(ib.MAD{Method: ib.MethodSet, Attribute: ib.AttributeMCMemberRecord, ComponentMask: 0x130c7, Data: record.Marshal()})
	return destination{hermon.Address{DLID: must(ib.ParseMCMemberRecord(answer.Data)).MLID, Global: true, DGID: mgid}, ib.MulticastQPN}
}

func (e *end) attach(group destination) *end {
	check(e, e.qp.Attach(group.DGID, group.DLID))
	e.Cleanup(func() { check(e, e.qp.Detach(group.DGID, group.DLID)) })
	return e
}

var classPortInfo = ib.MAD{Method: ib.MethodGet, Attribute: ib.AttributeClassPortInfo}

func TestMulticastFollowsMembership(t *testing.T) {
	f, hostA, hostB := twoHosts(t)
	sa := hostB.sa()
	group := sa.join(broadcast)
	listener := func(guid ib.GUID) *end { return newHost(t, f.Port(t, guid)).ud(ib.DefaultPKey).attach(group) }
	sender, member := hostA.ud(ib.DefaultPKey).attach(group), hostB.ud(ib.DefaultPKey).attach(group)
	besideSender, besideMember, outsider := listener(guidA), listener(guidB), listener(guidC)

	sender.send(group, "first")
	for _, e := range []*end{sender, besideSender, member, besideMember} {
		e.expect("first")
	}
	sender.reaches(outsider)

	check(t, f.RestartSM(fabric.Restart{Away: time.Hour}))
	sender.send(group, "while the manager is away")
	member.expect("while the manager is away")

	check(t, f.RestartSM(fabric.Restart{}))
	sender.send(group, "lost")
	sa.join(broadcast)
	sender.send(group, "rejoined")
	member.expect("rejoined")
}

func TestMembershipOutlivesItsProcess(t *testing.T) {
	f := fabrictest.Start(t, "")
	t.Run("join", func(t *testing.T) { newHost(t, f.Port(t, guidA)).sa().join(broadcast) })
	eventually(t, "the station has left", func() bool { return must(f.Status()).Port(guidA).Stations == 0 })
	if groups := must(f.Status()).Groups; len(groups) != 1 || groups[0].Members[guidA] != ib.JoinFull {
		t.Errorf("the groups are %+v", groups)
	}
	check(t, f.SetLink(guidA, false))
	for _, group := range must(f.Status()).Groups {
		if len(group.Members) > 0 {
			t.Errorf("with the link down, %s has members %v", group.MGID, group.Members)
		}
	}
}

func TestMADsThatGoUnanswered(t *testing.T) {
	f, a, _ := twoHosts(t)
	sa := a.sa()
	check(t, sa.ask(classPortInfo, time.Nanosecond))
	sa.call(classPortInfo)

	check(t, f.RestartSM(fabric.Restart{Silent: true, NewLID: true}))
	check(t, sa.ask(classPortInfo, deadline)) // to the old LID, which no event has corrected
	sa.tid--
	if err := sa.ask(classPortInfo, deadline); !errors.Is(err, unix.EINVAL) {
		t.Errorf("a second request with one TID: %v", err)
	}
	eventually(t, "the port shows the new manager", func() bool { return must(a.port.Refresh()).SMLID == must(f.Status()).SMLID })
	sa.call(classPortInfo)

	check(t, f.RestartSM(fabric.Restart{Away: time.Hour}))
	check(t, sa.ask(classPortInfo, deadline))
	check(t, sa.Close()) // waits for the switch, which has then seen the request
	if status := must(f.Status()); !status.SMAway || status.SARequests != 3 {
		t.Errorf("away %t, with %d requests", status.SMAway, status.SARequests)
	}
}

func TestPortWaitsForTheManager(t *testing.T) {
	f := fabrictest.Start(t, "")
	check(t, f.RestartSM(fabric.Restart{Away: time.Hour}))
	a := newHost(t, f.Port(t, guidA))
	if state := a.port.Info().State; state != hermon.PortInit {
		t.Errorf("the port is %s", state)
	}
	check(t, f.RestartSM(fabric.Restart{Away: time.Millisecond}))
	a.awaitEvent(hermon.EventPortActive)
}

func TestOneReceiverOfReports(t *testing.T) {
	f, a, b := twoHosts(t)
	beside := newHost(t, f.Port(t, guidA))
	first := a.sa()
	if !first.ReceivesReports() || a.sa().ReceivesReports() || beside.sa().ReceivesReports() {
		t.Fatal("the first channel alone should receive Reports")
	}
	check(t, first.Close())
	heir := beside.sa()
	info := ib.InformInfo{FirstLID: ib.AnyLID, Generic: true, Subscribe: true, Type: 0xffff, Trap: 66, QPN: ib.ManagementQPN, Producer: 0xffffff}
	heir.call(ib.MAD{Method: ib.MethodSet, Attribute: ib.AttributeInformInfo, Data: info.Marshal()})
	mgid := broadcast
	mgid[15] = 1
	b.sa().join(mgid)
	if report := heir.next(); report.Method != ib.MethodReport || must(ib.ParseNotice(report.Data)).GID != mgid {
		t.Errorf("received %+v", report)
	}
}

func TestLargeTableComesWhole(t *testing.T) {
	_, a, _ := twoHosts(t)
	sa := a.sa()
	const groups = 500
	for i := range groups {
		mgid := broadcast
		mgid[14], mgid[15] = byte(i>>8), byte(i)
		sa.join(mgid)
	}
	if got := len(sa.call(ib.MAD{Method: ib.MethodGetTable, Attribute: ib.AttributeMCMemberRecord}).Records()); got != groups+1 {
		t.Errorf("the table has %d records", got)
	}
}
