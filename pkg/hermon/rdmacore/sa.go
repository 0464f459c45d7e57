package rdmacore

/*
#include <stdlib.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sa.h>
#include <errno.h>
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// closeCheckMilliseconds is how long a receiver sleeps before it looks whether the
// channel is closing. ibsim's poll cannot wait for a second descriptor to wake it.
const closeCheckMilliseconds = 100

// An saChannel touches its port only through libibumad and libc, never through
// Go's poller or system calls, so that ibsim's preload can stand in for the kernel.
type saChannel struct {
	port    C.int
	agent   C.int
	reports bool

	closed atomic.Bool
	inUse  sync.RWMutex // held for reading during each call on the port
}

// OpenSA opens a channel to a port's subnet administrator. It needs no verbs device.
func OpenSA(device hermon.DeviceName, port hermon.PortNumber) (_ hermon.SAChannel, err error) {
	c := &saChannel{}
	if c.port, err = openPort(device, port); err != nil {
		return nil, err
	}
	unix.CloseOnExec(int(c.port))

	// Responses need no claim. Reports do, and a port gives it to one agent only.
	methods := [16 / C.sizeof_long]C.long{1 << C.UMAD_METHOD_REPORT}
	if c.agent, err = c.register(&methods[0]); err == nil {
		c.reports = true
	} else if c.agent, err = c.register(nil); err != nil {
		return nil, errors.Join(err, c.Close())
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
	c.inUse.RLock()
	defer c.inUse.RUnlock()
	if c.closed.Load() {
		return hermon.ErrClosed
	}
	length := max(len(mad), ib.MADLen) // the kernel takes more only as an RMPP transfer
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
	c.inUse.RLock()
	defer c.inUse.RUnlock()
	for room := ib.MADLen; !c.closed.Load(); {
		// libibumad says EIO when a signal interrupts the wait.
		if status, errno := C.umad_poll(c.port, closeCheckMilliseconds); status == -C.ETIMEDOUT || status < 0 && errors.Is(errno, unix.EINTR) {
			continue
		} else if status < 0 {
			return nil, hermon.MADAddress{}, failure("umad_poll", errno)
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

// Close closes the port, which also unregisters its agent.
func (c *saChannel) Close() error {
	if c.closed.Swap(true) {
		return hermon.ErrClosed
	}
	c.inUse.Lock()
	defer c.inUse.Unlock()
	return result("umad_close_port", -C.umad_close_port(c.port))
}
