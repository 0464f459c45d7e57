package eoib

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ether"
)

// vnicPrefix starts the names of our vNICs.
const vnicPrefix = "ib-cni-"

// A vnic is one MAC on this node. What is not exported here needs the station's lock.
type vnic struct {
	mac ether.MAC
	id  uint16

	admitted, announced  bool
	refusal              error
	loginAt, keepaliveAt time.Time
}

// Login gives a MAC a vNIC, if it has none. It stays logged in, to whichever gateway is
// active, until Logout.
func (in *Instance) Login(mac ether.MAC) (err error) {
	in.change(func() {
		switch {
		case !mac.IsStation() || mac == in.nodeMAC:
			err = fmt.Errorf("MAC %s is multicast, zero or the node's own: choose another", mac)
		case in.vnics[mac] != nil:
		case len(in.vnics) > maxNodeVNICs:
			err = fmt.Errorf("a node may have %d MACs in an EoIB partition", maxNodeVNICs)
		default:
			in.addVNIC(mac)
		}
	})
	return err
}

// addVNIC may repeat an ID after 32,767 others, which is harmless: the MAC goes with it.
func (in *Instance) addVNIC(mac ether.MAC) {
	in.lastID++
	in.vnics[mac] = &vnic{mac: mac, id: in.lastID | fip.HostChosen}
	in.viewDue.Store(true)
}

// AwaitLogin returns once the vHub's table has a MAC of Login, or the gateway refuses it.
func (in *Instance) AwaitLogin(ctx context.Context, mac ether.MAC) error {
	var refusal error
	err := in.await(ctx, func() error {
		v := in.vnics[mac]
		switch {
		case v == nil:
			refusal = errors.New("it has logged out")
		case v.refusal != nil:
			refusal = v.refusal
		case !in.isListed(v):
			return errors.Join(errors.New("the gateway has not answered"), in.Health())
		}
		return nil
	})
	if err = errors.Join(err, refusal); err != nil {
		return fmt.Errorf("log MAC %s in to the EoIB gateway: %w", mac, err)
	}
	return nil
}

// Logout ends a MAC's vNIC, and gives up its addresses.
func (in *Instance) Logout(mac ether.MAC) {
	in.change(func() {
		if v := in.vnics[mac]; v != nil && mac != in.nodeMAC {
			in.logOut(v)
			delete(in.vnics, mac)
			in.claims.forget(mac)
			in.viewDue.Store(true)
		}
	})
}

func (in *Instance) logOut(v *vnic) {
	if s := in.session; s != nil && s.isOpen() {
		logout := in.identity(fip.Logout, v)
		logout.TUSN = 0
		in.tellGateway(logout)
	}
}

// isListed reports whether the gateway's table leads a vNIC's frames here.
func (in *Instance) isListed(v *vnic) bool {
	if in.session == nil || !in.session.hadTable || !v.admitted {
		return false
	}
	e := in.hub.table.vnics[v.mac]
	return !e.lingers && e.LID == in.lid && e.QPN == in.data().QP.Number()
}

// tendVNICs logs in whatever the table lacks. So a lost message, a gateway that has
// forgotten us and a new LID all heal in the same way.
func (in *Instance) tendVNICs(now time.Time) {
	s, burst := in.session, 0
	for _, v := range in.vnics {
		// Pods wait until the node's login has shown that this is their gateway.
		if v.mac != in.nodeMAC && !s.hadTable {
			continue
		}
		switch listed := in.isListed(v); {
		case !listed && !now.Before(v.loginAt) && burst < maxPendingLogins/4:
			burst++
			v.loginAt = now.Add(s.loginWait())
			in.admin.sendTo(s.gateway.endpoint, s.gateway.address.SL, in.login(v))
		case listed && !v.announced:
			v.announced = true
			in.announce(v.mac)
		}
		if v.admitted && !now.Before(v.keepaliveAt) {
			v.keepaliveAt = now.Add(s.gateway.KeepalivePeriod)
			keepalive := in.identity(fip.Keepalive, v)
			keepalive.Periodic = true
			in.tellGateway(keepalive)
		}
	}
}

func (v *vnic) name() string { return vnicPrefix + strconv.Itoa(int(v.id&^fip.HostChosen)) }

func (in *Instance) login(v *vnic) fip.Message {
	g := in.session.gateway
	return fip.Message{
		Kind:    fip.Login,
		Address: fip.Address{QPN: in.data().QP.Number(), SL: g.address.SL, PortID: g.address.PortID, LID: in.lid, GUID: in.guid},
		VNIC:    fip.VNIC{ID: v.id, OwnMAC: true, MAC: v.mac, ControlQPN: in.control.QP.Number(), Name: v.name()},
	}
}

func (in *Instance) identity(kind fip.Kind, v *vnic) fip.Message {
	return fip.Message{
		Kind: kind, Hub: in.hub.id, TUSN: in.session.follower.tusn,
		Address: fip.Address{GUID: in.guid}, VNIC: fip.VNIC{ID: v.id, MAC: v.mac, Name: v.name()},
	}
}
