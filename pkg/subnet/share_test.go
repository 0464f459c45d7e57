package subnet

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

func TestSuccessorGetsTheReports(t *testing.T) {
	old, broadcast, succeed := predecessor(t)
	n := succeed()
	n.Share(true)
	await := n.watch()
	if n.sa.channel.ReceivesReports() {
		t.Fatal("the predecessor had not claimed the Reports")
	}
	old.Abandon()
	check(t, old.Close())
	n.Share(false)
	eventually(t, "the successor has subscribed", func() bool {
		n.traps.mu.Lock()
		defer n.traps.mu.Unlock()
		return n.traps.epoch == n.epoch.Load()
	})
	n.peer().join(broadcast, 7, RoleFull).Leave()
	await(Notice{Kind: GroupCreated, MGID: mgidOf(broadcast, 7)})
	await(Notice{Kind: GroupDeleted, MGID: mgidOf(broadcast, 7)})
}

func TestNothingIsLeftUntilSharingEnds(t *testing.T) {
	old, broadcast, succeed := predecessor(t)
	failed := succeed()
	failed.Share(true)
	failed.join(broadcast, 2, RoleFull).Leave()
	failed.join(broadcast, 3, RoleFull)
	check(t, failed.Close())
	if deletes := failed.port.requests(ib.MethodDelete, ib.AttributeMCMemberRecord); len(deletes) > 0 {
		t.Fatalf("a successor that gave up sent %d Deletes", len(deletes))
	}
	old.Abandon()
	check(t, old.Close())

	brief := quick
	brief.grace = 50 * time.Millisecond
	n := startOn(t, old.fabric, newPort(t, old.fabric, guidA), brief, filepath.Dir(old.journal.dir))
	n.Share(true)
	time.Sleep(2 * brief.grace)
	n.join(broadcast, 4, RoleFull).Leave()
	n.awaitSettled()
	n.checkNoDelete(mgidOf(broadcast, 4))
	n.Share(false)
	eventually(t, "nothing is left", func() bool { return len(n.states()) == 0 })
}
