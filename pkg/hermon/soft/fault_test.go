package soft_test

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func TestCardWaitsForItsSwitch(t *testing.T) {
	dir := filepath.Join(t.TempDir(), strings.Repeat("long", 40))
	early := newHost(t, fabrictest.OpenPort(t, dir, guidA))
	if state := early.port.Info().State; state != hermon.PortDown {
		t.Fatalf("the port is %s without a switch", state)
	}
	a := early.ud(ib.DefaultPKey)
	f := fabrictest.StartWith(t, fabric.Config{Dir: dir})
	a.awaitEvent(hermon.EventPortActive)
	newHost(t, f.Port(t, guidB)).ud(ib.DefaultPKey).reaches(a)
}

func TestSwitchRestart(t *testing.T) {
	f, hostA, hostB := twoHosts(t)
	check(t, f.ChangeLID(guidB))
	hostB.awaitEvent(hermon.EventLIDChanged)
	a, b := hostA.newQP(hermon.RC), hostB.newQP(hermon.RC)
	for _, pair := range [][2]*end{{a, b}, {b, a}} {
		attr := pair[0].attr(ib.DefaultPKey)
		attr.Route, attr.RemoteQPN, attr.AckTimeout = pair[0].port.Route(pair[1].address().Address), pair[1].qp.Number(), 18
		check(t, pair[0].qp.Advance(attr))
	}
	a.reaches(b.stock())

	check(t, f.Close())
	a.awaitEvent(hermon.EventPortDown)
	a.post(destination{}, "across the restart")
	f.Restart(t)
	a.awaitEvent(hermon.EventReregister)
	b.expect("across the restart")
	a.awaitSend(hermon.StatusSuccess)
}

func TestPortFaults(t *testing.T) {
	f, hostA, hostB := twoHosts(t)
	a, b := hostA.ud(ib.DefaultPKey), hostB.ud(ib.DefaultPKey)

	check(t, f.SetLink(guidB, false))
	b.awaitEvent(hermon.EventPortDown)
	a.send(b.address(), "lost")
	b.send(a.address(), "lost")
	check(t, f.SetLink(guidB, true))
	b.awaitEvent(hermon.EventPortActive)
	a.reaches(b)
	b.reaches(a)

	stale := b.address()
	check(t, f.ChangeLID(guidB))
	b.awaitEvent(hermon.EventLIDChanged)
	a.send(stale, "lost")
	a.reaches(b)

	const prefix = 0xfec0000000000001
	global := b.address()
	global.Global, global.DGID = true, b.port.Info().GID
	check(t, f.SetSubnetPrefix(prefix))
	a.awaitEvent(hermon.EventGIDChanged)
	b.awaitEvent(hermon.EventGIDChanged)
	a.send(global, "lost")
	global.DGID = ib.NewGID(prefix, guidB)
	a.send(global, "global")
	if payload, c := b.receive(); payload != "global" || !c.HasGRH || ib.SourceGID(b.slot(c.ID)) != ib.NewGID(prefix, guidA) {
		t.Errorf("received %q, %+v, from %s", payload, c, ib.SourceGID(b.slot(c.ID)))
	}
}

func TestQueuePairFaults(t *testing.T) {
	f, hostA, hostB := twoHosts(t)
	a, b := hostA.ud(ib.DefaultPKey), hostB.ud(ib.DefaultPKey)

	check(t, f.FailSends(guidA))
	check(t, f.RestartSM(fabric.Restart{})) // its event follows the fault, which has none
	a.awaitEvent(hermon.EventReregister)
	a.post(b.address(), "fails")
	a.awaitSend(hermon.StatusLocalOperation)
	if state := must(a.qp.Query()).State; state != hermon.StateSQE {
		t.Fatalf("the queue pair is in %s", state)
	}
	b.reaches(a)
	check(t, a.qp.Modify(hermon.QPAttr{State: hermon.StateRTS}, 0))
	a.reaches(b)

	check(t, f.FailQPs(guidA))
	a.awaitEvent(hermon.EventQPFailed)
	for range depth {
		if c := a.await(a.receiveCQ); c.Status != hermon.StatusFlushed {
			t.Fatalf("a receive ended with %q", c.Status)
		}
	}
}

