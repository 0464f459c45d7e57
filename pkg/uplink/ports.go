package uplink

import (
	"math/bits"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/offload"
)

// Ports says which port of the bridge leads to a MAC. A frame for one is written straight
// to that port, which spares it a veth and the bridge. The zero value is empty.
type Ports struct {
	mu    sync.RWMutex
	byMAC map[ether.MAC]*unix.RawSockaddrLinklayer
}

// Set names a link in the group's namespace.
func (p *Ports) Set(mac ether.MAC, ifindex int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.byMAC == nil {
		p.byMAC = make(map[ether.MAC]*unix.RawSockaddrLinklayer)
	}
	p.byMAC[mac] = &unix.RawSockaddrLinklayer{Family: unix.AF_PACKET, Protocol: bits.ReverseBytes16(unix.ETH_P_ALL), Ifindex: int32(ifindex)}
}

// Delete leaves a MAC's frames to the bridge.
func (p *Ports) Delete(mac ether.MAC) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.byMAC, mac)
}

// address fills in the port of each message whose first part names one.
func (p *Ports) address(m *messages) {
	if p == nil {
		return
	}
	p.mu.RLock()
	defer p.mu.RUnlock()
	for i := range m.headers {
		header := &m.headers[i]
		start := unsafe.Slice(header.Iov.Base, header.Iov.Len)
		if len(start) < offload.HeaderLen+len(ether.MAC{}) {
			continue
		}
		if port := p.byMAC[ether.MAC(start[offload.HeaderLen:])]; port != nil {
			header.Name, header.Namelen = (*byte)(unsafe.Pointer(port)), unix.SizeofSockaddrLinklayer
		}
	}
}

// UsePorts must precede the sockets' use. inside runs a function in the link's namespace.
func (g *Group) UsePorts(ports *Ports, inside func(func() error) error) {
	for _, s := range g.Sockets {
		s.ports, s.inside = ports, inside
	}
}
