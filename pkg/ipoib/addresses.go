package ipoib

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// A tenure says how the instance holds an address.
type tenure uint8

const (
	tenureProbing  tenure = iota
	tenureReserved        // defended, and not given to a pod yet
	tenureAssigned
	tenureRouted  // behind the router, so the instance answers for it
	tenureLearned // a pod uses it of its own accord, and it may move away
)

type holding struct {
	tenure tenure
	pod    MAC
	// contested is closed when a rival for an address that is being probed shows up.
	contested chan struct{}
	rival     LinkAddr
	rivalSeen time.Time
	watched   bool
}

func (h *holding) isInUse() bool { return h.tenure >= tenureAssigned }

type allowance struct {
	prefixes []netip.Prefix
	learned  int
}

func (a *allowance) covers(addr netip.Addr) bool {
	return slices.ContainsFunc(a.prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}

// An addressTable knows which IP addresses are on this side of the fabric.
type addressTable struct {
	mu       sync.RWMutex
	held     map[netip.Addr]*holding
	allowed  map[MAC]*allowance
	nextHops map[MAC]netip.Addr
	departed map[netip.Addr]bool // were in use here, so pods may know them by a local MAC
	router   MAC
}

func (t *addressTable) init() {
	t.held = make(map[netip.Addr]*holding)
	t.allowed = make(map[MAC]*allowance)
	t.departed = make(map[netip.Addr]bool)
	t.nextHops = make(map[MAC]netip.Addr)
}

// podFor returns the bridge port that takes packets for addr.
func (t *addressTable) podFor(addr netip.Addr) (MAC, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.portOf(addr)
}

func (t *addressTable) portOf(addr netip.Addr) (MAC, bool) {
	if h := t.held[addr]; h != nil {
		return h.pod, h.isInUse()
	}
	return t.router, t.router != MAC{}
}

func (t *addressTable) is(addr netip.Addr, test func(*holding) bool) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	h := t.held[addr]
	return h != nil && test(h)
}

func (t *addressTable) isInUse(addr netip.Addr) bool { return t.is(addr, (*holding).isInUse) }

func (t *addressTable) isAssigned(addr netip.Addr) bool {
	return t.is(addr, func(h *holding) bool { return h.tenure == tenureAssigned })
}

// isLocal reports whether addr is certainly not to be found on the fabric.
func (t *addressTable) isLocal(addr netip.Addr) bool {
	return t.is(addr, func(h *holding) bool { return h.tenure != tenureProbing && h.tenure != tenureLearned })
}

func (t *addressTable) isAllowed(addr netip.Addr) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.anyAllows(addr)
}

func (t *addressTable) anyAllows(addr netip.Addr) bool {
	for _, a := range t.allowed {
		if a.covers(addr) {
			return true
		}
	}
	return false
}

func (t *addressTable) inUse() (addrs []netip.Addr) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for addr, h := range t.held {
		if h.isInUse() {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

func (t *addressTable) pods() []MAC {
	t.mu.RLock()
	defer t.mu.RUnlock()
	pods := make(map[MAC]struct{})
	for _, h := range t.held {
		if h.isInUse() {
			pods[h.pod] = struct{}{}
		}
	}
	return slices.Collect(maps.Keys(pods))
}

// advertisementFlags keeps the router flag on the node's own address: hosts drop
// their routes through a neighbour that advertises without it.
func (t *addressTable) advertisementFlags(addr netip.Addr) byte {
	if t.is(addr, func(h *holding) bool { return h.tenure == tenureAssigned && h.pod == t.router }) {
		return flagOverride | flagRouter
	}
	return flagOverride
}

// nextHop recovers the IPv6 address behind a MAC: the packet's destination, or a
// known gateway.
func (t *addressTable) nextHop(mac MAC, destination netip.Addr) (netip.Addr, bool) {
	if destination.Is6() && neighbourMAC(destination) == mac {
		return destination, true
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	addr, known := t.nextHops[mac]
	return addr, known
}

// askerFor returns an address of ours to put in a question about addr.
func (t *addressTable) askerFor(addr, preferred netip.Addr) netip.Addr {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if h := t.held[preferred]; h != nil && h.isInUse() && preferred.Is4() == addr.Is4() {
		return preferred
	}
	for own, h := range t.held {
		if h.isInUse() && own.Is4() == addr.Is4() {
			return own
		}
	}
	return unspecifiedLike(addr)
}

// learn notes that a pod speaks for an address that it is allowed, and reports
// whether that is news.
func (t *addressTable) learn(addr netip.Addr, pod MAC) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	a, h := t.allowed[pod], t.held[addr]
	if a == nil || !a.covers(addr) || !isHostAddress(addr) || a.learned >= maxLearnedPerPod ||
		h != nil && (h.tenure != tenureLearned || h.pod == pod) {
		return false
	}
	t.remove(addr)
	t.held[addr] = &holding{tenure: tenureLearned, pod: pod}
	a.learned++
	return true
}

func (t *addressTable) remove(addr netip.Addr) (removed *holding) {
	h := t.held[addr]
	if h != nil && h.tenure == tenureLearned {
		t.allowed[h.pod].learned--
	}
	if h != nil && h.isInUse() {
		if len(t.departed) >= maxDeparted {
			clear(t.departed) // the pods' own probes find out, later
		}
		t.departed[addr] = true
	}
	delete(t.held, addr)
	return h
}

// A verdict says what to do about ARP or ND from the fabric.
type verdict struct {
	pod      MAC  // who is to see it; zero for nobody
	answer   bool // the instance answers the question itself
	conflict bool // the sender uses an address of ours
}

func (t *addressTable) judge(r resolution, sender, own LinkAddr) verdict {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch h := t.held[r.subject]; {
	case h == nil:
	case h.tenure == tenureLearned:
		t.remove(r.subject)
	case h.tenure == tenureProbing:
		h.contest(sender)
	default:
		h.contest(sender)
		return verdict{conflict: true, answer: r.asks == r.subject}
	}

	// A remote address keeps its MAC wherever it goes, so this is rarely news to pods. And
	// when a full node restarts, each of them would get it some 3,000 times.
	if r.announces && !t.departed[r.subject] && !t.anyAllows(r.subject) {
		return verdict{}
	}
	if r.isForAll() {
		return verdict{pod: broadcastMAC}
	}
	if !r.asks.IsValid() {
		pod, _ := t.portOf(r.to)
		if r.to.IsUnspecified() || pod == (MAC{}) && t.anyAllows(r.to) { // for a pod that probes, or is yet to be heard of
			pod = broadcastMAC
		}
		return verdict{pod: pod}
	}
	switch h := t.held[r.asks]; {
	case h == nil && t.anyAllows(r.asks):
		return verdict{pod: broadcastMAC}
	case h == nil:
		return verdict{}
	case h.tenure == tenureProbing:
		// Of two that probe at once, the lower link address gets the IP address.
		if r.isProbe() && sender.compare(own) < 0 {
			h.contest(sender)
			return verdict{}
		}
		return verdict{answer: r.isProbe()}
	case h.tenure == tenureLearned || h.tenure == tenureAssigned && !r.isProbe():
		return verdict{pod: h.pod}
	default:
		return verdict{answer: r.isProbe() || h.tenure == tenureRouted}
	}
}

func (h *holding) contest(rival LinkAddr) {
	if h.rivalSeen.IsZero() && h.contested != nil {
		close(h.contested)
	}
	h.rival, h.rivalSeen = rival, time.Now()
}
