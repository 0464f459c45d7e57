package soft_test

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// peerVariable makes the test binary a peer, and tells it the fabric and whom to connect to.
const peerVariable = "SOFT_TEST_PEER"

// A process echoes what it receives on port C, by datagram or over its connection.
type process struct {
	*exec.Cmd
	ud destination
	rc *end // our end
}

// echoIfPeer never returns in a process that startProcess started.
func echoIfPeer(t *testing.T) {
	setting := os.Getenv(peerVariable)
	if setting == "" {
		return
	}
	var dir string
	var parent destination
	must(fmt.Sscanf(setting, "%q %d %d", &dir, &parent.DLID, &parent.QPN))
	port := fabrictest.OpenPort(t, dir, guidC)
	ud, rc := newHost(t, port).ud(ib.DefaultPKey), newHost(t, port).newQP(hermon.RC).connect(ib.DefaultPKey, parent)
	fmt.Printf("%d %d %d\n", port.Info().LID, ud.qp.Number(), rc.qp.Number())
	echo := func(e *end) {
		for {
			payload, from := e.receive()
			e.send(destination{hermon.Address{DLID: from.SourceLID}, from.SourceQPN}, payload)
		}
	}
	go echo(rc)
	echo(ud)
}

func startProcess(t *testing.T, f *fabrictest.Fabric, local *host) *process {
	p := &process{Cmd: exec.Command(must(os.Executable()), "-test.run=^"+t.Name()+"$"), rc: local.newQP(hermon.RC)}
	p.Env = append(os.Environ(), fmt.Sprintf("%s=%q %d %d", peerVariable, f.Dir, local.port.Info().LID, p.rc.qp.Number()))
	out := must(p.StdoutPipe())
	check(t, p.Start())
	t.Cleanup(p.kill)
	var rc ib.QPN
	must(fmt.Fscanf(bufio.NewReader(out), "%d %d %d\n", &p.ud.DLID, &p.ud.QPN, &rc))
	p.rc.connect(ib.DefaultPKey, destination{p.ud.Address, rc})
	return p
}

func (p *process) kill() {
	_ = p.Process.Kill() // it may be dead already
	_ = p.Wait()
}

func (p *process) stop(t *testing.T) {
	check(t, p.Process.Signal(unix.SIGSTOP))
	check(t, unix.Waitid(unix.P_PID, p.Process.Pid, nil, unix.WSTOPPED, nil))
}

func (e *end) isEchoedBy(peer destination) {
	e.Helper()
	e.send(peer, "echo")
	e.expect("echo")
}

func TestStoppedPeerStallsNobodyAndLosesNothing(t *testing.T) {
	echoIfPeer(t)
	f, hostA, hostB := twoHosts(t)
	peer := startProcess(t, f, hostB)
	a, bystander := hostA.ud(ib.DefaultPKey), newHost(t, hostB.port).ud(ib.DefaultPKey)
	a.isEchoedBy(peer.ud)
	peer.stop(t)

	// Each send completes, and then its buffer is used again for another.
	const count = 1000
	for i := range count {
		a.send(peer.ud, fmt.Sprint(i))
	}
	awaitDrops(t, f, guidA, "peer_stalled", count/3)
	a.reaches(bystander)
	peer.rc.post(destination{}, "unanswered")
	peer.rc.awaitSend(hermon.StatusRetryExceeded)

	check(t, peer.Process.Signal(unix.SIGCONT))
	for i := range depth {
		a.expect(fmt.Sprint(i))
	}
}

func TestWithdrawnBufferIsNeverDelivered(t *testing.T) {
	echoIfPeer(t)
	f, _, hostB := twoHosts(t)
	peer := startProcess(t, f, hostB)
	peer.rc.isEchoedBy(destination{})
	peer.stop(t)
	peer.rc.post(destination{}, "withdrawn")
	check(t, peer.rc.qp.Modify(hermon.QPAttr{State: hermon.StateError}, 0))
	check(t, peer.Process.Signal(unix.SIGCONT))
	// This follows the withdrawn packet on the link from B.
	newHost(t, hostB.port).ud(ib.DefaultPKey).isEchoedBy(peer.ud)
	var got uint64
	eventually(t, "the peer has counted what it echoed", func() bool {
		got = must(f.Status()).Port(guidC).Counters.ReceivedPackets
		return got >= 2
	})
	if got != 2 {
		t.Errorf("the peer received %d packets, want only the 2 that it echoed", got)
	}
}

func TestKilledPeerWedgesNobody(t *testing.T) {
	echoIfPeer(t)
	f, hostA, hostB := twoHosts(t)
	a := hostA.ud(ib.DefaultPKey)
	peer := startProcess(t, f, hostB)
	a.isEchoedBy(peer.ud)
	peer.stop(t)
	for range depth {
		a.post(peer.ud, strings.Repeat("x", 4096))
	}
	peer.rc.post(destination{}, "unanswered")
	peer.kill()
	for range depth {
		a.awaitSend(hermon.StatusSuccess)
	}
	peer.rc.awaitSend(hermon.StatusRetryExceeded)

	next := startProcess(t, f, newHost(t, hostB.port))
	if next.ud.DLID != peer.ud.DLID || next.ud.QPN == peer.ud.QPN {
		t.Errorf("the next process is at %+v and the last was at %+v: want the same LID and another QPN", next.ud, peer.ud)
	}
	a.send(peer.ud, "stale")
	a.isEchoedBy(next.ud)
	next.rc.isEchoedBy(destination{})
}
