package rdmacore

// #include "shim.h"
import "C"

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

type completionChannel struct{ channel *C.struct_ibv_comp_channel }

func (d *device) CreateChannel() (hermon.ChannelDriver, error) {
	channel, errno := C.ibv_create_comp_channel(d.context)
	if channel == nil {
		return nil, failure("ibv_create_comp_channel", errno)
	}
	c := &completionChannel{channel}
	if err := unix.SetNonblock(c.FD(), true); err != nil {
		return nil, errors.Join(failure("make the channel non-blocking", err), c.Close())
	}
	return c, nil
}

func (c *completionChannel) FD() int { return int(c.channel.fd) }

func (c *completionChannel) Drain() error {
	return result("ibv_get_cq_event", C.shim_drain(c.channel))
}

func (c *completionChannel) Close() error {
	return result("ibv_destroy_comp_channel", C.ibv_destroy_comp_channel(c.channel))
}

type completionQueue struct {
	cq      *C.struct_ibv_cq
	hasLIDs bool
}

func (d *device) CreateCQ(size int, channel hermon.ChannelDriver) (hermon.CQDriver, int, error) {
	var signals *C.struct_ibv_comp_channel
	if channel != nil {
		signals = channel.(*completionChannel).channel
	}
	// Taking the interrupt vectors in turn spreads busy queues over the CPUs.
	vector := d.createdCQs.Add(1) % uint32(max(d.context.num_comp_vectors, 1))
	cq, errno := C.ibv_create_cq(d.context, C.int(size), nil, signals, C.int(vector))
	if cq == nil {
		return nil, 0, failure("ibv_create_cq", errno)
	}
	return &completionQueue{cq: cq, hasLIDs: d.hasLIDs()}, int(cq.cqe), nil
}

func (q *completionQueue) Arm() error {
	return result("ibv_req_notify_cq", C.ibv_req_notify_cq(q.cq, 0))
}

func (q *completionQueue) Moderate(count int, period time.Duration) error {
	attr := C.struct_ibv_modify_cq_attr{attr_mask: C.IBV_CQ_ATTR_MODERATE}
	attr.moderate.cq_count = C.uint16_t(count)
	attr.moderate.cq_period = C.uint16_t(max(period.Microseconds(), 1))
	return result("ibv_modify_cq", C.ibv_modify_cq(q.cq, &attr))
}

func (q *completionQueue) Close() error { return result("ibv_destroy_cq", C.ibv_destroy_cq(q.cq)) }

type sharedQueue struct{ srq *C.struct_ibv_srq }

func (p *protectionDomain) CreateSRQ(depth int) (hermon.SRQDriver, int, error) {
	init := C.struct_ibv_srq_init_attr{attr: C.struct_ibv_srq_attr{max_wr: C.uint32_t(depth), max_sge: 1}}
	srq, errno := C.ibv_create_srq(p.pd, &init) //nolint:gocritic // it faults code that cgo generates
	if srq == nil {
		return nil, 0, failure("ibv_create_srq", errno)
	}
	return &sharedQueue{srq}, int(init.attr.max_wr), nil
}

func (q *sharedQueue) Close() error { return result("ibv_destroy_srq", C.ibv_destroy_srq(q.srq)) }
