package rdmacore

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// kernelGroups gives each membership an rdma_cm identifier of its own, all on one
// event channel, which the first join opens.
type kernelGroups struct {
	device *device
	port   hermon.PortNumber

	mu      sync.Mutex
	closed  bool
	channel *C.struct_rdma_event_channel
	events  eventFile
	reading sync.WaitGroup

	// Leaving holds mu while it waits for the reader's acknowledgements, so the
	// reader takes only this lock. Changing members takes both.
	membersMu sync.Mutex
	members   map[*C.struct_rdma_cm_id]*membership
}

func (d *device) OpenKernelGroups(port hermon.PortNumber) (hermon.KernelGroups, error) {
	return &kernelGroups{device: d, port: port, members: make(map[*C.struct_rdma_cm_id]*membership)}, nil
}

func (g *kernelGroups) guid() ib.GUID { return g.device.link(g.port).gid.gid.GUID() }

func (g *kernelGroups) Interfaces() ([]hermon.KernelInterface, error) {
	return readInterfaces("/sys/class/net", g.guid())
}

func (g *kernelGroups) Join(ctx context.Context, via hermon.KernelInterface, mgid ib.GID, sendOnly bool) (hermon.KernelMembership, error) {
	m := &membership{groups: g, mgid: mgid, joined: make(chan struct{}), lost: make(chan struct{})}
	err := g.start(m, via, sendOnly)
	if err == nil {
		select {
		case <-m.joined:
			return m, nil
		case <-m.lost:
			err = m.cause
		case <-ctx.Done():
			err = ctx.Err()
		}
		_ = m.Leave() // the join's error is the one to report
	}
	if errors.Is(err, unix.EADDRNOTAVAIL) {
		err = fmt.Errorf("%w: the interface must be up and have joined its broadcast group", err)
	}
	return nil, fmt.Errorf("join %s through %s: %w", mgid, via.Name, err)
}

func (g *kernelGroups) start(m *membership, via hermon.KernelInterface, sendOnly bool) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.openChannel(); err != nil {
		return err
	}
	var id *C.struct_rdma_cm_id
	// The other port spaces force rdma_cm's own Q_Key on the group, but this one
	// does not bind to Ethernet.
	space := C.enum_rdma_port_space(C.RDMA_PS_IPOIB)
	if g.device.link(g.port).roce {
		space = C.RDMA_PS_UDP
	}
	if status, errno := C.rdma_create_id(g.channel, &id, nil, space); status != 0 { //nolint:gocritic // it faults code that cgo generates
		return failure("rdma_create_id", errno)
	}
	g.membersMu.Lock()
	m.id, g.members[id] = id, m
	g.membersMu.Unlock()
	// The kernel picks the interface by the scope of a link-local address, and on
	// InfiniBand does not ask whether it has that address.
	local, mgid := ib.NewGID(ib.DefaultSubnetPrefix, g.guid()), m.mgid
	errno := C.shim_join(id, C.uint32_t(via.Index), (*C.uint8_t)(&local[0]), (*C.uint8_t)(&mgid[0]), C.bool(sendOnly))
	if errno != 0 {
		return errors.Join(result("rdma_cm", errno), g.forget(m))
	}
	return nil
}

func (g *kernelGroups) openChannel() (err error) {
	if g.closed {
		return hermon.ErrClosed
	}
	if g.channel != nil {
		return nil
	}
	// librdmacm probes for AF_IB once in a process. If it ran before the module
	// was loaded, it would refuse every MGID ever after.
	if err := unix.Access("/dev/infiniband/rdma_cm", unix.R_OK|unix.W_OK); err != nil {
		return fmt.Errorf("%w: %w", err, hermon.ErrNoRDMACM)
	}
	channel, errno := C.rdma_create_event_channel()
	if channel == nil {
		return fmt.Errorf("%w: %w", failure("rdma_create_event_channel", errno), hermon.ErrNoRDMACM)
	}
	if g.events, err = watch(int(channel.fd), "the rdma_cm channel"); err != nil {
		C.rdma_destroy_event_channel(channel)
		return err
	}
	g.channel = channel
	g.reading.Go(g.readEvents)
	return nil
}

func (g *kernelGroups) readEvents() {
	var err error
	for err == nil {
		err = g.events.read(g.takeEvent)
	}
	g.membersMu.Lock()
	defer g.membersMu.Unlock()
	for _, m := range g.members {
		m.lose(err)
	}
}

func (g *kernelGroups) takeEvent() error {
	var event *C.struct_rdma_cm_event
	if status, errno := C.rdma_get_cm_event(g.channel, &event); status != 0 { //nolint:gocritic // it faults code that cgo generates
		return failure("rdma_get_cm_event", errno)
	}
	defer C.rdma_ack_cm_event(event) // until then, the identifier cannot be freed and reused
	g.membersMu.Lock()
	defer g.membersMu.Unlock()
	m := g.members[event.id]
	switch {
	case m == nil: // it is leaving
	case event.event == C.RDMA_CM_EVENT_MULTICAST_JOIN:
		m.joining.Do(func() {
			group := (*C.struct_rdma_ud_param)(unsafe.Pointer(&event.param))
			m.address, m.qkey = routeOf(&group.ah_attr).Address, ib.QKey(group.qkey)
			close(m.joined)
		})
	case event.event == C.RDMA_CM_EVENT_MULTICAST_ERROR && event.status < 0:
		m.lose(result("the kernel's join", -event.status))
	case event.event == C.RDMA_CM_EVENT_MULTICAST_ERROR, event.event == C.RDMA_CM_EVENT_DEVICE_REMOVAL:
		m.lose(errors.New(C.GoString(C.rdma_event_str(event.event))))
	}
	return nil
}

// leave and forget are called with mu held.
func (g *kernelGroups) leave(m *membership) error {
	if m.id == nil {
		return nil
	}
	// Destroying the identifier leaves the group in any case. This frees the
	// library's record of it, and fails only if the card is gone.
	mgid := m.mgid
	C.shim_leave(m.id, (*C.uint8_t)(&mgid[0]))
	return g.forget(m)
}

func (g *kernelGroups) forget(m *membership) error {
	id := m.id
	g.membersMu.Lock()
	delete(g.members, id)
	m.id = nil
	g.membersMu.Unlock()
	if status, errno := C.rdma_destroy_id(id); status != 0 {
		return failure("rdma_destroy_id", errno)
	}
	return nil
}

// Close ends the memberships that remain, which then count as lost.
func (g *kernelGroups) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	if g.channel == nil {
		return nil
	}
	faults := []error{g.events.Close()}
	g.reading.Wait()
	for _, m := range g.members {
		faults = append(faults, g.leave(m))
	}
	C.rdma_destroy_event_channel(g.channel)
	g.channel = nil
	return errors.Join(faults...)
}

type membership struct {
	groups *kernelGroups
	mgid   ib.GID
	id     *C.struct_rdma_cm_id // nil once it has left

	joining sync.Once
	joined  chan struct{}
	address hermon.Address
	qkey    ib.QKey

	losing sync.Once
	lost   chan struct{}
	cause  error
}

func (m *membership) lose(cause error) {
	m.losing.Do(func() {
		m.cause = cause
		close(m.lost)
	})
}

func (m *membership) Group() (hermon.Address, ib.QKey) { return m.address, m.qkey }
func (m *membership) Lost() <-chan struct{}            { return m.lost }

func (m *membership) Leave() error {
	m.groups.mu.Lock()
	defer m.groups.mu.Unlock()
	return m.groups.leave(m)
}
