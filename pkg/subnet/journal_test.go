package subnet

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// predecessor returns a node with three groups, and a way to start its successor.
func predecessor(t *testing.T) (old *node, broadcast Group, succeed func() *node) {
	f, dir := fabrictest.Start(t, partitions), t.TempDir()
	old = startOn(t, f, newPort(t, f, guidA), unguarded, dir)
	check(t, old.subscribe(t.Context()))
	_, broadcast = old.broadcast(storage)
	old.join(broadcast, 1, RoleFull)
	old.join(broadcast, 1, RoleSendOnly)
	old.join(broadcast, 2, RoleFull)
	return old, broadcast, func() *node { return startOn(t, f, newPort(t, f, guidA), quick, dir) }
}

func TestCloseLeavesEverything(t *testing.T) {
	n, broadcast, _ := predecessor(t)
	check(t, n.Close())
	if len(n.states()) != 0 || len(n.journal.entries()) != 0 || n.mlid(mgidOf(broadcast, 1)) != 0 {
		t.Errorf("left %v, and %v in the journal", n.states(), n.journal.entries())
	}
	subscribed := map[ib.Trap]bool{}
	for _, request := range n.port.requests(ib.MethodSet, ib.AttributeInformInfo) {
		info := must(ib.ParseInformInfo(request.Data))
		subscribed[info.Trap] = info.Subscribe
	}
	if len(subscribed) != 2 || subscribed[ib.TrapGroupCreated] || subscribed[ib.TrapGroupDeleted] {
		t.Errorf("subscriptions: %v", subscribed)
	}
}

func TestKilledPredecessor(t *testing.T) {
	old, broadcast, succeed := predecessor(t)
	old.port.setFault(loseAll) // as good as dead
	check(t, old.Close())

	n := succeed()
	n.broadcast(storage)
	claimed := n.join(broadcast, 2, RoleFull)
	n.awaitState(mgidOf(broadcast, 1), ib.JoinFull|ib.JoinSendOnlyFull)
	n.adoptJournal()
	eventually(t, "the unclaimed group is gone", func() bool { return n.mlid(mgidOf(broadcast, 1)) == 0 })
	n.awaitHeld(claimed, ViaMAD)
	n.checkNoDelete(mgidOf(broadcast, 2))
}

func TestIdleSuccessorCleansUp(t *testing.T) {
	old, _, _ := predecessor(t)
	old.Abandon()
	check(t, old.Close())
	check(t, os.WriteFile(filepath.Join(old.journal.dir, "stray"), nil, 0o600))
	brief := quick
	brief.grace = time.Millisecond
	n := startOn(t, old.fabric, newPort(t, old.fabric, guidA), brief, filepath.Dir(old.journal.dir))
	eventually(t, "nothing is left", func() bool { return len(n.states()) == 0 && len(n.journal.entries()) == 0 })
}

func TestShortLivedSuccessorCleansUp(t *testing.T) {
	old, _, succeed := predecessor(t)
	old.Abandon()
	check(t, old.Close())
	n := succeed()
	check(t, n.Close())
	if len(n.states()) != 0 || len(n.journal.entries()) != 0 {
		t.Errorf("left %v, and %v in the journal", n.states(), n.journal.entries())
	}
}

func TestAbandon(t *testing.T) {
	old, broadcast, succeed := predecessor(t)
	n := succeed()
	old.join(broadcast, 3, RoleFull) // after the successor has started
	before := len(old.states())
	old.Abandon()
	check(t, old.Close())
	if deletes := old.port.requests(ib.MethodDelete, ib.AttributeMCMemberRecord); len(deletes) != 0 || len(old.states()) != before {
		t.Fatalf("sent %d Deletes, and left %v", len(deletes), old.states())
	}
	n.adoptJournal()
	eventually(t, "nothing is left", func() bool { return len(n.states()) == 0 })
}

func TestUnusableJournalDir(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(file, nil, 0o600))
	_, err := Open(fabrictest.Start(t, "").Port(t, guidA), Config{JournalDir: file})
	checkError(t, err, nil, "run directory")
}

func FuzzParseEntry(f *testing.F) {
	f.Add(canaryEntry.name())
	f.Add("ff-8001-3")
	f.Fuzz(func(t *testing.T, name string) {
		e, valid := parseEntry(name)
		if valid && (e.name() != name || !e.mgid.IsMulticast()) || !valid && name == canaryEntry.name() {
			t.Errorf("%q gave %+v, %t", name, e, valid)
		}
	})
}
