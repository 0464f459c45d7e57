package rdmacore

// #include "shim.h"
import "C"

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

type protectionDomain struct {
	device *device
	pd     *C.struct_ibv_pd
}

func (d *device) AllocPD() (hermon.PDDriver, error) {
	pd, errno := C.ibv_alloc_pd(d.context)
	if pd == nil {
		return nil, failure("ibv_alloc_pd", errno)
	}
	return &protectionDomain{device: d, pd: pd}, nil
}

func (p *protectionDomain) Close() error { return result("ibv_dealloc_pd", C.ibv_dealloc_pd(p.pd)) }

type region struct {
	memory []byte
	mr     *C.struct_ibv_mr
}

func (p *protectionDomain) AllocMR(size int) (_ hermon.MRDriver, err error) {
	var steps undo.Stack
	defer steps.UnwindOnError(&err)
	memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, failure("mmap", err)
	}
	steps.Push(func() error { return unix.Munmap(memory) })
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // spares the card's TLB, if the kernel has them
	// Before Linux 5.12, a write after a fork would move us off the pinned pages.
	if err := unix.Madvise(memory, unix.MADV_DONTFORK); err != nil {
		return nil, failure("madvise", err)
	}
	mr, errno := C.shim_register(p.pd, unsafe.Pointer(&memory[0]), C.size_t(size))
	if mr == nil {
		return nil, failure("ibv_reg_mr", errno)
	}
	return &region{memory: memory, mr: mr}, nil
}

func (r *region) Bytes() []byte     { return r.memory }
func (r *region) LKey() hermon.LKey { return hermon.LKey(r.mr.lkey) }

func (r *region) Close() error {
	return errors.Join(result("ibv_dereg_mr", C.ibv_dereg_mr(r.mr)), unix.Munmap(r.memory))
}

type addressHandle struct{ ah *C.struct_ibv_ah }

func (p *protectionDomain) CreateAH(route hermon.Route) (hermon.AHDriver, error) {
	attr := p.device.addressVector(route)
	ah, errno := C.ibv_create_ah(p.pd, &attr)
	if ah == nil {
		return nil, failure("ibv_create_ah", errno)
	}
	return &addressHandle{ah}, nil
}

func (a *addressHandle) Close() error { return result("ibv_destroy_ah", C.ibv_destroy_ah(a.ah)) }

func (d *device) addressVector(route hermon.Route) C.struct_ibv_ah_attr {
	link := d.link(route.Port)
	attr := C.struct_ibv_ah_attr{dlid: C.uint16_t(route.DLID), sl: C.uint8_t(route.SL), port_num: C.uint8_t(route.Port)}
	// A rate only matters below the port's own, and drivers mishandle or refuse
	// the codes that are newer than they are.
	if mbps := int(C.ibv_rate_to_mbps(C.enum_ibv_rate(route.Rate))); mbps > 0 && mbps < link.mbps {
		attr.static_rate = C.uint8_t(route.Rate)
	}
	if link.roce {
		route.HopLimit = max(route.HopLimit, 1) // zero would not leave the host
	}
	if route.Global {
		attr.is_global = 1
		attr.grh = C.struct_ibv_global_route{
			dgid:          C.union_ibv_gid(route.DGID),
			flow_label:    C.uint32_t(route.FlowLabel),
			sgid_index:    C.uint8_t(route.GIDIndex),
			hop_limit:     C.uint8_t(route.HopLimit),
			traffic_class: C.uint8_t(route.TrafficClass),
		}
	}
	return attr
}

func routeOf(attr *C.struct_ibv_ah_attr) hermon.Route {
	route := hermon.Route{
		Address: hermon.Address{DLID: ib.LID(attr.dlid), SL: ib.SL(attr.sl), Rate: ib.Rate(attr.static_rate)},
		Port:    hermon.PortNumber(attr.port_num),
	}
	if attr.is_global != 0 {
		route.Global = true
		route.DGID = ib.GID(attr.grh.dgid)
		route.FlowLabel = uint32(attr.grh.flow_label)
		route.GIDIndex = uint8(attr.grh.sgid_index)
		route.HopLimit = uint8(attr.grh.hop_limit)
		route.TrafficClass = uint8(attr.grh.traffic_class)
	}
	return route
}
