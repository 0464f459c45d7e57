package hermontest

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func testDescribe(t *testing.T, a, b *host) {
	card := a.device.Info()
	if card.GUID == 0 || card.Ports != len(a.device.Ports()) || min(card.MaxQPs, card.MaxQueueDepth, card.MaxSRQDepth, card.MaxCQSize, card.MaxGroups) < depth {
		t.Errorf("implausible card: %+v", card)
	}
	port, err := a.port.Refresh()
	check(t, err)
	if port.State != hermon.PortActive || !port.MTU.IsValid() || port.Mbps < 2500 || port.GID.GUID() == 0 || port.GID == b.port.Info().GID {
		t.Errorf("implausible port: %+v", port)
	}
	if port.RoCE != (port.LID == 0) || port.RoCE != (port.SMLID == 0) || port.RoCE && !port.NeedsGRH {
		t.Errorf("the addresses do not suit the link layer: %+v", port)
	}
	if _, entry, found := port.FindPKey(ib.DefaultPKey); !found || entry != ib.DefaultPKey {
		t.Errorf("P_Key table %v lacks %s", port.Memberships(), ib.DefaultPKey)
	}
}

func testMemory(t *testing.T, a, _ *host) {
	const size = 10000
	mr := keep(a.pd.AllocMR(size))(t)
	if !bytes.Equal(mr.Bytes(), make([]byte, size)) {
		t.Errorf("got %d bytes, want %d zeroes", len(mr.Bytes()), size)
	}
	span := mr.Span(mr.Bytes())
	if span.Addr%uint64(os.Getpagesize()) != 0 || span.LKey == a.mr.Span(nil).LKey {
		t.Errorf("%+v should be page-aligned and have a key of its own", span)
	}
}

func testSizes(t *testing.T, a, _ *host) {
	card, config := a.device.Info(), a.config(hermon.RC)
	qp := func(depths hermon.Depths) (hermon.Depths, error) {
		config.Depths = depths
		qp, err := a.pd.CreateQP(config)
		if err != nil {
			return hermon.Depths{}, err
		}
		return qp.Granted().Depths, qp.Close()
	}
	for _, queue := range []struct {
		name   string
		limit  int
		create func(size int) (granted int, err error)
	}{
		{"CQ", card.MaxCQSize, func(size int) (int, error) {
			cq, err := a.device.CreateCQ(hermon.CQConfig{Size: size})
			if err != nil {
				return 0, err
			}
			return cq.Granted().Size, cq.Close()
		}},
		{"SRQ", card.MaxSRQDepth, func(size int) (int, error) {
			srq, err := a.pd.CreateSRQ(size)
			if err != nil {
				return 0, err
			}
			return srq.Depth(), srq.Close()
		}},
		{"send queue", card.MaxQueueDepth, func(size int) (int, error) {
			granted, err := qp(hermon.Depths{Send: size, Receive: 1})
			return granted.Send, err
		}},
		{"receive queue", card.MaxQueueDepth, func(size int) (int, error) {
			granted, err := qp(hermon.Depths{Send: 1, Receive: size})
			return granted.Receive, err
		}},
	} {
		_, err := queue.create(0)
		wantError(t, "an empty "+queue.name, err, hermon.ErrInvalid)
		_, err = queue.create(queue.limit + 1)
		wantError(t, "a huge "+queue.name, err, hermon.ErrLimit)
		for _, size := range []int{1, 100, 128} {
			if granted, err := queue.create(size); granted < size || err != nil {
				t.Errorf("%s of %d: granted %d, error %v", queue.name, size, granted, err)
			}
		}
	}
}

func testNothingFreedInUse(t *testing.T, a, b *host) {
	channel := keep(a.device.CreateChannel())(t)
	srq := keep(a.pd.CreateSRQ(depth))(t)
	config := a.sharedConfig(hermon.UD, srq)
	config.ReceiveCQ = keep(a.device.CreateCQ(hermon.CQConfig{Size: depth, Channel: channel}))(t)
	e, peer := connect(a.endpoint(config), b.endpoint(b.config(hermon.UD)))
	group := a.join(testGroup)
	e.attach(group)
	for _, object := range []io.Closer{a.device, a.pd, channel, srq, config.SendCQ, config.ReceiveCQ, e.QP} {
		wantError(t, fmt.Sprintf("closing a %T in use", object), object.Close(), hermon.ErrBusy)
	}
	exchange(peer, e)

	check(t, e.Detach(group.DGID, group.DLID))
	for _, object := range []io.Closer{e.QP, config.SendCQ, config.ReceiveCQ, srq, channel, e.ah, a.mr, a.pd} {
		check(t, object.Close())
		wantError(t, fmt.Sprintf("closing a %T twice", object), object.Close(), hermon.ErrClosed)
	}
	_, err := a.pd.AllocMR(1)
	wantError(t, "using a closed domain", err, hermon.ErrClosed)
}

func testRollback(t *testing.T, a, b *host) {
	template, _ := pair(hermon.RC, a, b)
	pd, config := keep(a.device.AllocPD())(t), a.config(hermon.RC)
	for step, spoil := range map[string]func(*hermon.QPAttr){
		"INIT": func(attr *hermon.QPAttr) { attr.PKeyIndex = 0xffff },
		"RTR":  func(attr *hermon.QPAttr) { attr.PathMTU = 0 },
		"RTS":  func(attr *hermon.QPAttr) { attr.Retries = 8 },
	} {
		attr := template.attr
		spoil(&attr)
		_, err := pd.OpenQP(config, attr)
		wantError(t, "a bad step to "+step, err, hermon.ErrInvalid)
	}
	for _, parent := range []io.Closer{config.SendCQ, config.ReceiveCQ, pd} {
		check(t, parent.Close())
	}
}
