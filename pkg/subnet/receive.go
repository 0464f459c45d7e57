package subnet

import (
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func (c *client) receive() {
	for failing := false; ; {
		raw, from, err := c.channel.Receive()
		if err == nil {
			failing = false
			c.dispatch(raw, from)
			continue
		}
		if !failing && c.ctx.Err() == nil {
			c.log.WithError(err).Warn("Cannot read the subnet manager's answers")
		}
		failing = true
		if !sleep(c.ctx, time.Second, nil) {
			return
		}
	}
}

func (c *client) dispatch(raw []byte, from hermon.MADAddress) {
	mad, err := ib.ParseMAD(raw)
	switch {
	case err != nil:
		c.log.WithError(err).Debug("Ignoring a management datagram")
	case mad.Method.IsResponse():
		c.mu.Lock()
		defer c.mu.Unlock()
		if replies, awaited := c.pending[uint32(mad.TID)]; awaited { // the top half is the kernel's
			offer(replies, mad)
		}
	case mad.Method == ib.MethodReport && mad.Attribute == ib.AttributeNotice:
		notice, err := ib.ParseNotice(mad.Data)
		if err != nil {
			return
		}
		// A completion does not say which Q_Key the sender used.
		from.QKey, mad.Method = ib.ManagementQKey, ib.MethodReportResponse
		_ = c.channel.Send(from, mad.Marshal(), 0) // the SA repeats a Report that has no answer
		c.reported(notice)
	}
}
