package subnet

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func startBesideKernel(t *testing.T, timing timing, interfaces ...hermon.KernelInterface) (*node, *fakeKernel) {
	f := fabrictest.Start(t, partitions)
	port := newPort(t, f, guidA)
	port.kernel = newKernel(t, port.Port, interfaces...)
	return startOn(t, f, port, timing, t.TempDir()), port.kernel
}

func (n *node) checkNoDelete(mgid ib.GID) {
	n.t.Helper()
	if deletes := n.port.about(ib.MethodDelete, mgid); len(deletes) > 0 {
		n.t.Fatalf("sent %d Deletes for %s", len(deletes), mgid)
	}
}

func TestHostKeepsWhatWeLeave(t *testing.T) {
	n, kernel := startBesideKernel(t, quick, interfaceUp)
	m, broadcast := n.broadcast(storage)
	kernel.hostJoin(broadcast.MGID, false)
	n.awaitHeld(m, ViaRDMACM)
	n.awaitHeld(n.join(broadcast, 1, RoleFull), ViaRDMACM)
	other, _ := n.broadcast(bare)
	n.awaitHeld(other, ViaMAD)

	check(t, n.Close())
	if states := n.states(); len(states) != 1 || states[broadcast.MGID] != ib.JoinFull {
		t.Errorf("left %v, want only the host's broadcast membership", states)
	}
	n.checkNoDelete(broadcast.MGID)
	n.checkNoDelete(mgidOf(broadcast, 1))
}

func TestWeKeepWhatTheHostLeaves(t *testing.T) {
	n, kernel := startBesideKernel(t, unguarded, interfaceUp)
	_, broadcast := n.broadcast(storage)
	mgid := groupOf(n.join(broadcast, 1, RoleFull)).MGID
	check(t, kernel.hostJoin(mgid, true).Leave())
	check(t, kernel.hostJoin(mgid, false).Leave())
	if state := n.states()[mgid]; state != ib.JoinFull {
		t.Errorf("the port is a %s member", state)
	}
}

func TestChangeOver(t *testing.T) {
	n, kernel := startBesideKernel(t, quick)
	_, broadcast := n.broadcast(storage)
	full, sender := n.join(broadcast, 1, RoleFull), n.join(broadcast, 1, RoleSendOnly)
	mgid := mgidOf(broadcast, 1)
	for _, step := range []struct {
		interfaces []hermon.KernelInterface
		via        Via
	}{
		{[]hermon.KernelInterface{interfaceUp}, ViaRDMACM},
		{[]hermon.KernelInterface{interfaceDown}, ViaMAD},
		{[]hermon.KernelInterface{interfaceDown, interfaceUp}, ViaRDMACM},
		{nil, ViaMAD},
	} {
		kernel.setInterfaces(step.interfaces...)
		n.awaitHeld(full, step.via)
		n.awaitHeld(sender, step.via)
		n.awaitState(mgid, ib.JoinFull|ib.JoinSendOnlyFull)
	}
	n.checkNoDelete(mgid)
	full.Leave()
	sender.Leave()
	n.awaitState(mgid, 0)
}

func TestSenderOutlivesFullMemberThroughTheKernel(t *testing.T) {
	n, _ := startBesideKernel(t, unguarded, interfaceUp)
	_, broadcast := n.broadcast(storage)
	full, sender := n.join(broadcast, 1, RoleFull), n.join(broadcast, 1, RoleSendOnly)
	full.Leave()
	n.awaitState(mgidOf(broadcast, 1), ib.JoinSendOnlyFull)
	n.awaitHeld(sender, ViaRDMACM)
	sender.Leave()
	eventually(t, "the MLID is free", func() bool { return n.mlid(mgidOf(broadcast, 1)) == 0 })
}

func TestInterfaceThatCameSinceTheLastLook(t *testing.T) {
	n, kernel := startBesideKernel(t, unguarded)
	m, broadcast := n.broadcast(storage)
	ours := n.join(broadcast, 1, RoleFull)
	kernel.setInterfaces(interfaceUp)
	kernel.hostJoin(broadcast.MGID, false)
	m.Leave()
	ours.Leave()
	n.awaitState(mgidOf(broadcast, 1), 0)
	n.awaitSettled()
	n.checkNoDelete(broadcast.MGID)
	n.checkNoDelete(mgidOf(broadcast, 1))
	n.awaitState(broadcast.MGID, ib.JoinFull)
}

