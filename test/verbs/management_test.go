//go:build verbs

package verbs

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/rdmacore"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// An saEnd is a management channel on a RoCE port. There is no SA to ask, but the
// kernel carries MADs between two such ends as it would on InfiniBand.
type saEnd struct {
	hermon.SAChannel
	address hermon.MADAddress
}

func openSA(t *testing.T, card hermon.DeviceName) saEnd {
	t.Helper()
	channel, err := rdmacore.OpenSA(card, 1)
	check(t, err)
	watchdog := time.AfterFunc(patience, func() { _ = channel.Close() })
	t.Cleanup(func() {
		watchdog.Stop()
		_ = channel.Close()
	})
	address := hermon.Address{Global: true, DGID: openPort(t, card).Info().GID, HopLimit: 1}
	return saEnd{channel, hermon.MADAddress{Address: address, QPN: ib.ManagementQPN, QKey: ib.ManagementQKey}}
}

func (e saEnd) receive(t *testing.T) (ib.MAD, hermon.MADAddress) {
	t.Helper()
	packet, from, err := e.Receive()
	check(t, err)
	mad, err := ib.ParseMAD(packet)
	check(t, err)
	return mad, from
}

func TestSAChannel(t *testing.T) {
	checkLeaks(t)
	a, b := openSA(t, "rxe0"), openSA(t, "rxe1")
	if late := openSA(t, "rxe1"); !b.ReceivesReports() || late.ReceivesReports() {
		t.Error("a port's Reports should go to its first channel alone")
	}

	// Nobody takes a GetTable, so the kernel hands it back as timed out.
	unanswered := ib.MAD{Method: ib.MethodGetTable, TID: 1, Attribute: ib.AttributePathRecord}
	check(t, a.Send(b.address, unanswered.Marshal(), time.Microsecond))
	time.Sleep(200 * time.Millisecond)

	report := ib.MAD{Method: ib.MethodReport, TID: 2, Attribute: ib.AttributeNotice, Data: []byte("notice")}
	check(t, a.Send(b.address, report.Marshal(), patience))
	got, from := b.receive(t)
	if got.Method != ib.MethodReport || !bytes.HasPrefix(got.Data, report.Data) || !from.Global || from.DGID != a.address.DGID || from.QPN != ib.ManagementQPN {
		t.Fatalf("got %+v from %+v", got, from)
	}

	got.Method = ib.MethodReportResponse
	check(t, b.Send(from, got.Marshal(), 0))
	if got, _ = a.receive(t); got.Method != ib.MethodReportResponse || uint32(got.TID) != 2 {
		t.Fatalf("got %s with TID %#x, want the answer to the Report", got.Method, got.TID)
	}

	// An RMPP transfer, as a Report: only an SA would hear a table's acknowledgements.
	table := ib.MAD{Method: ib.MethodGetTableResponse, TID: 3, Stride: 64, Data: bytes.Repeat([]byte("1234567"), 448)}
	packet := table.Marshal()
	const methodOffset = 3
	packet[methodOffset] = byte(ib.MethodReport)
	check(t, a.Send(b.address, packet, patience))
	if got, _ = b.receive(t); !bytes.Equal(got.Data, table.Data) {
		t.Fatalf("got %d bytes that are not the %d sent", len(got.Data), len(table.Data))
	}
}

func TestSAChannelClose(t *testing.T) {
	checkLeaks(t)
	if _, err := rdmacore.OpenSA("absent", 1); err == nil {
		t.Error("opened a card that does not exist")
	}
	end := openSA(t, "rxe0")
	if err := end.Send(end.address, []byte{1}, 0); !errors.Is(err, hermon.ErrInvalid) {
		t.Errorf("sending a stub: %v", err)
	}
	closed := make(chan error)
	time.AfterFunc(50*time.Millisecond, func() { closed <- end.Close() })
	if _, _, err := end.Receive(); !errors.Is(err, hermon.ErrClosed) {
		t.Errorf("receiving during Close: %v", err)
	}
	check(t, <-closed)
	if err := end.Close(); !errors.Is(err, hermon.ErrClosed) {
		t.Errorf("closing twice: %v", err)
	}
	if err := end.Send(end.address, make([]byte, ib.MADLen), 0); !errors.Is(err, hermon.ErrClosed) {
		t.Errorf("sending after Close: %v", err)
	}
}

