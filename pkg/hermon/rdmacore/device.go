package rdmacore

// #include "shim.h"
import "C"

import (
	"encoding/binary"
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

type device struct {
	name    hermon.DeviceName
	context *C.struct_ibv_context
	events  eventFile

	createdCQs atomic.Uint32

	mu    sync.Mutex
	links map[hermon.PortNumber]link
}

func newDevice(name hermon.DeviceName, context *C.struct_ibv_context) (hermon.DeviceDriver, error) {
	events, err := watch(int(context.async_fd), "the event queue of "+string(name))
	if err != nil {
		C.ibv_close_device(context)
		return nil, err
	}
	return &device{name: name, context: context, events: events, links: make(map[hermon.PortNumber]link)}, nil
}

func (d *device) Query() (hermon.DeviceInfo, error) {
	var extended C.struct_ibv_device_attr_ex
	if err := result("ibv_query_device_ex", C.ibv_query_device_ex(d.context, nil, &extended)); err != nil {
		return hermon.DeviceInfo{}, err
	}
	attr := &extended.orig_attr
	info := hermon.DeviceInfo{
		GUID:          ib.GUID(binary.BigEndian.Uint64(bytesOf(&attr.node_guid))),
		Firmware:      C.GoString(&attr.fw_ver[0]),
		Ports:         int(attr.phys_port_cnt),
		MaxQPs:        int(attr.max_qp),
		MaxQueueDepth: int(attr.max_qp_wr),
		MaxCQSize:     int(attr.max_cqe),
		MaxMRSize:     int(min(uint64(attr.max_mr_size), math.MaxInt)),
		MaxGroups:     int(attr.max_mcast_grp),
		MaxModeration: hermon.Moderation{
			Count:  int(extended.cq_mod_caps.max_cq_count),
			Period: time.Duration(extended.cq_mod_caps.max_cq_period) * time.Microsecond,
		},
	}
	if attr.max_srq > 0 {
		info.MaxSRQDepth = int(attr.max_srq_wr)
	}
	return info, nil
}

// bytesOf exposes a field that C keeps in network order.
func bytesOf[T any](field *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(field)), unsafe.Sizeof(*field))
}

var (
	portEvents = map[C.enum_ibv_event_type]hermon.EventKind{
		C.IBV_EVENT_PORT_ACTIVE:       hermon.EventPortActive,
		C.IBV_EVENT_PORT_ERR:          hermon.EventPortDown,
		C.IBV_EVENT_LID_CHANGE:        hermon.EventLIDChanged,
		C.IBV_EVENT_GID_CHANGE:        hermon.EventGIDChanged,
		C.IBV_EVENT_PKEY_CHANGE:       hermon.EventPKeyChanged,
		C.IBV_EVENT_SM_CHANGE:         hermon.EventSMChanged,
		C.IBV_EVENT_CLIENT_REREGISTER: hermon.EventReregister,
	}
	qpEvents = map[C.enum_ibv_event_type]hermon.EventKind{
		C.IBV_EVENT_QP_FATAL:            hermon.EventQPFailed,
		C.IBV_EVENT_QP_REQ_ERR:          hermon.EventQPFailed,
		C.IBV_EVENT_QP_ACCESS_ERR:       hermon.EventQPFailed,
		C.IBV_EVENT_QP_LAST_WQE_REACHED: hermon.EventQPDrained,
	}
	cardEvents = map[C.enum_ibv_event_type]hermon.EventKind{
		C.IBV_EVENT_CQ_ERR:       hermon.EventQueueFailed,
		C.IBV_EVENT_SRQ_ERR:      hermon.EventQueueFailed,
		C.IBV_EVENT_DEVICE_FATAL: hermon.EventDeviceFatal,
	}
)

func (d *device) NextEvent() (hermon.Event, error) {
	for {
		var event C.struct_shim_event
		err := d.events.read(func() error { return result("ibv_get_async_event", C.shim_next_event(d.context, &event)) })
		if err != nil {
			return hermon.Event{}, err
		}
		if kind, found := portEvents[event.kind]; found {
			return hermon.Event{Kind: kind, Port: hermon.PortNumber(event.subject)}, nil
		}
		if kind, found := qpEvents[event.kind]; found {
			return hermon.Event{Kind: kind, QPN: ib.QPN(event.subject)}, nil
		}
		if kind, found := cardEvents[event.kind]; found {
			return hermon.Event{Kind: kind}, nil
		}
	}
}

func (d *device) OpenSA(port hermon.PortNumber) (hermon.SAChannel, error) {
	return OpenSA(d.name, port)
}

func (d *device) Close() error {
	err := d.events.Close()
	if status, errno := C.ibv_close_device(d.context); status != 0 {
		err = errors.Join(err, failure("ibv_close_device", errno))
	}
	return err
}
