//go:build opensm

package opensm

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
	"github.com/ib-cni/ib-cni/test/lab"
)

// A client is the production SA client on host self.
type client struct {
	*subnet.Subnet
	*simulation
	card *simulatedPort
}

func (s *simulation) client() client {
	s.t.Helper()
	port := s.port()
	opened, err := subnet.Open(port, subnet.Config{JournalDir: s.t.TempDir()})
	check(s.t, err)
	s.t.Cleanup(func() { check(s.t, opened.Close()) })
	return client{opened, s, port}
}

func (c client) joinBroadcast(pkey ib.PKey) (*subnet.Membership, subnet.Group) {
	c.t.Helper()
	membership, err := c.JoinBroadcast(c.t.Context(), pkey, nil)
	check(c.t, err)
	group, _ := membership.Group()
	return membership, group
}

func (c client) join(broadcast subnet.Group, mgid ib.GID, role subnet.Role) *subnet.Membership {
	c.t.Helper()
	membership, err := c.Join(c.t.Context(), broadcast, mgid, role, nil)
	check(c.t, err)
	return membership
}

func expectError(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestClientFindsOrCreatesBroadcastGroups(t *testing.T) {
	simulate(t, func(s *simulation) {
		const site, jumbo ib.PKey = 0x8060, 0x8070
		s.bringUp(scriptPartitions + `
			site=0x60 : mgid=ff15:401b::ffff:ffff,scope=5,Q_Key=0x1234
				ALL=full;
			jumbo=0x70, ipoib, mtu=5 : ALL=full;`)
		c := s.client()
		for _, want := range []subnet.Group{
			{MGID: broadcast(open), PKey: open, QKey: ib.IPoIBQKey, MTU: ib.MTU1024, Address: hermon.Address{SL: 1, Rate: 2, TrafficClass: 4, FlowLabel: 9}},
			{MGID: broadcast(tiered), PKey: tiered, QKey: ib.IPoIBQKey, MTU: ib.MTU1024, Address: hermon.Address{Rate: 2}},
			{MGID: broadcast(bare), PKey: bare, QKey: ib.IPoIBQKey, MTU: ib.MTU2048, Address: hermon.Address{Rate: ib.Rate10Gbps}},
			{MGID: ib.BroadcastMGID(site, ib.ScopeSite), PKey: site, QKey: 0x1234, MTU: ib.MTU2048, Address: hermon.Address{Rate: ib.Rate10Gbps, HopLimit: 255}},
		} {
			_, got := c.joinBroadcast(want.PKey)
			want.MLID, want.Address.DLID, want.Address.DGID, want.Address.Global = got.MLID, got.MLID, want.MGID, true
			if got != want || !got.MLID.IsMulticast() {
				t.Errorf("joined %+v, want %+v", got, want)
			}
			s.awaitJoinState(want.MGID, ib.JoinFull)
			c.join(got, ib.IPMulticastMGID(got.MGID, netip.MustParseAddr("224.0.0.1")), subnet.RoleFull)
		}

		_, err := c.JoinBroadcast(t.Context(), closed, nil)
		expectError(t, "outside the partition", err, hermon.ErrNoPKey)
		for pkey, remedy := range map[ib.PKey]string{fast: "lower rate=", jumbo: "lower mtu="} {
			if _, err := c.JoinBroadcast(t.Context(), pkey, nil); err == nil || !strings.Contains(err.Error(), remedy) {
				t.Errorf("partition %s: got %v, want the advice to %s", pkey, err, remedy)
			}
		}

		check(t, c.Close())
		for _, mgid := range []ib.GID{broadcast(open), broadcast(bare), subnet.CanaryMGID} {
			s.awaitJoinState(mgid, 0)
		}
	})
}

func TestClientFindsPaths(t *testing.T) {
	simulate(t, func(s *simulation) {
		s.bringUp(scriptPartitions)
		c := s.client()
		far, err := s.portInfo(peer)
		check(t, err)
		for pkey, sl := range map[ib.PKey]ib.SL{open: 1, tiered: 0} {
			want := subnet.Path{Address: hermon.Address{DLID: far.LID, SL: sl, Rate: ib.Rate10Gbps}, MTU: ib.MTU2048, PacketLifetime: 18}
			if got, err := c.Path(t.Context(), pkey, peer.gid()); err != nil || got != want {
				t.Errorf("partition %s: got %+v, %v, want %+v", pkey, got, err, want)
			}
		}
		_, err = c.Path(t.Context(), tiered, other.gid())
		expectError(t, "between limited members", err, subnet.ErrNoPath)
		_, err = c.Path(t.Context(), open, host{guid: 0xdead}.gid())
		expectError(t, "to an unknown port", err, subnet.ErrNoPath)
	})
}

func TestClientJoinsAndLeavesInEachRole(t *testing.T) {
	simulate(t, func(s *simulation) {
		s.bringUp(scriptPartitions)
		c := s.client()
		_, b := c.joinBroadcast(open)
		mgid := ipGroup(open, "239.1.2.3")
		for _, role := range []subnet.Role{subnet.RoleSendOnly, subnet.RoleListener} {
			_, err := c.Join(t.Context(), b, mgid, role, nil)
			expectError(t, "an absent group as "+role.String(), err, subnet.ErrNoGroup)
		}

		full := c.join(b, mgid, subnet.RoleFull)
		s.awaitJoinState(mgid, ib.JoinFull)
		sender := c.join(b, mgid, subnet.RoleSendOnly)
		s.awaitJoinState(mgid, ib.JoinFull|ib.JoinSendOnlyFull)
		listener := c.join(b, mgid, subnet.RoleListener)
		s.awaitJoinState(mgid, ib.JoinFull|ib.JoinSendOnlyFull|ib.JoinNonMember)

		// A plain Delete of this state would cost the other two, and leak the MLID.
		full.Leave()
		s.awaitJoinState(mgid, ib.JoinSendOnlyFull|ib.JoinNonMember)
		listener.Leave()
		s.awaitJoinState(mgid, ib.JoinSendOnlyFull)
		sender.Leave()
		s.eventually(func() error {
			groups, err := c.Groups(t.Context(), open)
			if err == nil && (len(groups) != 1 || groups[0] != b) {
				err = fmt.Errorf("the partition has %+v, want its broadcast group alone", groups)
			}
			return err
		})
	})
}

func TestClientHearsReports(t *testing.T) {
	simulate(t, func(s *simulation) {
		s.claimReports()
		s.bringUp(scriptPartitions)
		c := s.client()
		_, b := c.joinBroadcast(open)
		notices := make(chan subnet.Notice, 1024)
		c.Watch(func(notice subnet.Notice) { notices <- notice })

		// The client subscribes in the background, so the first rounds may go unheard.
		mgid, heard := ipGroup(open, "239.1.2.3"), map[subnet.Notice]bool{}
		s.eventually(func() error {
			c.join(b, mgid, subnet.RoleFull).Leave()
			s.awaitJoinState(mgid, 0)
			for len(notices) > 0 {
				heard[<-notices] = true
			}
			if !heard[subnet.Notice{Kind: subnet.GroupCreated, MGID: mgid}] || !heard[subnet.Notice{Kind: subnet.GroupDeleted, MGID: mgid}] {
				return fmt.Errorf("heard only %v", heard)
			}
			return nil
		})
	})
}

// expectHealing has fault cost the port its memberships, and raises no event.
func (c client) expectHealing(fault func()) {
	c.t.Helper()
	_, b := c.joinBroadcast(open)
	created, _ := c.joinBroadcast(bare)
	mgid := ipGroup(open, "239.1.2.3")
	c.join(b, mgid, subnet.RoleFull)
	c.join(b, mgid, subnet.RoleSendOnly)
	stale := make(chan struct{}, 1024)
	c.Watch(func(notice subnet.Notice) {
		if notice.Kind == subnet.PathsStale {
			stale <- struct{}{}
		}
	})

	fault()
	select {
	case <-stale:
	case <-time.After(lab.Patience):
		c.t.Fatal("the client has not noticed")
	}
	c.awaitJoinState(b.MGID, ib.JoinFull)
	c.awaitJoinState(broadcast(bare), ib.JoinFull)
	c.awaitJoinState(mgid, ib.JoinFull|ib.JoinSendOnlyFull)
	c.eventually(func() error {
		groups, err := c.Groups(c.t.Context(), bare)
		if got, held := created.Group(); err == nil && (!held || len(groups) != 1 || groups[0] != got) {
			err = fmt.Errorf("the client has %+v (held: %t), OpenSM %+v", got, held, groups)
		}
		return err
	})
	_, err := c.Path(c.t.Context(), open, peer.gid())
	check(c.t, err)
}

func TestClientRejoinsAfterARestart(t *testing.T) {
	simulate(t, func(s *simulation) {
		opensm := s.bringUp(scriptPartitions)
		s.client().expectHealing(func() {
			kill(opensm)
			s.startManager(manager)
		})
	})
}

func TestClientRejoinsAfterAFailover(t *testing.T) {
	simulate(t, func(s *simulation) {
		master := s.bringUp(scriptPartitions)
		s.startManager(other)
		standby, err := s.portInfo(other)
		check(t, err)
		s.eventually(func() error {
			state, err := lab.Output(s.command(peer, "sminfo", fmt.Sprint(standby.LID)))
			if err == nil && !strings.Contains(state, "STANDBY") {
				err = errors.New(state)
			}
			return err
		})
		c := s.client()
		c.expectHealing(func() { kill(master) })
		if got := c.card.Info().SMLID; got != standby.LID {
			t.Errorf("the client asks LID %d, want %d", got, standby.LID)
		}
	})
}

func TestClientFollowsAMovedPKey(t *testing.T) {
	simulate(t, func(s *simulation) {
		opensm := s.bringUp("Default : ALL=full; open=0x10, ipoib : ALL=full;")
		c := s.client()
		membership, b := c.joinBroadcast(open)
		// A card raises this event; ibsim has none.
		change := func(conf string, done func(table []ib.PKey) bool) {
			s.reread(opensm, conf)
			s.eventually(func() error {
				info, err := c.card.Refresh()
				if err == nil && !done(info.PKeys) {
					err = fmt.Errorf("the table is still %v", info.Memberships())
				}
				return err
			})
			c.Notify(hermon.Event{Kind: hermon.EventPKeyChanged, Port: 1})
		}
		awaitHeld := func(want bool) {
			s.eventually(func() error {
				if _, held := membership.Group(); held != want {
					return fmt.Errorf("membership held: %t", held)
				}
				return nil
			})
		}

		change("Default : ALL=full; open=0x10, ipoib : 0x100005=full;", func(table []ib.PKey) bool { return table[1] == 0 })
		awaitHeld(false)
		change("Default : ALL=full; open=0x10, ipoib, indx0 : ALL=full;", func(table []ib.PKey) bool { return table[0] == open })
		awaitHeld(true)
		mgid := ipGroup(open, "239.1.2.3")
		c.join(b, mgid, subnet.RoleFull)
		s.awaitJoinState(mgid, ib.JoinFull)
		_, err := c.Path(t.Context(), open, peer.gid())
		check(t, err)
	})
}