func TestDeleteWaits(t *testing.T) {
	for name, hinder := range map[string]func(*fakeKernel){
		"for an interface that is down": func(k *fakeKernel) { k.interfaces = []hermon.KernelInterface{interfaceDown} },
		"for a listing that works":      func(k *fakeKernel) { k.listErr = errors.New("unreadable") },
	} {
		t.Run(name, func(t *testing.T) {
			n, kernel := startBesideKernel(t, quick)
			m, broadcast := n.broadcast(storage)
			kernel.change(func() { hinder(kernel) })
			m.Leave()
			n.awaitState(CanaryMGID, 0)
			n.checkNoDelete(broadcast.MGID)
			kernel.change(func() { kernel.interfaces, kernel.listErr = nil, nil })
			n.awaitState(broadcast.MGID, 0)
		})
	}
}

func TestSolicitedNodeGroupsAreLeftBesideAnUnusedInterface(t *testing.T) {
	off := hermon.KernelInterface{Name: "ib0", Index: 3, PKey: storage, Off: true}
	n, kernel := startBesideKernel(t, quick, off, interfaceDown)
	m, broadcast := n.broadcast(storage)
	mgid := ib.IPMulticastMGID(broadcast.MGID, netip.MustParseAddr("ff02::1:ff12:3456"))
	must(n.Join(t.Context(), broadcast, mgid, RoleFull, nil)).Leave()
	m.Leave()
	n.awaitState(CanaryMGID, 0)
	n.checkNoDelete(mgid) // the other interface may get its carrier at any moment

	kernel.setInterfaces(off)
	n.awaitState(mgid, 0)
	n.checkNoDelete(broadcast.MGID)
}

func TestWithoutRDMACM(t *testing.T) {
	n, kernel := startBesideKernel(t, quick, interfaceUp)
	kernel.change(func() { kernel.joinErr = hermon.ErrNoRDMACM })
	_, broadcast := n.broadcast(storage)
	m, mgid := n.join(broadcast, 1, RoleFull), mgidOf(broadcast, 1)
	for range 3 {
		check(t, kernel.hostJoin(mgid, false).Leave()) // takes our state along
		n.awaitHeld(m, ViaMAD)
	}
	check(t, n.Close())
	n.checkNoDelete(mgid)
	warnings := 0
	for _, entry := range n.logs.AllEntries() {
		if strings.Contains(entry.Message, "never left") {
			warnings++
		}
	}
	if warnings != 1 {
		t.Errorf("warned %d times", warnings)
	}
}

func TestListenerBesideKernel(t *testing.T) {
	n, kernel := startBesideKernel(t, quick)
	_, broadcast := n.broadcast(storage)
	n.peer().join(broadcast, 1, RoleFull)
	listener := n.join(broadcast, 1, RoleListener)
	kernel.setInterfaces(interfaceDown)
	if _, err := n.Join(t.Context(), broadcast, mgidOf(broadcast, 2), RoleListener, nil); !errors.Is(err, ErrUnsafe) {
		t.Errorf("got %v, want ErrUnsafe", err)
	}
	eventually(t, "the listener is suspended", func() bool { return !isHeld(listener) })
	kernel.setInterfaces()
	n.awaitHeld(listener, ViaMAD)
}

func TestLostKernelMembership(t *testing.T) {
	n, kernel := startBesideKernel(t, unguarded, interfaceUp)
	m, _ := n.broadcast(storage)
	n.awaitSettled()
	check(t, n.fabric.RestartSM(fabric.Restart{Silent: true}))
	kernel.void()
	n.awaitHeld(m, ViaRDMACM)
}

func TestSilentRestartBesideKernel(t *testing.T) {
	n, kernel := startBesideKernel(t, quick, interfaceUp)
	_, broadcast := n.broadcast(storage)
	m := n.join(broadcast, 1, RoleFull)
	n.port.setFault(loseAll)
	check(t, n.fabric.RestartSM(fabric.Restart{Silent: true}))
	// The port is back in the broadcast group before we look, and another group
	// has the MLID that the kernel still believes in.
	must(kernel.sa.set(t.Context(), joinMask, broadcast, ib.JoinFull))
	peer := n.peer()
	peer.join(broadcast, 2, RoleFull)
	n.port.setFault(nil)
	n.awaitHeld(m, ViaRDMACM)
}
