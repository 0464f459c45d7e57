package ipoib

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// peerLinger keeps a peer that nothing refers to while its last messages go out.
const peerLinger = 2 * time.Second

// A peer is a link address: a standard host, or an agent with all its pods.
type peer struct {
	destination
	lane    *lane
	pathMTU atomic.Uint32 // an ib.MTU, set by locate

	neighbours int
	inbound    int
	doubtedAt  time.Duration

	connection *connection
	connectAt  time.Duration // no attempt before then
	failures   int           // of connections, in a row
	isAgent    bool          // it has accepted one before
}

// peerAt returns the peer with a link address, or nil if there is no room for it.
func (l *lane) peerAt(address LinkAddr) *peer {
	p := l.peers[address]
	if p != nil {
		return p
	}
	if len(l.peers) >= maxPeers {
		l.drop(dropTableFull)
		l.evictNeighbour()
		return nil
	}
	p = &peer{lane: l}
	p.destination = destination{locator: p, address: address, lastUsed: l.worker.Now()}
	l.peers[address] = p
	l.sweepSoon()
	return p
}

func (p *peer) locate(ctx context.Context) (hermon.Address, error) {
	in := p.lane.in
	path, err := in.engine.Subnet.Path(ctx, in.config.PKey, p.address.GID)
	if err == nil {
		p.pathMTU.Store(uint32(path.MTU))
	}
	return path.Address, err
}

func (p *peer) located(err error, moved bool) {
	if err != nil {
		p.lane.in.log.WithError(err).WithField("peer", p.address.GID).Debug("Cannot get a path")
	}
	if moved {
		p.lane.hangUpOn(p)
	}
}

func (p *peer) undeliverable(*packet) { p.lane.drop(dropNoPath) }

func (p *peer) release() {}

// heardFrom notices that a peer has a new LID, of which only the peer is told.
func (p *peer) heardFrom(lid ib.LID) {
	if p.ah != nil && lid != 0 && p.route.DLID != lid && p.route.DLID != 0 {
		p.renewPath()
	}
}

// renewPath is limited in rate, since a port with several LIDs, or one behind a
// router, never sends from the LID that its path leads to.
func (p *peer) renewPath() {
	l := p.lane
	if now := l.worker.Now(); p.doubtedAt == 0 || now-p.doubtedAt >= locateRetry {
		p.doubtedAt = now
		l.in.engine.Subnet.ForgetPath(l.in.config.PKey, p.address.GID)
		p.doubt()
		l.checkWay(&p.destination)
	}
}

// sweepPeers returns how many peers have something that will expire.
func (l *lane) sweepPeers() (expiring int) {
	for address, p := range l.peers {
		switch {
		case p.connection != nil:
			p.connection.sweep()
		case p.neighbours+p.inbound > 0:
			continue
		case l.worker.Now()-p.lastUsed > peerLinger:
			l.retire(&p.destination)
			delete(l.peers, address)
		}
		expiring++
	}
	return expiring
}
