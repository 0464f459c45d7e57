package hermontest

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
)

// signaled reports whether the channel becomes readable in time.
func signaled(t *testing.T, channel *hermon.Channel, within time.Duration) bool {
	t.Helper()
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(channel.FD()), Events: unix.POLLIN}}, int(within.Milliseconds()))
		if !errors.Is(err, unix.EINTR) {
			check(t, err)
			return ready > 0
		}
	}
}

// listener makes a pair whose receiver signals on a channel.
func listener(kind hermon.QPType, a, b *host, moderation hermon.Moderation) (from, to *endpoint, channel *hermon.Channel) {
	b.t.Helper()
	channel = keep(b.device.CreateChannel())(b.t)
	config := b.config(kind)
	config.ReceiveCQ = keep(b.device.CreateCQ(hermon.CQConfig{Size: depth, Channel: channel, Moderation: moderation}))(b.t)
	from, to = connect(a.endpoint(a.config(kind)), b.endpoint(config))
	return from, to, channel
}

// wantWakeUp arms the receiver's queue and expects one message to signal it.
func wantWakeUp(from, to *endpoint, channel *hermon.Channel) {
	to.t.Helper()
	offered := to.offer(1, 100)
	check(to.t, to.Granted().ReceiveCQ.Arm())
	message := from.send(100)
	if !signaled(to.t, channel, patience) {
		to.t.Fatal("an armed queue gave no signal")
	}
	to.wantMessage(offered, 0, message)
}

func testChannel(t *testing.T, a, b *host) {
	wantError(t, "arming without a channel", a.cq().Arm(), hermon.ErrInvalid)
	for _, kind := range []hermon.QPType{hermon.UD, hermon.RC} {
		from, to, channel := listener(kind, a, b, hermon.Moderation{})
		check(t, channel.Drain()) // with nothing pending
		for range 3 {
			wantWakeUp(from, to, channel)
			// A stray signal is allowed, but a sleeper must come to rest.
			eventually(t, "an unarmed queue to stay silent", func() bool {
				check(t, channel.Drain())
				exchange(from, to)
				return !signaled(t, channel, quiet/5)
			})
		}
		// A signal that nobody took must not hold up closing, or haunt Drain.
		wantWakeUp(from, to, channel)
		check(t, to.Close())
		check(t, to.Granted().ReceiveCQ.Close())
		check(t, channel.Drain())
	}
}

func testModeration(t *testing.T, a, b *host) {
	limit := b.device.Info().MaxModeration
	for _, asked := range []hermon.Moderation{{Count: 16, Period: 50 * time.Microsecond}, {Count: 1 << 30, Period: time.Hour}} {
		from, to, channel := listener(hermon.UD, a, b, asked)
		want := hermon.Moderation{Count: min(asked.Count, limit.Count), Period: min(asked.Period, limit.Period)}
		if got := to.Granted().ReceiveCQ.Granted().Moderation; got != want {
			t.Errorf("asked for %+v of a card that can do %+v, and got %+v", asked, limit, got)
		}
		wantWakeUp(from, to, channel) // a lone completion signals after the period
	}
}
