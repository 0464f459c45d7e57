package eoib

import (
	"context"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/eoib/fip"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// Notices of new groups may be lost, so a missing one is asked for again regardless.
const joinRetry, maxJoinRetry = 200 * time.Millisecond, 2 * time.Second

// A group is a membership that a goroutine of its own gains and keeps. Everything here
// needs the station's lock.
type group struct {
	cancel context.CancelFunc
	retry  chan struct{}

	known subnet.Group // zero until it has been joined
	err   error        // why it is not held now
}

// keep joins a group in the background, and attaches receiver to it unless that is nil.
func (s *station) keep(want subnet.Named, receiver *datapath.Datagrams) *group {
	want.MinMTU = minMTU
	ctx, cancel := context.WithCancel(s.ctx)
	unheld := fmt.Errorf("waiting for the subnet manager to grant the membership of group %s", want.MGID)
	g := &group{cancel: cancel, retry: make(chan struct{}, 1), err: unheld}
	s.groups[g] = struct{}{}
	note := func(known subnet.Group, err error) {
		s.change(func() {
			g.known, g.err = known, err
			s.viewDue.Store(true)
		})
	}
	s.tasks.Go(func() {
		for delay := joinRetry; ctx.Err() == nil; delay = min(2*delay, maxJoinRetry) {
			note(subnet.Group{}, datapath.HoldGroup(ctx, receiver, func(changed func()) (*subnet.Membership, error) {
				return s.engine.Subnet.JoinNamed(ctx, want, changed)
			}, func(m *subnet.Membership) {
				if known, held := m.Group(); held {
					note(known, nil)
				} else {
					note(known, unheld)
				}
			}))
			select {
			case <-ctx.Done():
			case <-g.retry:
			case <-time.After(delay):
			}
		}
	})
	return g
}

func discoveryGroup(mgid ib.GID, create bool) subnet.Named {
	return subnet.Named{MGID: mgid, PKey: ib.DefaultPKey, QKey: fip.ControlQKey, Create: create}
}

// A hubName is all that names a vHub's groups.
type hubName struct {
	id      fip.HubID
	prefix  fip.Prefix
	macBits uint8
}

func (n hubName) group(kind fip.GroupType, pkey ib.PKey, create bool) subnet.Named {
	want := subnet.Named{MGID: n.prefix.MGID(kind, n.macBits, n.id), PKey: pkey, QKey: fip.ControlQKey, Create: create}
	if kind == fip.DataGroup {
		want.QKey = fip.DataQKey
	}
	return want
}

func (s *station) leave(groups ...*group) {
	for _, g := range groups {
		g.cancel()
		delete(s.groups, g)
	}
}

func (s *station) hurryJoins() {
	for g := range s.groups {
		datapath.Nudge(g.retry)
	}
}

func firstProblem(groups ...*group) error {
	for _, g := range groups {
		if g.err != nil {
			return g.err
		}
	}
	return nil
}

// groupTarget has no AH until the group has been joined.
func (s *station) groupTarget(g *group) datapath.Target {
	if g.known.MLID == 0 {
		return datapath.Target{}
	}
	return datapath.Target{AH: s.handleFor(g.known.Address), QPN: ib.MulticastQPN, QKey: g.known.QKey}
}

// mtu is that of an interface whose frames go to the group, or zero.
func (g *group) mtu() int {
	if g.known.MLID == 0 {
		return 0
	}
	return g.known.MTU.Bytes() - dataHeaderLen - datapath.EthernetLen
}
