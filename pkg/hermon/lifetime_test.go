package hermon

import (
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

var (
	errInjected = errors.New("injected")
	someGroup   = ib.BroadcastMGID(ib.DefaultPKey, ib.ScopeLink)
)

// A rig is one object of each kind.
type rig struct {
	undo.Stack
	device  *Device
	pd      *PD
	channel *Channel
	cq      *CQ
	srq     *SRQ
	qp      *QP
}

func (r *rig) build(card *fakeCard) (err error) {
	keep := func(object io.Closer) bool {
		if err == nil {
			r.Push(object.Close)
		}
		return err == nil
	}
	var mr *MR
	var ah *AH
	if r.device, err = Open(fakeProvider{"card": card}, "card"); !keep(r.device) {
		return err
	}
	if r.pd, err = r.device.AllocPD(); !keep(r.pd) {
		return err
	}
	if mr, err = r.pd.AllocMR(4096); !keep(mr) {
		return err
	}
	if ah, err = r.pd.CreateAH(Route{DLID: 3, Port: 1}); !keep(ah) {
		return err
	}
	if r.channel, err = r.device.CreateChannel(); !keep(r.channel) {
		return err
	}
	if r.cq, err = r.device.CreateCQ(CQConfig{Size: 8, Channel: r.channel, Moderation: Moderation{Count: 99, Period: time.Microsecond}}); !keep(r.cq) {
		return err
	}
	if r.srq, err = r.pd.CreateSRQ(8); !keep(r.srq) {
		return err
	}
	if r.qp, err = r.pd.OpenQP(r.config(), QPAttr{State: StateRTS, Port: 1}); !keep(r.qp) {
		return err
	}
	if err = r.qp.Attach(someGroup, 0xc000); err == nil {
		r.Push(func() error { return r.qp.Detach(someGroup, 0xc000) })
	}
	return err
}

func (r *rig) config() QPConfig {
	return QPConfig{Type: UD, Depths: Depths{Send: 8}, SendCQ: r.cq, ReceiveCQ: r.cq, SRQ: r.srq}
}

func newRig(t *testing.T, card *fakeCard) *rig {
	t.Helper()
	r := &rig{}
	t.Cleanup(func() {
		wantError(t, "closing", r.Unwind(), nil)
		if live := card.objects(); live != 0 {
			t.Errorf("%d objects are left", live)
		}
	})
	wantError(t, "setting up", r.build(card), nil)
	return r
}

func wantError(t *testing.T, what string, err, want error, mentions ...string) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("%s: got error %v, want %v", what, err, want)
	}
	for _, text := range mentions {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("%s: %q does not mention %q", what, err, text)
		}
	}
}

func TestAFailedStepLeavesNothing(t *testing.T) {
	for _, call := range []string{
		"Open", "Query", "AllocPD", "AllocMR", "CreateAH", "CreateChannel", "CreateCQ", "CreateSRQ",
		"CreateQP", "Modify INIT", "Modify RTR", "QueryQP", "Modify RTS", "Attach",
	} {
		card, r := newFakeCard(), rig{}
		card.fail(call, errInjected)
		wantError(t, call, r.build(card), errInjected)
		wantError(t, "closing after "+call, r.Unwind(), nil)
		if live := card.objects(); live != 0 {
			t.Errorf("a failed %s left %d objects", call, live)
		}
	}
}

func TestADeadCardCanBeClosed(t *testing.T) {
	card := newFakeCard()
	r := newRig(t, card)
	card.fail("Close", errInjected)
	card.fail("Detach", errInjected)
	err := r.Unwind()
	wantError(t, "closing", err, errInjected)
	if errors.Is(err, ErrBusy) {
		t.Errorf("an object that failed to close kept its parent: %v", err)
	}
}

