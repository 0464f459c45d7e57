//go:build soak

package scale

import (
	"encoding/binary"
	"io"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/datapath/datapathtest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/offload"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

var peerSizes = datapath.Sizes{
	Pool:  []datapath.Class{{Size: datapath.SmallBuffer, Count: 16}, {Size: 64<<10 + 64, Count: 2}},
	Rings: []datapath.Class{{Size: datapath.MessageSize, Count: 8}, {Size: 4096 + 64, Count: 32}},
}

// A unicastProvider's cards send to no group: a thousand ports that all broadcast would
// need a million of the model's links.
type (
	unicastProvider struct{ hermon.Provider }
	unicastCard     struct{ hermon.DeviceDriver }
	unicastDomain   struct{ hermon.PDDriver }
)

func (p unicastProvider) Open(name hermon.DeviceName) (hermon.DeviceDriver, error) {
	card, err := p.Provider.Open(name)
	return unicastCard{card}, err
}

func (c unicastCard) AllocPD() (hermon.PDDriver, error) {
	domain, err := c.DeviceDriver.AllocPD()
	return unicastDomain{domain}, err
}

func (d unicastDomain) CreateAH(route hermon.Route) (hermon.AHDriver, error) {
	if route.DLID.IsMulticast() {
		return nil, unix.EINVAL
	}
	return d.PDDriver.CreateAH(route)
}

// A peer is an instance on a port of its own, with one pod that echoes UDP. It is told
// where its partner is, since it cannot ask.
type peer struct {
	addr   netip.Addr
	mac    ipoib.MAC
	uplink *datapathtest.Uplink
	// answered is set once the partner has answered its ARP.
	answered atomic.Bool
	partner  netip.Addr
}

func startPeer(t *testing.T, l *lab.Lab, number int, partner ipoib.NeighbourStatus) *peer {
	p := &peer{addr: netip.AddrFrom4([4]byte{10, 60, byte(100 + number/250), byte(1 + number%250)}), mac: ipoib.RandomMAC(), partner: partner.Addr}
	p.uplink = datapathtest.NewUplink(t, p.receive)
	log := logrus.New()
	log.SetOutput(io.Discard)
	card, err := hermon.Open(unicastProvider{soft.New(l.Fabric.Dir, 0x200000+ib.GUID(number))}, "soft0")
	scene.Must(t, err)
	t.Cleanup(func() { scene.Must(t, card.Close()) })
	engine, err := datapath.NewEngine(card.Ports()[0], datapath.Config{Workers: 1, Sizes: &peerSizes, Log: log})
	scene.Must(t, err)
	t.Cleanup(func() { scene.Must(t, engine.Close()) })
	instance, err := ipoib.Start(scene.Patient(t), engine, ipoib.Config{
		PKey: scene.Red, Mode: ipoib.ModeAuto, Uplinks: []ipoib.Uplink{p.uplink}, Limits: ipoib.FrameLimits{IPv4: 0xffff, IPv6: 0xffff, UDP: true},
		Inheritance: &ipoib.Inheritance{Neighbours: []ipoib.NeighbourStatus{partner}},
	})
	scene.Must(t, err)
	t.Cleanup(func() { scene.Must(t, instance.Close()) })
	instance.Allow(p.mac, []netip.Prefix{netip.PrefixFrom(p.addr, 32)})
	instance.Prepare(scene.Patient(t))
	scene.Must(t, instance.Resume())
	return p
}

// remoteMAC is how a bridge knows an IPv4 address on the fabric.
func remoteMAC(addr netip.Addr) []byte { return append([]byte{0x02, 0x1b}, addr.AsSlice()...) }

// greet asks the partner for its address, which tells its agent of ours.
func (p *peer) greet() {
	p.uplink.Put(slices.Concat(make([]byte, offload.HeaderLen), remoteMAC(p.partner), p.mac[:],
		[]byte{0x08, 0x06, 0, 1, 0x08, 0x00, 6, 4, 0, 1}, p.mac[:], p.addr.AsSlice(), make([]byte, 6), p.partner.AsSlice()))
}

func (p *peer) receive(parts [][]byte) {
	frame := slices.Concat(parts...)
	ethernet := frame[offload.HeaderLen:]
	switch ip := ethernet[14:]; binary.BigEndian.Uint16(ethernet[12:]) {
	case unix.ETH_P_ARP:
		p.answered.Store(true)
	case unix.ETH_P_IP:
		if ip[9] == unix.IPPROTO_UDP { // swapping leaves the checksums right
			swap(ethernet[:12])
			swap(ip[12:20])
			swap(ip[20:24])
			p.uplink.Put(frame)
		}
	}
}

func swap(pair []byte) {
	half := len(pair) / 2
	copy(pair, slices.Concat(pair[half:], pair[:half]))
}
