package ipoib

import (
	"net/netip"
	"sync"
	"time"
)

const (
	queryInterval = time.Minute
	// answerTime is short: the pods are on this machine, and nothing is congested.
	answerTime = 100 * time.Millisecond
	// reportLife survives one lost answer.
	reportLife = 2*queryInterval + time.Second
	// doubtLife is how long a doubtful listener has to answer a query.
	doubtLife = time.Second
)

type listener struct {
	expires time.Time
	shared  bool
}

// A listenerTable knows which pods listen to which groups. The bridge's own
// snooping cannot serve: it skips link-local groups, and one pod can switch it off.
type listenerTable struct {
	mu      sync.Mutex
	byPod   map[MAC]map[netip.Addr]listener
	timer   *time.Timer
	due     time.Time
	refused bool // a pod is past its limit, which has been logged
}

func (t *listenerTable) init() { t.byPod = make(map[MAC]map[netip.Addr]listener) }

// startListening joins the groups that hosts never report, and asks for the others,
// since pods may have outlived an earlier instance.
func (in *Instance) startListening() {
	in.want(allHosts, +1)
	in.want(allNodes, +1)
	in.lanes[0].do(in.query)
}

// snoop follows a pod's reports, which then go on to the fabric's routers.
func (l *lane) snoop(p *packet) {
	parseReport(p.payload(), func(group netip.Addr, interest interest) {
		if group.IsMulticast() && !group.Is4In6() && !group.IsInterfaceLocalMulticast() {
			l.noteInterest(p.source(), group, interest)
		}
	})
}

func (l *lane) noteInterest(pod MAC, group netip.Addr, interest interest) {
	in, t := l.in, &l.in.listeners
	t.mu.Lock()
	defer t.mu.Unlock()
	groups := t.byPod[pod]
	_, listens := groups[group]
	switch {
	case interest == interestLeave || interest == interestDoubt:
		if listens {
			in.dropListener(pod, group, interest == interestDoubt)
		}
		return
	case listens:
	case len(groups) >= maxGroupsPerPod:
		if l.drop(dropTableFull); !t.refused {
			in.log.WithField("pod", pod).Warnf("A pod has joined more than %d multicast groups: the rest get only this node's packets", maxGroupsPerPod)
		}
		t.refused = true
		return
	case !l.spend(l.budgetOf(pod).lookups):
		in.tendListenersIn(10 * doubtLife)
		return
	default:
		if groups == nil {
			groups = make(map[netip.Addr]listener)
			t.byPod[pod] = groups
		}
		in.want(group, +1)
	}
	groups[group] = listener{expires: time.Now().Add(reportLife), shared: interest == interestJoinShared}
	in.tendListenersIn(queryInterval)
}

// dropListener leaves a group at once, unless other pods' reports may have been
// silenced by this one's or the pod may still want some sources.
func (in *Instance) dropListener(pod MAC, group netip.Addr, doubtful bool) {
	groups := in.listeners.byPod[pod]
	if doubtful {
		if expires := time.Now().Add(doubtLife); expires.Before(groups[group].expires) {
			groups[group] = listener{expires: expires}
			in.tendListenersIn(answerTime)
		}
		return
	}
	if delete(groups, group); len(groups) == 0 {
		delete(in.listeners.byPod, pod)
	}
	in.want(group, -1)
}

func (in *Instance) forgetListener(pod MAC) {
	in.listeners.mu.Lock()
	defer in.listeners.mu.Unlock()
	for group, l := range in.listeners.byPod[pod] {
		in.dropListener(pod, group, l.shared)
	}
}

func (in *Instance) tendListenersIn(delay time.Duration) {
	t, due := &in.listeners, time.Now().Add(delay)
	if t.timer != nil && !due.Before(t.due) {
		return
	}
	if t.timer != nil {
		t.timer.Stop()
	}
	t.due, t.timer = due, time.AfterFunc(delay, func() { in.lanes[0].do(in.tendListeners) })
}

func (in *Instance) tendListeners() {
	in.query()
	t := &in.listeners
	t.mu.Lock()
	defer t.mu.Unlock()
	t.timer = nil
	for pod, groups := range t.byPod {
		for group, l := range groups {
			if left := time.Until(l.expires); left > 0 {
				in.tendListenersIn(min(left, queryInterval))
			} else {
				in.dropListener(pod, group, false)
			}
		}
	}
}

// query gives many pods longer to answer, since the bridge looks at each answer once for
// every port. They still do so within doubtLife.
func (in *Instance) query() {
	const podsPerAnswerTime, longest = 50, 6
	in.queryWithin(answerTime * time.Duration(min(1+len(in.addresses.pods())/podsPerAnswerTime, longest)))
}

func (in *Instance) queryWithin(answerTime time.Duration) {
	if in.lanes[0].paused {
		return
	}
	igmp, mld := generalQueries(answerTime)
	in.lanes[0].tellPods(multicastMAC(allHosts), typeIPv4, igmp)
	in.lanes[0].tellPods(multicastMAC(allNodes), typeIPv6, mld)
}

func (t *listenerTable) stopTimer() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.timer != nil {
		t.timer.Stop()
	}
}