func TestNothingIsFreedInUse(t *testing.T) {
	card := newFakeCard()
	r := newRig(t, card)
	before := card.objects()
	for _, object := range []io.Closer{r.device, r.pd, r.channel, r.cq, r.srq, r.qp} {
		wantError(t, "closing", object.Close(), ErrBusy)
	}
	_, err := r.qp.PostSend(nil)
	wantError(t, "sending after a refused Close", err, nil)
	if card.objects() != before {
		t.Error("the driver was asked to free something")
	}
}

func TestLateCallsDoNotReachTheDriver(t *testing.T) {
	r := newRig(t, newFakeCard())
	wantError(t, "closing", r.Unwind(), nil)
	wantError(t, "Close", r.qp.Close(), ErrClosed)
	wantError(t, "Modify", r.qp.Modify(QPAttr{}, 0), ErrClosed)
	wantError(t, "Attach", r.qp.Attach(someGroup, 0xc000), ErrClosed)
	_, err := r.qp.Query()
	wantError(t, "Query", err, ErrClosed)
	_, err = r.qp.PostSend(nil)
	wantError(t, "PostSend", err, ErrInvalid)
	_, err = r.device.Ports()[0].Refresh()
	wantError(t, "Refresh", err, ErrClosed)
	_, err = r.device.AllocPD()
	wantError(t, "AllocPD", err, ErrClosed)
}

func TestAClosedParentReleasesTheOthers(t *testing.T) {
	r := newRig(t, newFakeCard())
	config := r.config()
	var err error
	config.ReceiveCQ, err = r.device.CreateCQ(CQConfig{Size: 1})
	wantError(t, "CreateCQ", errors.Join(err, config.ReceiveCQ.Close()), nil)
	_, err = r.pd.CreateQP(config)
	wantError(t, "CreateQP", err, ErrClosed) // and the rig still closes
}

func TestCardsDoNotMix(t *testing.T) {
	r, other := newRig(t, newFakeCard()), newRig(t, newFakeCard())
	_, err := r.pd.CreateQP(other.config())
	wantError(t, "CreateQP", err, ErrInvalid, "another card")
	_, err = r.device.CreateCQ(CQConfig{Size: 1, Channel: other.channel})
	wantError(t, "CreateCQ", err, ErrInvalid, "another card")
}

func TestModerationIsReportedAsGranted(t *testing.T) {
	card := newFakeCard()
	if got := newRig(t, card).cq.Granted().Moderation; got != (Moderation{Count: 8, Period: time.Microsecond}) {
		t.Errorf("got %+v", got)
	}
	card = newFakeCard()
	card.fail("Moderate", unix.EOPNOTSUPP)
	if got := newRig(t, card).cq.Granted().Moderation; got != (Moderation{}) {
		t.Errorf("got %+v from a card that refused", got)
	}
}

func TestErrnosAreExplained(t *testing.T) {
	card := newFakeCard()
	r := newRig(t, card)
	card.fail("Post", unix.ENOMEM)
	card.fail("Attach", unix.ENOMEM)
	card.fail("Open", unix.EACCES)
	_, err := r.qp.PostSend(nil)
	wantError(t, "PostSend", err, ErrQueueFull)
	_, err = r.srq.PostReceive(nil)
	wantError(t, "PostReceive", err, ErrQueueFull)
	wantError(t, "Attach", r.qp.Attach(someGroup, 0xc001), ErrLimit, "8 multicast groups")
	_, err = Open(fakeProvider{"card": card}, "card")
	wantError(t, "Open", err, unix.EACCES, "/dev/infiniband/uverbs")
	_, err = r.device.Ports()[0].OpenSA()
	wantError(t, "OpenSA", err, io.ErrClosedPipe, "ib_umad")
}

func TestModifyStartsFromTheCardsState(t *testing.T) {
	r := newRig(t, newFakeCard())
	r.qp.driver.(*fakeQP).attr.State = StateSQE
	wantError(t, "leaving SQE", r.qp.Modify(QPAttr{State: StateRTS}, 0), nil)
	r.qp.driver.(*fakeQP).attr.State = StateError
	wantError(t, "leaving ERR", r.qp.Modify(QPAttr{State: StateRTS}, 0), ErrInvalid, "from ERR")
}
