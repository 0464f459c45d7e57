package partition

import (
	"context"
	"errors"
	"math"
	"net"
	"sync/atomic"

	"github.com/vishvananda/netlink"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

// The links in a partition's namespace, beside pods' ports.
const (
	bridgeName = "bridge"
	uplinkName = "uplink" // the bridge's port towards the fabric
	fabricName = "fabric" // its other end, which the packet sockets are bound to
	nodeName   = "node"   // the bridge's port towards the host, in a routed network
)

// firstPortIndex is above any index that the far end of a port is likely to get.
const firstPortIndex = 1 << 16

// A bridge is a partition's namespace with the links that it always has.
type bridge struct {
	*netdev.Namespace
	isNew     bool
	index     int
	uplink    int
	fabric    int
	gso       netdev.GSO
	lastIndex atomic.Int32
}

// openBridge opens the namespace pinned at path, or makes it. The pin comes last,
// so a pinned namespace is complete and a crash leaves no other.
func openBridge(path string, ethernet bool) (_ *bridge, err error) {
	b := &bridge{}
	b.Namespace, err = netdev.Open(path)
	if b.isNew = errors.Is(err, netdev.ErrNoNamespace); b.isNew {
		b.Namespace, err = netdev.New()
	}
	if err != nil {
		return nil, err
	}
	err = b.Set(netdev.Sysctls{
		"ipv6/conf/default/disable_ipv6":  "1",
		"ipv4/ip_forward":                 "0", // inherited from the host
		"bridge/bridge-nf-call-iptables":  "0",
		"bridge/bridge-nf-call-ip6tables": "0",
		"bridge/bridge-nf-call-arptables": "0",
	})
	if err == nil && b.isNew {
		err = b.build()
	}
	if err == nil {
		err = b.survey()
	}
	if err == nil { // over EoIB, other machines choose the sources
		err = b.SetPortFlags(b.uplink, netdev.PortFlags{Learn: !ethernet, Flood: true})
	}
	if err == nil && b.isNew {
		err = b.Pin(path)
	}
	if err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b, nil
}

func (b *bridge) build() error {
	// The instance reads IGMP and MLD. Snooping misses 224.0.0.x, and a pod can
	// overflow its table.
	device := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs(), MulticastSnooping: new(false)}
	device.Name, device.MTU = bridgeName, ipoib.MaxMTU
	if err := b.LinkAdd(device); err != nil {
		return err
	}
	port, err := b.AddVeth(netdev.Veth{
		Near: netdev.End{Name: uplinkName, MTU: ipoib.MaxMTU}, Bridge: device.Index,
		Far: netdev.End{Name: fabricName, MTU: ipoib.MaxMTU}, FarSide: b.Namespace,
	})
	if err != nil {
		return err
	}
	fabric, err := b.LinkByName(fabricName)
	if err != nil {
		return err
	}
	if _, err := b.RaiseGSO(port, ipoib.MaxFrame); err != nil {
		return err
	}
	if err := errors.Join(b.LimitOffloads(uplinkName), b.Raise(device.Index), b.Raise(fabric.Attrs().Index)); err != nil {
		return err
	}
	return errors.Join(b.AwaitCarrier(context.Background(), port.Attrs().Index), b.AwaitCarrier(context.Background(), fabric.Attrs().Index))
}

func (b *bridge) survey() error {
	links, err := netdev.Dump(b.LinkList)
	if err != nil {
		return err
	}
	last := firstPortIndex
	for _, link := range links {
		last = max(last, link.Attrs().Index)
		switch link.Attrs().Name {
		case bridgeName:
			b.index = link.Attrs().Index
		case uplinkName:
			b.uplink = link.Attrs().Index
		case fabricName:
			b.fabric = link.Attrs().Index
			b.gso, err = b.RaiseGSO(link, ipoib.MaxFrame)
		}
	}
	b.lastIndex.Store(int32(last))
	if b.index == 0 || b.fabric == 0 {
		return errors.New("its namespace has lost the bridge or the uplink: unmount and remove it from the run directory, then restart the pods")
	}
	return err
}

// limits tells how large an IP packet can be in a frame that no link segments.
func (b *bridge) limits() ipoib.FrameLimits {
	const ethernetHeader = 14
	largest := func(size int) int { return max(size-ethernetHeader-1, math.MaxUint16) }
	return ipoib.FrameLimits{IPv4: largest(b.gso.IPv4), IPv6: largest(b.gso.IPv6), UDP: netdev.HasUDPGSO(), JumboOption: netdev.NeedsJumboOption()}
}

func (b *bridge) hasNode() bool {
	_, err := b.LinkByName(nodeName)
	return err == nil
}

// addPort makes a veth from the bridge into another namespace, with the far end
// down. The port takes any MTU, so that the far end's may change.
func (b *bridge) addPort(name string, far netdev.End, farSide *netdev.Namespace) (*netlink.LinkAttrs, error) {
	port, err := b.AddVeth(netdev.Veth{
		Near: netdev.End{Name: name, MTU: ipoib.MaxMTU}, Index: int(b.lastIndex.Add(1)), Bridge: b.index,
		Far: far, FarSide: farSide, GSO: b.gso,
	})
	if err != nil {
		return nil, err
	}
	index := port.Attrs().Index
	if err := b.confine(index, far.MAC); err != nil {
		return nil, errors.Join(err, b.Remove(index))
	}
	return port.Attrs(), nil
}

// confine has a port receive the unicast for mac, and no other.
func (b *bridge) confine(port int, mac net.HardwareAddr) error {
	return errors.Join(b.SetPortFlags(port, netdev.PortFlags{}), b.AddEntry(port, mac))
}
