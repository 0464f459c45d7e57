package soft_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func TestPartitionsAndMembership(t *testing.T) {
	f := fabrictest.Start(t, "Default=0x7fff: ALL=full; one=0x10: 0x100001=full, 0x100002=limited, 0x100003=limited;")
	full, limited, other := newHost(t, f.Port(t, guidA)).ud(0x10), newHost(t, f.Port(t, guidB)).ud(0x10), newHost(t, f.Port(t, guidC)).ud(0x10)
	outsider := newHost(t, f.Port(t, guidA)).ud(ib.DefaultPKey)

	limited.reaches(full)
	full.reaches(full)
	for i, sender := range []*end{other, limited, outsider} {
		sender.send(limited.address(), "refused")
		awaitDrops(t, f, guidB, "pkey", uint64(i+1))
	}
	full.reaches(limited)

	x, _ := connect(other.host, limited.host, 0x10)
	x.post(destination{}, "refused")
	x.awaitSend(hermon.StatusRetryExceeded)
}

func TestQueuePairFollowsItsPKeyIndex(t *testing.T) {
	f := fabrictest.Start(t, "one=0x10: ALL=full;")
	a, b := newHost(t, f.Port(t, guidA)).ud(0x10), newHost(t, f.Port(t, guidB)).ud(0x10)
	a.reaches(b)
	f.SetPartitions(fabrictest.Partitions(t, "one=0x10: 0x100001=full;"))
	b.awaitEvent(hermon.EventPKeyChanged)
	a.send(b.address(), "refused")
	awaitDrops(t, f, guidB, "pkey", 1)
}

func TestStaleQPNReachesNobody(t *testing.T) {
	f, hostA, hostB := twoHosts(t)
	a, old := hostA.ud(ib.DefaultPKey), hostB.ud(ib.DefaultPKey)
	stale := old.address()
	check(t, old.qp.Close())
	// The last of these takes the place of the old one in the card's table.
	for range hostB.port.Device().Info().MaxQPs - 1 {
		config := hermon.QPConfig{Type: hermon.UD, Depths: hermon.Depths{Send: 1, Receive: 1}, SendCQ: hostB.sendCQ, ReceiveCQ: hostB.sendCQ}
		check(t, must(hostB.pd.CreateQP(config)).Close())
	}
	b := hostB.ud(ib.DefaultPKey)
	if size := ib.QPN(hostB.port.Device().Info().MaxQPs); b.qp.Number() == stale.QPN || b.qp.Number()%size != stale.QPN%size {
		t.Fatalf("QPN %s is not the next generation of %s", b.qp.Number(), stale.QPN)
	}
	a.send(stale, "stale")
	awaitDrops(t, f, guidB, "no_qp", 1)
	a.reaches(b)
}

func TestReliableUnderLossAndDelay(t *testing.T) {
	f, hostA, hostB := twoHosts(t)
	a, b := connect(hostA, hostB, ib.DefaultPKey)
	check(t, f.Impair(0.03, time.Millisecond))
	message := func(i int) string { return fmt.Sprint(i, strings.Repeat(".", i*37%4000)) }
	for start := 0; start < 1000; start += 20 {
		for i := range 20 {
			a.post(destination{}, message(start+i))
		}
		for i := range 20 {
			b.expect(message(start + i))
			a.awaitSend(hermon.StatusSuccess)
		}
	}
	awaitDrops(t, f, guidA, "loss", 1)
	awaitDrops(t, f, guidB, "sequence", 1)
}

func TestDelayHoldsPacketsBack(t *testing.T) {
	f, a, b := twoHosts(t)
	const delay = 50 * time.Millisecond
	check(t, f.Impair(0, delay))
	x, y := a.ud(ib.DefaultPKey), b.ud(ib.DefaultPKey)
	start := time.Now()
	if x.reaches(y); time.Since(start) < delay {
		t.Errorf("the packet came after %s", time.Since(start))
	}
}

// More is posted than a link holds, and than the receiver has buffers for.
func TestBackPressureLosesNothing(t *testing.T) {
	_, hostA, hostB := twoHosts(t)
	a, b := connect(hostA, hostB, ib.DefaultPKey)
	var requests []hermon.Send
	for i := range depth {
		requests = append(requests, a.request(destination{}, fmt.Append(nil, i)))
	}
	for range 8 {
		must(a.qp.PostSend(requests))
	}
	for i := range 8 * depth {
		b.expect(fmt.Sprint(i % depth))
	}
	for range 8 * depth {
		a.awaitSend(hermon.StatusSuccess)
	}
}

