package stdhost

import (
	"fmt"
	"net/netip"
	"time"
)

// Linux's defaults.
const (
	reachableTime    = 30 * time.Second
	retransmitTime   = time.Second
	maxSolicitations = 3
	maxUnresolved    = 101
)

type neighbour struct {
	address    LinkAddress
	confirmed  time.Time
	soliciting bool
	waiting    [][]byte
}

func (n *neighbour) isResolved() bool { return n.address != LinkAddress{} }

// Everything in this file needs h.mu.

func (h *Host) sendUnicast(source, destination netip.Addr, frame []byte) {
	n := h.neighbours[destination]
	if n == nil {
		n = new(neighbour)
		h.neighbours[destination] = n
	}
	if n.isResolved() {
		h.transmit(n.address, frame)
	} else if len(n.waiting) < maxUnresolved {
		n.waiting = append(n.waiting, frame)
	}
	if !n.soliciting && time.Since(n.confirmed) > reachableTime {
		n.soliciting = true
		h.solicit(source, destination, n, maxSolicitations)
	}
}

// solicit asks everyone for a new neighbour, and a stale one itself.
func (h *Host) solicit(source, target netip.Addr, n *neighbour, tries int) {
	if tries == 0 {
		delete(h.neighbours, target)
		return
	}
	group, to := limitedBroadcast, n.address
	if target.Is6() {
		group = solicitedNodeGroup(target)
	}
	destination := target
	if !n.isResolved() {
		destination, to = group, h.groupAddress(group)
	}
	if target.Is4() {
		h.transmit(to, arp{operation: arpRequest, senderLink: h.address, sender: source, target: target}.frame())
	} else {
		h.transmit(to, nd{kind: solicitation, source: source, destination: destination, target: target, link: h.address}.frame())
	}
	h.after(retransmitTime, func() {
		if n.soliciting {
			h.solicit(source, target, n, tries-1)
		}
	})
}

// learn updates a neighbour that is in the table. Only an answer confirms one.
func (h *Host) learn(addr netip.Addr, address LinkAddress, isAnswer bool) {
	n := h.neighbours[addr]
	if n == nil {
		return
	}
	if isAnswer || !n.isResolved() {
		n.confirmed, n.soliciting = time.Now(), false
	}
	n.address = address
	for _, frame := range n.waiting {
		h.transmit(address, frame)
	}
	n.waiting = nil
}

// meet enters someone who has asked for the host.
func (h *Host) meet(addr netip.Addr, address LinkAddress) {
	if h.neighbours[addr] == nil {
		h.neighbours[addr] = new(neighbour)
	}
	h.learn(addr, address, false)
}

func (h *Host) answer(to LinkAddress, frame []byte) {
	h.after(h.answerDelay, func() { h.transmit(to, frame) })
}

func (h *Host) losesAnnouncement(addr netip.Addr) bool {
	if h.ignored[addr] >= h.toIgnore {
		return false
	}
	h.ignored[addr]++
	return true
}

// checkPeer refuses an address that Linux would take and then fail to reach.
func checkPeer(address LinkAddress) error {
	if address.QPN <= 1 || address.GID.IsMulticast() || address.GID.GUID() == 0 {
		return fmt.Errorf("nobody can be reached at %s", address)
	}
	return nil
}
