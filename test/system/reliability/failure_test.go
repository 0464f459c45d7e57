//go:build system

package reliability

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// A successor speaks version 1 of the handover, as written out here, so that a change
// which the release before would not understand fails.
type successor struct {
	*testing.T
	net.Conn
}

func (s successor) exchange(say, hear string) {
	s.Helper()
	if say != "" {
		_, err := s.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(say))), say...))
		scene.Must(s, err)
	}
	for {
		var length uint32
		scene.Must(s, binary.Read(s, binary.BigEndian, &length))
		text, err := io.ReadAll(io.LimitReader(s, int64(length)))
		scene.Must(s, err)
		if strings.Contains(string(text), fmt.Sprintf(`"step":%q`, hear)) {
			return
		}
	}
}

func TestTheOldAgentCarriesOn(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	a, b := scene.Pod(t, left, "a", red), scene.Pod(t, right, "b", red)
	traffic := startLoad(t, a, b)
	failures := 0
	carriesOn := func(after string, start time.Time) {
		t.Helper()
		failures++
		scene.Must(t, left.Agent.Await(func() error {
			if n := strings.Count(left.Agent.Log(), "carrying on"); n != failures {
				return fmt.Errorf("it has carried on %d times, not %d", n, failures)
			}
			return nil
		}))
		pause, lost := traffic.Since(t, start)
		t.Logf("after %s: a pause of %v, %d pings lost", after, pause.Round(time.Millisecond), lost)
		c := scene.Pod(t, left, "c", red)
		scene.Must(t, c.Ping(scene.Patient(t), b.IPv6(), 56))
		scene.Must(t, c.Delete())
	}

	start := time.Now()
	wrongCard, err := left.Lab.Start("an agent with another card", left.Command(left.Lab.Binary("ib-agent"),
		"run", "--run-dir", left.RunDir, "--fabric", left.Lab.Fabric.Dir, "--guid", "0x999"))
	scene.Must(t, err)
	if err := wrongCard.Wait(); err == nil || !strings.Contains(err.Error(), "no working card has the port") {
		t.Errorf("an agent that cannot reach the partition ended with %v", err)
	}
	carriesOn("a successor without the port", start)

	pause := fmt.Sprintf(`{"step":"pause","partition":{"guid":"%s","pkey":"%s"}}`, left.GUID, red)
	for _, end := range []string{"a death while calls are held", "a death while paused", "a hang while paused"} {
		start := time.Now()
		conn, err := net.Dial("unix", filepath.Join(left.RunDir, "next.sock"))
		scene.Must(t, err)
		scene.Must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
		s := successor{t, conn}
		s.exchange("", "greeting")
		s.exchange(`{"step":"request","version":1}`, "held")
		if strings.Contains(end, "paused") {
			s.exchange(pause, "paused")
		}
		if strings.Contains(end, "hang") {
			_, err = io.Copy(io.Discard, conn)
			scene.Must(t, err)
		}
		scene.Must(t, conn.Close())
		carriesOn(end, start)
	}
	upgrade(t, left)
	scene.Talk(t, a, b)
}

// The successor hangs with the records read, on a FIFO that comes last among them. If it
// woke, it would install source filters that lack the pods added since.
func TestASuccessorThatHungNeverWakes(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	a, b := scene.Pod(t, left, "a", red), scene.Pod(t, right, "b", red)
	trap := filepath.Join(api.RecordDir(left.RunDir), "~"+api.RecordSuffix)
	scene.Must(t, unix.Mkfifo(trap, 0o600))
	writer, err := os.OpenFile(trap, os.O_RDWR, 0)
	scene.Must(t, err)
	hung := launch(t, left, 0)
	scene.Must(t, left.Agent.AwaitLog("carrying on"))
	c := scene.Pod(t, left, "c", red)
	ping, start := scene.StartPing(t, c, a.IPv4(), time.Millisecond), time.Now()

	scene.Must(t, errors.Join(os.Remove(trap), writer.Close()))
	if hung.AwaitLog("Adopted") == nil {
		_, lost := ping.Since(t, start)
		t.Fatalf("the successor woke and adopted the pods that it knew, and a later one lost %d pings", lost)
	}
	scene.Talk(t, c, b)
	upgrade(t, left)
	scene.Talk(t, c, b)
}

// Wherever the blow falls, one of the two ends up serving.
func TestEitherAgentMayBeKilledMidway(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	a, b := scene.Pod(t, left, "a", red), scene.Pod(t, right, "b", red)
	traffic := startLoad(t, a, b)
	for _, moment := range []string{"Taking over", "Adopted"} {
		for _, killOld := range []bool{false, true} {
			start, victim := time.Now(), launch(t, left, 0)
			scene.Must(t, victim.AwaitLog(moment))
			if killOld {
				victim, left.Agent = left.Agent, victim
			}
			scene.Must(t, victim.Kill())
			scene.Must(t, left.Agent.Await(a.Attachments[0].Check))
			traffic.Since(t, start)
		}
	}
	scene.Talk(t, scene.Pod(t, left, "c", red), b)
}

// Left to the pods' own probes, this would take 5 s or more.
func TestAPeerThatWasCutOffLearnsOfAnUpgrade(t *testing.T) {
	t.Parallel()
	left, right := scene.TwoNodes(t, scene.Partitions)
	a, b := scene.Pod(t, left, "a", red, scene.Datagram.Key), scene.Pod(t, right, "b", red, scene.Datagram.Key)
	ping := scene.StartPing(t, a, b.IPv4(), time.Millisecond)
	within(t, 5*time.Second, func() time.Duration {
		scene.Must(t, right.SetLink(false))
		scene.Must(t, upgrade(t, left).Stop())
		scene.Must(t, right.SetLink(true))
		start := time.Now()
		return ping.AnswerAfter(t, start).Sub(start)
	})
}