// On RoCE v2 the kernel joins only IPv4 groups, in the UDP port space, and asks no
// SA. The calls and the events are those of InfiniBand.
var roceGroup = ib.GID(netip.MustParseAddr("::ffff:239.1.2.3").As16())

func openKernelGroups(t *testing.T, card hermon.DeviceName) (hermon.KernelGroups, hermon.KernelInterface) {
	t.Helper()
	groups, err := openPort(t, card).OpenKernelGroups()
	check(t, err)
	t.Cleanup(func() { check(t, groups.Close()) })
	link, err := net.InterfaceByName(linkOf(card))
	check(t, err)
	return groups, hermon.KernelInterface{Name: link.Name, Index: link.Index, Up: true}
}

// hostIsInGroup looks for roceGroup, as the kernel prints it.
func hostIsInGroup(t *testing.T) bool {
	t.Helper()
	table, err := os.ReadFile("/proc/net/igmp")
	check(t, err)
	return strings.Contains(string(table), "030201EF")
}

func isLost(membership hermon.KernelMembership) bool {
	select {
	case <-membership.Lost():
		return true
	default:
		return false
	}
}

func TestKernelGroups(t *testing.T) {
	groups, via := openKernelGroups(t, "rxe0")
	if found, err := groups.Interfaces(); len(found) != 0 || err != nil {
		t.Errorf("found IPoIB interfaces %+v, error %v", found, err)
	}
	join := func(sendOnly bool) hermon.KernelMembership {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		membership, err := groups.Join(ctx, via, roceGroup, sendOnly)
		check(t, err)
		if address, _ := membership.Group(); !address.Global || address.DGID != roceGroup || isLost(membership) {
			t.Fatalf("joined %+v, lost %t", address, isLost(membership))
		}
		return membership
	}
	sender := join(true)
	if hostIsInGroup(t) {
		t.Error("a send-only member listens")
	}
	first, second := join(false), join(false)
	check(t, errors.Join(first.Leave(), first.Leave()))
	if !hostIsInGroup(t) {
		t.Error("one member's leaving ended the other's membership")
	}
	check(t, groups.Close())
	if hostIsInGroup(t) || !isLost(second) || !isLost(sender) || isLost(first) {
		t.Error("Close should end the memberships that remain")
	}
	check(t, second.Leave())
}

func TestKernelGroupsRefusals(t *testing.T) {
	groups, via := openKernelGroups(t, "rxe0")
	// ENOTSUPP comes from the RoCE branch of the kernel's join, so the library and
	// the kernel have both accepted the bind and the AF_IB address.
	if _, err := groups.Join(t.Context(), via, ib.BroadcastMGID(ib.DefaultPKey, ib.ScopeLink), false); err == nil || !strings.Contains(err.Error(), "errno 524") {
		t.Errorf("joining an MGID: %v", err)
	}
	if _, err := groups.Join(t.Context(), hermon.KernelInterface{Name: "gone", Index: 9999}, roceGroup, false); err == nil {
		t.Error("joined through an interface that does not exist")
	}

	const node = "/dev/infiniband/rdma_cm"
	check(t, os.Rename(node, node+".hidden"))
	groups, _ = openKernelGroups(t, "rxe0")
	_, err := groups.Join(t.Context(), via, roceGroup, false)
	check(t, os.Rename(node+".hidden", node))
	if !errors.Is(err, hermon.ErrNoRDMACM) {
		t.Errorf("joining without rdma_cm: %v", err)
	}
	_, err = groups.Join(t.Context(), via, roceGroup, false)
	check(t, err)
}

// librdmacm keeps a card open until the process ends, and Soft-RoCE's removal waits
// for that. So the member is a process of its own.
func TestKernelMembershipIsLostWithItsCard(t *testing.T) {
	const isMember = "IB_CNI_TEST_MEMBER"
	if os.Getenv(isMember) == "" {
		spareCards(t, "lost0", "lost1")
		check(t, command("env", isMember+"=1", os.Args[0], "-test.run=^"+t.Name()+"$"))
		return
	}
	groups, via := openKernelGroups(t, "lost0")
	membership, err := groups.Join(t.Context(), via, roceGroup, true)
	check(t, err)
	check(t, exec.Command("rdma", "link", "delete", "lost0").Start())
	eventually(t, "the membership to be lost", func() bool { return isLost(membership) })
	check(t, membership.Leave())
}
