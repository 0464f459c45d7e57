package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

func (n *fakeNode) Hold(context.Context) ([]partition.Legacy, error) {
	return []partition.Legacy{{Key: testKey}}, nil
}
func (n *fakeNode) Prepare(context.Context, []partition.Legacy) error { return nil }
func (n *fakeNode) Pause(partition.Key)                               {}
func (n *fakeNode) Resume(partition.Key) error                        { return nil }
func (n *fakeNode) Expect()                                           {}
func (n *fakeNode) Abandon()                                          {}
func (n *fakeNode) AwaitInstances()                                   {}
func (n *fakeNode) Recover() error                                    { return nil }
func (n *fakeNode) Proceed()                                          {}

func (h *harness) upgrade() {
	h.Helper()
	old := h.agent
	var err error
	h.agent, err = h.newAgent()
	h.must(err)
	<-old.Done()
	old.office.handing.Lock()
	defer old.office.handing.Unlock()
	h.must(h.agent.office.lock.share()) // in one process, the old agent's Close has undone it
	h.Cleanup(func() { h.must(old.Close()) })
}

func TestNoCallIsLostInAHandover(t *testing.T) {
	h := newHarness(t)
	ctx, stop := context.WithCancel(t.Context())
	var callers errgroup.Group
	for range 4 {
		callers.Go(func() (err error) {
			for err == nil && ctx.Err() == nil {
				_, err = h.Call(api.Request{Verb: api.Report}, nil)
			}
			return err
		})
	}
	for i := range 5 {
		h.add(fmt.Sprint(i), smallRange)
		h.upgrade()
	}
	stop()
	h.must(callers.Wait())
	h.want(len(h.agent.Report().Pods), "5")
}

func TestSparesOutliveAHandover(t *testing.T) {
	const wideRange = `"ranges":["10.0.0.0/24"]`
	h := newHarness(t)
	h.add("a", wideRange)
	site, _ := h.agent.site(testKey)
	site.book.probes.Wait()
	h.set(func() { h.probeGate = make(chan struct{}) }) // no probe ends from now on
	h.upgrade()
	h.add("b", wideRange)
}

func TestAgentCarriesOnWhereverItsSuccessorGivesUp(t *testing.T) {
	h := newHarness(t)
	script := []remark{{Step: stepRequest, Version: parleyVersion}, {Step: stepPause, Partition: testKey}, {Step: "unheard of"}}
	for steps := range len(script) + 1 {
		other, _, err := greet(h.runDir, time.Minute)
		h.must(err)
		for i, r := range script[:steps] {
			h.must(other.say(r))
			if i == 0 {
				_, _, err = hearLegacies(other)
				h.must(err)
			}
		}
		h.must(other.Close())
		h.add(fmt.Sprint(steps), smallRange)
	}
	h.upgrade()
}

func TestRefusedSuccessorNamesOnlyTheCause(t *testing.T) {
	h := newHarness(t)
	h.must(h.agent.finishHandover())
	if _, err := h.newAgent(); !errors.Is(err, errInterrupted) || errors.Is(err, unix.EINVAL) {
		t.Errorf("asking an agent that is closing gave %v", err)
	}
}

func TestWhoMayTakeOver(t *testing.T) {
	for _, c := range []struct {
		own, serving uint64
		stoodBy, may bool
	}{{2, 1, false, true}, {2, 1, true, true}, {1, 1, false, true}, {1, 1, true, false}, {1, 2, false, false}} {
		if (Config{Generation: c.own, stoodBy: c.stoodBy}).outranks(c.serving) != c.may {
			t.Errorf("wrong for %+v", c)
		}
	}
	h := newHarness(t)
	err := h.agent.request(parley{}, remark{Version: parleyVersion + 2, OldestVersion: parleyVersion + 1})
	h.wantError(err, 0, "go through the releases between")
	if err := h.agent.request(parley{}, remark{Generation: 1}); !errors.Is(err, errOutranked) {
		t.Errorf("asking a newer agent gave %v", err)
	}
}

func FuzzRemark(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x0f" + `{"step":"done"}`))
	f.Add([]byte("\x00\x00\x00\x37" + `{"legacy":{"inheritance":{"groups":{"02:00":["::1"]}}}}`))
	f.Add([]byte("\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if r, err := readRemark(nil, bytes.NewReader(data)); err == nil && (len(r.fds) > 0 || r.Legacy != nil && len(r.Legacy.Sockets) > 0) {
			t.Error("descriptors came out of the text")
		}
	})
}
