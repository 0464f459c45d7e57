package ipoib

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"
)

// An upgrade runs two instances on one uplink, in two processes:
//
//	old                          new
//	Bequeath ──────────────────▶ Start with Config.Inheritance, Assign, Prepare
//	Pause    ──────────────────▶ Resume: reads the uplinks, announces its link address
//	Close, after HandoverLinger and with the memberships abandoned to the new one
//
// A paused instance still delivers the unicast that peers send to its link
// address, so nothing is lost while they learn the new one. Multicast reaches both,
// and only the one that is not paused delivers it.

// HandoverLinger outlasts the new instance's announcements.
const HandoverLinger = 2500 * time.Millisecond

// maxInherited bounds the neighbours passed on. The others are found again on use.
const maxInherited = 4096

// An Inheritance is what an instance has learned, and its successor would
// otherwise have to ask for while packets wait.
type Inheritance struct {
	// Senders are the old queue pairs, whose multicast the bridge has seen already.
	Senders    []LinkAddr        `json:"senders"`
	Neighbours []NeighbourStatus `json:"neighbours"`
	// Learned lists the allowed addresses in use, and Groups the joined ones, by pod.
	Learned   map[MAC][]netip.Addr `json:"learned"`
	Groups    map[MAC][]netip.Addr `json:"groups"`
	Conflicts []ConflictError      `json:"conflicts"`
}

// Bequeath returns the instance's inheritance and changes nothing.
func (in *Instance) Bequeath() Inheritance {
	legacy := Inheritance{Learned: make(map[MAC][]netip.Addr), Groups: make(map[MAC][]netip.Addr)}
	seen := make(map[netip.Addr]bool)
	in.callLanes(func(l *lane) {
		legacy.Senders = append(legacy.Senders, LinkAddr{QPN: l.datagrams.QP.Number(), GID: l.link.address.GID})
		for _, n := range l.neighbours {
			if n.peer != nil && !seen[n.addr] && l.worker.Now()-n.lastUsed < sendGroupIdle && len(seen) < maxInherited {
				seen[n.addr] = true
				legacy.Neighbours = append(legacy.Neighbours, n.status())
			}
		}
	})
	in.addresses.mu.RLock()
	for addr, h := range in.addresses.held {
		if h.tenure == tenureLearned {
			legacy.Learned[h.pod] = append(legacy.Learned[h.pod], addr)
		} else if h.hasRival() {
			legacy.Conflicts = append(legacy.Conflicts, ConflictError{Addr: addr, Holder: h.rival})
		}
	}
	in.addresses.mu.RUnlock()
	in.listeners.mu.Lock()
	defer in.listeners.mu.Unlock()
	for pod, groups := range in.listeners.byPod {
		for group := range groups {
			legacy.Groups[pod] = append(legacy.Groups[pod], group)
		}
	}
	return legacy
}

// Prepare takes up Config.Inheritance, once the pods' addresses and allowances are
// set. It returns when the paths and groups in use have been looked up, or ctx ends.
func (in *Instance) Prepare(ctx context.Context) {
	legacy := in.config.Inheritance
	for pod, addrs := range legacy.Learned {
		for _, addr := range addrs {
			in.addresses.learn(addr, pod)
		}
	}
	var joined []netip.Addr
	in.callLanes(func(l *lane) {
		for _, n := range legacy.Neighbours {
			if l.learn(n.Addr, n.Address, 0, true); l.peers[n.Address] != nil {
				l.checkWay(&l.peers[n.Address].destination)
			}
		}
		if l.number > 0 {
			return
		}
		for _, conflict := range legacy.Conflicts {
			if in.addresses.judge(resolution{subject: conflict.Addr}, conflict.Holder, l.link.address).conflict {
				in.watchConflict(conflict.Addr)
			}
		}
		for pod, groups := range legacy.Groups {
			for _, group := range groups {
				l.noteInterest(pod, group, interestJoin)
			}
			joined = append(joined, groups...)
		}
	})
	for _, group := range joined {
		_ = in.awaitJoined(ctx, group) // a group that fails is tried again, as at any time
	}
	for locating := true; locating && sleep(ctx, time.Millisecond); {
		locating = false
		in.callLanes(func(l *lane) {
			for _, p := range l.peers {
				locating = locating || p.locating
			}
		})
	}
}

// Pause stops reading the uplinks and speaking for the pods.
func (in *Instance) Pause() {
	in.callLanes(func(l *lane) {
		l.worker.RemoveUplink(l.uplink)
		l.worker.Settle()
		l.paused = true
	})
}

// ReplaceUplinks gives a paused instance as many other uplinks as it had.
func (in *Instance) ReplaceUplinks(uplinks []Uplink) {
	in.callLanes(func(l *lane) { l.uplink = uplinks[l.number] })
}

// Resume starts an instance that was paused or has an inheritance. Nobody else may
// be reading its uplinks.
func (in *Instance) Resume() (err error) {
	in.callLanes(func(l *lane) {
		if l.paused {
			l.worker.Settle() // multicast from before now was the other instance's
			l.paused = false
			err = errors.Join(err, l.worker.AddUplink(l.uplink, l))
		}
	})
	in.announceAll()
	in.lanes[0].do(func() { in.queryWithin(HandoverLinger) }) // only the latest changes are unknown
	return err
}

func (in *Instance) isPredecessor(sender LinkAddr) bool {
	return in.config.Inheritance != nil && slices.Contains(in.config.Inheritance.Senders, sender)
}