func TestFatalError(t *testing.T) {
	f, hostA, hostB := twoHosts(t)
	a, b := hostA.ud(ib.DefaultPKey), hostB.ud(ib.DefaultPKey)
	a.reaches(b)
	sa := own(t, must(a.port.OpenSA()))
	check(t, a.receiveCQ.Arm())

	check(t, f.FailDevice(guidA))
	a.awaitEvent(hermon.EventDeviceFatal)
	if !isReadable(a.channel.FD(), deadline) {
		t.Error("the sleeper was not woken")
	}
	_, pollErr := a.receiveCQ.Poll(nil)
	_, postErr := a.qp.PostReceive(nil)
	_, allocErr := a.pd.AllocMR(1)
	_, _, receiveErr := sa.Receive()
	for i, err := range []error{pollErr, postErr, allocErr, receiveErr, a.channel.Drain()} {
		if !errors.Is(err, unix.EIO) {
			t.Errorf("call %d on the failed card: %v", i, err)
		}
	}
	newHost(t, f.Port(t, guidA)).ud(ib.DefaultPKey).reaches(b)
}

func TestUnplug(t *testing.T) {
	f, a, _ := twoHosts(t)
	provider := soft.New(f.Dir, guidA, guidB)
	check(t, f.Unplug(guidA))
	a.awaitEvent(hermon.EventDeviceFatal)
	if _, err := provider.Open("soft0"); !errors.Is(err, unix.ENODEV) {
		t.Errorf("opening the unplugged card: %v", err)
	}
	if names := must(provider.Devices()); len(names) != 1 || names[0] != "soft1" {
		t.Errorf("the cards are %v", names)
	}
	check(t, f.Replug(guidA))
	if info := f.Port(t, guidA).Info(); info.State != hermon.PortActive || info.LID != a.port.Info().LID {
		t.Errorf("the port came back %s with LID %#x", info.State, info.LID)
	}
}

func TestPortTakesFourteenProcesses(t *testing.T) {
	f := fabrictest.Start(t, "")
	for range 14 {
		f.Port(t, guidA)
	}
	if _, err := soft.New(f.Dir, guidA).Open("soft0"); err == nil || !strings.Contains(err.Error(), "open 14 times already") {
		t.Errorf("the fifteenth opening: %v", err)
	}
}

func TestMemlockLimit(t *testing.T) {
	pd := own(t, must(fabrictest.Start(t, "").Port(t, guidA).Device().AllocPD()))
	runtime.LockOSThread() // for good: the thread ends with the test, and so does its loss of the capability
	header, capabilities := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	check(t, unix.Capget(&header, &capabilities[0]))
	capabilities[0].Effective &^= 1 << unix.CAP_IPC_LOCK
	check(t, unix.Capset(&header, &capabilities[0]))
	var limit unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit))
	check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: limit.Max}))
	defer func() { check(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)) }()

	first := must(pd.AllocMR(48 << 10))
	first.Bytes()[0] = 1
	if _, err := pd.AllocMR(48 << 10); !errors.Is(err, hermon.ErrMemlock) {
		t.Errorf("a region beyond the limit: %v", err)
	}
	if _, err := pd.CreateSRQ(1024); !errors.Is(err, hermon.ErrMemlock) {
		t.Errorf("a queue beyond the limit: %v", err)
	}
	check(t, first.Close())
	if second := own(t, must(pd.AllocMR(48<<10))); second.Bytes()[0] != 0 {
		t.Error("a new region shows what the last one held")
	}
}

func TestNothingIsLeftOpen(t *testing.T) {
	held := func() (files, mappings int) {
		return len(must(os.ReadDir("/proc/self/fd"))), strings.Count(string(must(os.ReadFile("/proc/self/maps"))), "memfd:")
	}
	use := func(t *testing.T) {
		f, hostA, hostB := twoHosts(t)
		a, b := hostA.ud(ib.DefaultPKey), hostB.ud(ib.DefaultPKey)
		a.reaches(b)
		b.reaches(b)
		own(t, must(a.port.OpenSA()))
		f.Restart(t)
	}
	t.Run("warm up", use)
	files, _ := held()
	t.Run("again", use)
	if filesAfter, mappings := held(); filesAfter != files || mappings != 0 {
		t.Errorf("%d descriptors and %d mappings are left", filesAfter-files, mappings)
	}
}