// Under the race detector, this also shows that it sees the order that packets give.
func TestSleepersPlayPingPong(t *testing.T) {
	_, hostA, hostB := twoHosts(t)
	a, b := connect(hostA, hostB, ib.DefaultPKey)
	const rounds = 2000
	ball, done := 0, make(chan struct{})
	go func() {
		defer close(done)
		for range rounds {
			b.expect("ping")
			ball++
			b.send(destination{}, "pong")
		}
	}()
	for range rounds {
		ball++
		a.send(destination{}, "ping")
		a.expect("pong")
	}
	if <-done; ball != 2*rounds {
		t.Errorf("the ball was hit %d times", ball)
	}
}

func TestDozingClockStillNudges(t *testing.T) {
	_, a, b := twoHosts(t)
	x, y := connect(a, b, ib.DefaultPKey)
	for range 3 {
		for start := time.Now(); time.Since(start) < 50*time.Millisecond; {
			x.post(y.address(), "calm")
			y.expect("calm")
			x.awaitSend(hermon.StatusSuccess)
		}
		x.reaches(y) // whose host does not poll until the send is over
	}
}

func TestModeration(t *testing.T) {
	_, hostA, hostB := twoHosts(t)
	moderation := hermon.Moderation{Count: 4, Period: 60 * time.Millisecond}
	hostB.receiveCQ = own(t, must(hostB.port.Device().CreateCQ(hermon.CQConfig{Size: depth, Channel: hostB.channel, Moderation: moderation})))
	a, b := hostA.ud(ib.DefaultPKey), hostB.ud(ib.DefaultPKey)

	check(t, b.receiveCQ.Arm())
	start := time.Now()
	a.post(b.address(), "held")
	if !isReadable(b.channel.FD(), deadline) || time.Since(start) < moderation.Period {
		t.Errorf("one completion was signalled after %s", time.Since(start))
	}
	check(t, b.channel.Drain())
	b.expect("held")
	a.awaitSend(hermon.StatusSuccess)

	check(t, b.receiveCQ.Arm())
	pump(a, b, moderation.Count, 1)()
	if !isReadable(b.channel.FD(), 0) {
		t.Errorf("%d completions were not signalled at once", moderation.Count)
	}
}

func TestPacketsAllocateNothing(t *testing.T) {
	_, hostA, hostB := twoHosts(t)
	x, y := connect(hostA, hostB, ib.DefaultPKey)
	for _, pair := range [][2]*end{{x, y}, {hostA.ud(ib.DefaultPKey), hostB.ud(ib.DefaultPKey)}} {
		pair[0].reaches(pair[1])
		if allocations := testing.AllocsPerRun(200, pump(pair[0], pair[1], 8, 1000)); allocations > 0 {
			t.Errorf("%s: %v allocations for each batch", pair[0].qp.Granted().Type, allocations)
		}
	}
}

// pump returns a function that moves one batch from a to b, by polling alone.
func pump(a, b *end, count, size int) func() {
	sends, receives, done := make([]hermon.Send, count), make([]hermon.Receive, count), make([]hermon.Completion, count)
	for i := range sends {
		sends[i] = a.request(b.address(), make([]byte, size))
		sends[i].Signaled = i == count-1
	}
	return func() {
		must(a.qp.PostSend(sends))
		for n := 0; n < count; {
			n += must(b.receiveCQ.Poll(done[n:]))
		}
		for i, c := range done {
			receives[i] = hermon.Receive{ID: c.ID, Buffer: b.mr.Span(b.slot(c.ID))}
		}
		must(b.qp.PostReceive(receives))
		for n := 0; n == 0; {
			n = must(a.sendCQ.Poll(done))
		}
	}
}

func BenchmarkDatagrams(b *testing.B) {
	const batch = 32
	for _, size := range []int{64, 2048} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			_, x, y := twoHosts(b)
			move := pump(x.ud(ib.DefaultPKey), y.ud(ib.DefaultPKey), batch, size)
			b.SetBytes(int64(batch * size))
			for b.Loop() {
				move()
			}
		})
	}
}
