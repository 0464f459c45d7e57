package rdmacore

/*
#include <stdlib.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include "shim.h"
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

const madSize = 256

// An saChannel touches its port only through libibumad and libc, never through
// Go's poller or system calls, so that ibsim's preload can stand in for the kernel.
type saChannel struct {
	port    C.int
	agent   C.int
	reports bool
	stop    int // an eventfd, readable once Close has begun

	closing sync.Once
	mu      sync.RWMutex // held for reading while the descriptors are in use
	opened  undo.Stack   // empty once closed
}

// OpenSA opens a channel to a port's subnet administrator. It needs no verbs device.
func OpenSA(device hermon.DeviceName, port hermon.PortNumber) (_ hermon.SAChannel, err error) {
	c := &saChannel{}
	defer c.opened.UnwindOnError(&err)
	if c.stop, err = unix.Eventfd(0, unix.EFD_CLOEXEC); err != nil {
		return nil, failure("eventfd", err)
	}
	c.opened.Push(func() error { return unix.Close(c.stop) })
	if c.port, err = openPort(device, port); err != nil {
		return nil, err
	}
	// Closing the port also unregisters its agent.
	c.opened.Push(func() error { return result("umad_close_port", -C.umad_close_port(c.port)) })
	unix.CloseOnExec(int(c.port))

	// Responses need no claim. Reports do, and a port gives it to one agent only.
	methods := [16 / C.sizeof_long]C.long{1 << C.UMAD_METHOD_REPORT}
	if c.agent, err = c.register(&methods[0]); err == nil {
		c.reports = true
	} else if c.agent, err = c.register(nil); err != nil {
		return nil, err
	}
	return c, nil
}

func openPort(device hermon.DeviceName, port hermon.PortNumber) (C.int, error) {
	if status := C.umad_init(); status < 0 {
		return 0, failure("umad_init", unix.ENODEV)
	}
	name := C.CString(string(device))
	defer C.free(unsafe.Pointer(name))
	fd, errno := C.umad_open_port(name, C.int(port))
	if fd == -C.EIO { // it stands for any failure of open(2)
		return 0, failure("umad_open_port", errno)
	}
	return fd, result("umad_open_port", max(-fd, 0))
}

func (c *saChannel) register(unsolicited *C.long) (C.int, error) {
	agent, errno := C.umad_register(c.port, C.UMAD_CLASS_SUBN_ADM, C.UMAD_SA_CLASS_VERSION, C.UMAD_RMPP_VERSION, unsolicited)
	if agent < 0 {
		return 0, failure("umad_register", errno)
	}
	return agent, nil
}

func (c *saChannel) ReceivesReports() bool { return c.reports }

// A packet is libibumad's header followed by a MAD.
type packet []byte

func newPacket(madLength int) packet { return make(packet, int(C.umad_size())+madLength) }

func (p packet) pointer() unsafe.Pointer  { return unsafe.Pointer(&p[0]) }
func (p packet) header() *C.ib_user_mad_t { return (*C.ib_user_mad_t)(p.pointer()) }
func (p packet) mad() []byte              { return p[C.umad_size():] }

func (p packet) addressTo(to hermon.MADAddress) {
	C.umad_set_addr(p.pointer(), C.int(to.DLID), C.int(to.QPN), C.int(to.SL), C.int(to.QKey))
	C.umad_set_pkey(p.pointer(), C.int(to.PKeyIndex))
	if to.Global {
		address := &p.header().addr
		address.grh_present = 1
		address.anon0 = to.DGID
		address.hop_limit = C.uint8_t(to.HopLimit)
		address.traffic_class = C.uint8_t(to.TrafficClass)
		binary.BigEndian.PutUint32(bytesOf(&address.flow_label), to.FlowLabel)
	}
}

func (p packet) sender() hermon.MADAddress {
	address := &p.header().addr
	from := hermon.MADAddress{
		Address:   hermon.Address{DLID: ib.LID(binary.BigEndian.Uint16(bytesOf(&address.lid))), SL: ib.SL(address.sl)},
		QPN:       ib.QPN(binary.BigEndian.Uint32(bytesOf(&address.qpn))),
		QKey:      ib.ManagementQKey, // the kernel leaves it out, as QP1 takes no other
		PKeyIndex: uint16(C.umad_get_pkey(p.pointer())),
	}
	if address.grh_present != 0 {
		from.Global = true
		from.DGID = address.anon0
		from.HopLimit = uint8(address.hop_limit)
		from.TrafficClass = uint8(address.traffic_class)
		from.FlowLabel = binary.BigEndian.Uint32(bytesOf(&address.flow_label))
	}
	return from
}

func (c *saChannel) Send(to hermon.MADAddress, mad []byte, timeout time.Duration) error {
	if len(mad) < C.sizeof_struct_umad_hdr {
		return fmt.Errorf("%w: a MAD of %d bytes", hermon.ErrInvalid, len(mad))
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.opened == nil {
		return hermon.ErrClosed
	}
	length := max(len(mad), madSize) // the kernel takes more only as an RMPP transfer
	p := newPacket(length)
	copy(p.mad(), mad)
	p.addressTo(to)
	milliseconds := min(max(timeout+time.Millisecond-1, 0).Milliseconds(), math.MaxInt32)
	if status, errno := C.umad_send(c.port, c.agent, p.pointer(), C.int(length), C.int(milliseconds), 0); status < 0 {
		return failure("umad_send", errno)
	}
	return nil
}

func (c *saChannel) Receive() ([]byte, hermon.MADAddress, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for room := madSize; c.opened != nil; {
		if err := result("poll", C.shim_wait(c.port, C.int(c.stop))); errors.Is(err, unix.ECANCELED) {
			break
		} else if err != nil {
			return nil, hermon.MADAddress{}, err
		}
		p, length := newPacket(room), C.int(room)
		switch agent := C.umad_recv(c.port, p.pointer(), &length, 0); {
		case agent == -C.ENOSPC: // an RMPP transfer, which the kernel keeps for us
			room = int(length)
		case agent == -C.EAGAIN || agent == -C.EINTR:
		case agent < 0:
			return nil, hermon.MADAddress{}, result("umad_recv", -agent)
		case p.header().status == 0: // anything else is our own request, timed out
			return p.mad()[:length], p.sender(), nil
		}
	}
	return nil, hermon.MADAddress{}, hermon.ErrClosed
}

func (c *saChannel) Close() error {
	err := hermon.ErrClosed
	c.closing.Do(func() {
		if _, err = unix.Write(c.stop, binary.NativeEndian.AppendUint64(nil, 1)); err != nil {
			return
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		err = c.opened.Unwind()
	})
	return err
}
