package ipoib

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
)

func TestTrafficComesBack(t *testing.T) {
	awaitCutOff := func(t *testing.T, n *node) {
		eventually(t, "the instance knows that it is cut off", func() bool { return n.Health() != nil })
	}
	faults := map[string]func(*testing.T, *fabrictest.Fabric, *node){
		"link down and up": func(t *testing.T, f *fabrictest.Fabric, n *node) {
			must(t, f.SetLink(n.guid, false))
			awaitCutOff(t, n)
			must(t, f.SetLink(n.guid, true))
		},
		"SM restart": func(t *testing.T, f *fabrictest.Fabric, _ *node) { must(t, f.RestartSM(fabric.Restart{})) },
		"silent failover": func(t *testing.T, f *fabrictest.Fabric, _ *node) {
			must(t, f.RestartSM(fabric.Restart{Silent: true, NewLID: true}))
		},
		"new LID":        func(t *testing.T, f *fabrictest.Fabric, n *node) { must(t, f.ChangeLID(n.guid)) },
		"new GID":        func(t *testing.T, f *fabrictest.Fabric, _ *node) { must(t, f.SetSubnetPrefix(0xfec0<<48)) },
		"QP in SQE":      func(t *testing.T, f *fabrictest.Fabric, n *node) { must(t, f.FailSends(n.guid)) },
		"QPs in ERR":     func(t *testing.T, f *fabrictest.Fabric, n *node) { must(t, f.FailQPs(n.guid)) },
		"switch restart": func(t *testing.T, f *fabrictest.Fabric, _ *node) { f.Restart(t) },
		"P_Key removed and given back elsewhere": func(t *testing.T, f *fabrictest.Fabric, n *node) {
			f.SetPartitions(fabrictest.Partitions(t, "red=0x05 : ALL=full;"))
			eventually(t, "the P_Key is missed", func() bool { return errors.Is(n.Health(), hermon.ErrNoPKey) })
			f.SetPartitions(fabrictest.Partitions(t, "red=0x05 : ALL=full; green=0x06 : ALL=full;"+testPartitions))
		},
	}
	for name, fault := range faults {
		for _, mode := range []Mode{ModeAuto, ModeDatagram} {
			t.Run(name+"/"+string(mode), func(t *testing.T) {
				f, a, b := startPair(t, nodeOptions{mode: mode, workers: 2}, nodeOptions{mode: mode})
				group := netip.MustParseAddr("239.1.2.3")
				a.report(a.mac, group, recordToExclude)
				check := func() {
					a.reaches(b, b.ipv4)
					b.reaches(a, a.ipv6)
					b.reaches(a, group)
					if mode == ModeAuto {
						a.connectTo(b)
						b.connectTo(a)
					}
					eventually(t, "both are well", func() bool { return a.Health() == nil && b.Health() == nil })
				}
				check()
				qpn := a.Status().Address.QPN
				fault(t, f, a)
				check()
				check() // the first may have been quicker than the fault
				if now := a.Status().Address.QPN; now != qpn {
					t.Errorf("the link address changed from QPN %s to %s", qpn, now)
				}
			})
		}
	}
}

func TestRestartedPeerIsFoundAgain(t *testing.T) {
	f, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	a.connectTo(b)
	b.stop()
	b = startNode(t, f, 2, nodeOptions{})
	a.reaches(b, b.ipv4)
	a.connectTo(b)
}

func TestClosingLeavesNoMembership(t *testing.T) {
	f, a, b := startPair(t, nodeOptions{}, nodeOptions{})
	a.reaches(b, allNodes)
	a.connectTo(b)
	a.stop()
	eventually(t, "the peer has closed its end", func() bool { return b.Status().Connections == 0 })
	status, err := f.Status()
	must(t, err)
	for _, group := range status.Groups {
		if state, member := group.Members[a.guid]; member {
			t.Errorf("still a member of %s, with join state %v", group.MGID, state)
		}
	}
}
