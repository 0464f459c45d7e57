//go:build opensm

package opensm

import (
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
	"github.com/ib-cni/ib-cni/test/lab"
)

// A caller sends each request once, so that no repeat hides an SA's first answer.
type caller struct {
	t       *testing.T
	channel hermon.SAChannel
	sa      hermon.MADAddress
	lastTID uint32
	answers chan ib.MAD
	reports chan ib.MAD
}

func newCaller(t *testing.T, port subnet.Port) *caller {
	t.Helper()
	channel, err := port.OpenSA()
	check(t, err)
	info := port.Info()
	index, _, _ := info.FindPKey(ib.DefaultPKey)
	c := &caller{
		t: t, channel: channel, answers: make(chan ib.MAD, 64), reports: make(chan ib.MAD, 64),
		sa: hermon.MADAddress{Address: hermon.Address{DLID: info.SMLID}, QPN: ib.ManagementQPN, QKey: ib.ManagementQKey, PKeyIndex: index},
	}
	go c.receive()
	t.Cleanup(func() { check(t, channel.Close()) })
	return c
}

func (c *caller) receive() {
	for {
		raw, _, err := c.channel.Receive()
		if err != nil {
			return
		}
		switch mad, err := ib.ParseMAD(raw); {
		case err != nil:
			c.t.Error(err)
		case mad.Method == ib.MethodReport:
			c.reports <- mad
		default:
			c.answers <- mad
		}
	}
}

func (c *caller) next(queue <-chan ib.MAD, what string) ib.MAD {
	c.t.Helper()
	select {
	case mad := <-queue:
		return mad
	case <-time.After(lab.Patience):
		c.t.Fatalf("no %s came", what)
		return ib.MAD{}
	}
}

func (c *caller) ask(request ib.MAD) ib.MAD {
	c.t.Helper()
	c.lastTID++
	request.TID = uint64(c.lastTID)
	check(c.t, c.channel.Send(c.sa, request.Marshal(), lab.Patience))
	answer := c.next(c.answers, "answer to "+request.Method.String()+" "+request.Attribute.String())
	if uint32(answer.TID) != c.lastTID {
		c.t.Fatalf("the answer has TID %#x, want %#x in its low half", answer.TID, c.lastTID)
	}
	return answer
}

func (c *caller) nextNotice() ib.Notice {
	c.t.Helper()
	report := c.next(c.reports, "Report")
	report.Method = ib.MethodReportResponse
	check(c.t, c.channel.Send(c.sa, report.Marshal(), 0))
	notice, err := ib.ParseNotice(report.Data)
	check(c.t, err)
	return notice
}
