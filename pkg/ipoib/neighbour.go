package ipoib

import (
	"net/netip"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// solicitDelays are the waits after each of the instance's own questions. Pods
// resolve their neighbours themselves, so these are needed after a restart mostly.
var solicitDelays = [...]time.Duration{50 * time.Millisecond, 250 * time.Millisecond, time.Second, time.Second}

// A neighbour is a remote next hop.
type neighbour struct {
	addr      netip.Addr
	peer      *peer // nil until it has answered
	held      holdQueue
	lastUsed  time.Duration
	attractAt time.Duration
}

// discoverNeighbour starts to look for a next hop that a pod knows and the lane
// does not.
func (l *lane) discoverNeighbour(p *packet) *neighbour {
	var source, destination netip.Addr
	if p.etherType() != typeARP {
		source, destination = ipAddresses(p.payload())
	}
	addr, known := ipv4Of(p.destination())
	if !known {
		addr, known = l.in.addresses.nextHop(p.destination(), destination)
	}
	switch {
	case !known || !isHostAddress(addr) || l.in.addresses.isLocal(addr):
		l.drop(dropNoNeighbour)
		return nil
	case l.unresolved >= maxUnresolved:
		l.drop(dropTableFull)
		return nil
	case !l.spend(l.budgetOf(p.source()).resolutions):
		return nil
	}
	n := l.addNeighbour(addr)
	l.solicit(n, source, 0)
	return n
}

func isHostAddress(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() && !addr.Is4In6() || addr.IsLinkLocalUnicast()
}

func (l *lane) addNeighbour(addr netip.Addr) *neighbour {
	if len(l.neighbours) >= maxNeighbours {
		l.evictNeighbour()
	}
	n := &neighbour{addr: addr, lastUsed: l.worker.Now()}
	l.neighbours[neighbourMAC(addr)] = n
	l.unresolved++
	return n
}

func (l *lane) solicit(n *neighbour, asker netip.Addr, attempt int) {
	if attempt == len(solicitDelays) {
		l.forgetNeighbour(n)
		return
	}
	l.ask(n.addr, l.in.addresses.askerFor(n.addr, asker))
	l.after(solicitDelays[attempt], func() {
		if n.peer == nil && l.neighbours[neighbourMAC(n.addr)] == n {
			l.solicit(n, asker, attempt+1)
		}
	})
}

// resolicit asks again for the addresses behind a peer that has stopped answering.
// It may have a new link address whose announcement we missed.
func (l *lane) resolicit(p *peer) {
	for _, n := range l.neighbours {
		if n.peer == p && l.worker.Now()-n.lastUsed < connectionIdle {
			l.ask(n.addr, l.in.addresses.askerFor(n.addr, netip.Addr{}))
		}
	}
}

// learn records where an address is. Unless wanted, it only corrects what it knew.
func (l *lane) learn(addr netip.Addr, at LinkAddr, lid ib.LID, wanted bool) {
	n := l.neighbours[neighbourMAC(addr)]
	if n == nil && !wanted {
		if p := l.peers[at]; p != nil {
			p.heardFrom(lid)
		}
		return
	}
	p := l.peerAt(at)
	if p == nil {
		return
	}
	if n == nil {
		n = l.addNeighbour(addr)
	}
	p.heardFrom(lid)
	if old := n.peer; old != p {
		n.peer = p
		p.neighbours++
		l.leavePeer(old)
		l.replay(&n.held, l.route)
	}
}

func (l *lane) leavePeer(p *peer) {
	if p == nil {
		l.unresolved--
		return
	}
	if p.neighbours--; p.neighbours == 0 {
		if p.connection != nil {
			p.connection.finish()
		}
		l.sweepSoon()
	}
}

func (l *lane) forgetNeighbour(n *neighbour) {
	delete(l.neighbours, neighbourMAC(n.addr))
	l.discard(&n.held, dropNoNeighbour)
	l.leavePeer(n.peer)
}

// evictNeighbour forgets the longest unused of a few, which map order picks at random.
func (l *lane) evictNeighbour() {
	var oldest *neighbour
	sampled := 0
	for _, n := range l.neighbours {
		if oldest == nil || n.lastUsed < oldest.lastUsed {
			oldest = n
		}
		if sampled++; sampled == 8 {
			break
		}
	}
	if oldest != nil {
		l.forgetNeighbour(oldest)
	}
}
