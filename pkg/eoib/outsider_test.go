package eoib

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// Port 2 is in the default partition, but not in the vHub's.
const outsiderPartitions = "Default=0x7fff : ALL=full; blue=0x10 : 0x100001=full, 0x100009=full;"

func TestAHostUsesNoGatewayOutsideThePartition(t *testing.T) {
	f := fabrictest.Start(t, outsiderPartitions)
	a, outsider := startHost(t, f, 1), f.Port(t, 0x100002).Info()
	var letters []letter
	for qpn := range ib.QPN(2 * maxGateways) {
		letters = append(letters, letter{fip.Message{
			Kind: fip.Advertise, Available: true, Address: fip.Address{QPN: 7 + qpn, GUID: outsider.GID.GUID()},
			Gateway: fip.Gateway{HostVNICs: true, AdvertisePeriod: maxPeriod},
		}, endpoint{outsider.LID, 7}, a.admin})
	}
	a.turn(letters, time.Now())
	a.change(func() {
		if a.session != nil {
			t.Error("the host logs in to the outsider")
		}
	})
	awaitProblem(t, a.Health, subnet.ErrNoPath.Error())
	if known := len(a.Status().Gateways); known > maxPortGateways {
		t.Errorf("one port has %d gateways in the table", known)
	}
	talk(a.end, startGateway(t, f, 9).end)
}

func TestOnePortsLoginsHoldUpNoOthers(t *testing.T) {
	f := fabrictest.Start(t, outsiderPartitions)
	g := startGateway(t, f, 9)
	g.awaitState(StateActive)
	login := func(lid ib.LID, mac ether.MAC) {
		g.takeLogin(letter{fip.Message{Kind: fip.Login, Address: fip.Address{QPN: 7, GUID: 0x100002}, VNIC: fip.VNIC{OwnMAC: true, MAC: mac}}, endpoint{lid, 7}, g.admin})
	}
	g.change(func() {
		for i := range maxPendingLogins {
			login(100, ether.MAC{2, byte(i)})
		}
		login(101, ether.MAC{2})
		if !slices.Contains(g.pending, pendingLogin{101, ether.MAC{2}}) {
			t.Error("the second port's login is not being checked")
		}
	})
}

func TestADiscoveryGroupMustHaveItsKeyAndMTU(t *testing.T) {
	e, config := newEnd(t, fabrictest.Start(t, outsiderPartitions), 1)
	wrong := discoveryGroup(fip.SolicitMGID, true)
	wrong.QKey++
	membership, err := e.engine.Subnet.JoinNamed(t.Context(), wrong, func() {})
	must(t, err)
	defer membership.Leave()
	in, err := Start(e.engine, config, nil)
	e.own(in, err)
	awaitProblem(t, in.Health, "has Q_Key "+wrong.QKey.String())
	wrong.MinMTU = ib.MTU4096
	if _, err := e.engine.Subnet.JoinNamed(t.Context(), wrong, func() {}); err == nil || !strings.Contains(err.Error(), "at least 4096") {
		t.Errorf("a group with too small an MTU gave %v", err)
	}
}
