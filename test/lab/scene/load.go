package scene

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/test/lab"
)

// A Pinger sends an echo request at a steady pace and times each answer.
type Pinger struct {
	name string

	mu         sync.Mutex
	sent       []time.Time
	answered   []time.Time // zero until then
	duplicates int
}

// StartPing returns once answers come.
func StartPing(t *testing.T, from *lab.Pod, to netip.Addr, pace time.Duration) *Pinger {
	t.Helper()
	network, request, reply := "ip4:icmp", icmp.Type(ipv4.ICMPTypeEcho), byte(ipv4.ICMPTypeEchoReply)
	if to.Is6() {
		network, request, reply = "ip6:ipv6-icmp", ipv6.ICMPTypeEchoRequest, byte(ipv6.ICMPTypeEchoReply)
	}
	conn, err := from.Dial(t.Context(), network, to.String())
	Must(t, err)
	raw := conn.(*net.IPConn)
	Must(t, raw.SetReadBuffer(4<<20))
	p := &Pinger{name: fmt.Sprint("ping from ", from.Name, " to ", to)}
	var running sync.WaitGroup
	running.Go(func() {
		for ticks := time.Tick(pace); t.Context().Err() == nil; <-ticks {
			p.mu.Lock()
			number := binary.BigEndian.AppendUint32(nil, uint32(len(p.sent)))
			p.sent, p.answered = append(p.sent, time.Now()), append(p.answered, time.Time{})
			p.mu.Unlock()
			message, _ := (&icmp.Message{Type: request, Body: &icmp.Echo{Data: number}}).Marshal(nil)
			_, _ = raw.Write(message) // a failure shows as a loss
		}
	})
	running.Go(func() {
		const numberAt = 8
		for buffer := make([]byte, 1500); t.Context().Err() == nil; {
			if n, _, err := raw.ReadFrom(buffer); err == nil && n == numberAt+4 && buffer[0] == reply {
				p.note(int(binary.BigEndian.Uint32(buffer[numberAt:])))
			}
		}
	})
	t.Cleanup(func() { conn.Close(); running.Wait() })
	p.AnswerAfter(t, time.Now())
	return p
}

func (p *Pinger) note(number int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.answered[number].IsZero() {
		p.answered[number] = time.Now()
	} else {
		p.duplicates++
	}
}

// AnswerAfter waits for the first answer to a request sent after since, and returns
// when it came.
func (p *Pinger) AnswerAfter(t *testing.T, since time.Time) (first time.Time) {
	t.Helper()
	Must(t, lab.Eventually(func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		for i := len(p.sent) - 1; i >= 0 && p.sent[i].After(since); i-- {
			if at := p.answered[i]; !at.IsZero() && (first.IsZero() || at.Before(first)) {
				first = at
			}
		}
		if first.IsZero() {
			return errors.New(p.name + " gets no answer")
		}
		return nil
	}))
	return first
}

// Since returns the longest that a request waited for its own answer or a later
// one's, and how many had none. A duplicate at any time fails the test.
func (p *Pinger) Since(t *testing.T, start time.Time) (pause time.Duration, lost int) {
	t.Helper()
	end := time.Now()
	next := p.AnswerAfter(t, end)
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := len(p.sent) - 1; i >= 0 && p.sent[i].After(start); i-- {
		if p.sent[i].After(end) {
			continue
		}
		if at := p.answered[i]; at.IsZero() {
			lost++
		} else if at.Before(next) {
			next = at
		}
		pause = max(pause, next.Sub(p.sent[i]))
	}
	if p.duplicates > 0 {
		t.Errorf("%s had %d duplicates", p.name, p.duplicates)
	}
	return pause, lost
}

// startStream sends over one TCP connection until the test ends, and then checks that
// all of it arrived. It leaves the processors to what is being timed.
func startStream(t *testing.T, from, to *lab.Pod, addr netip.Addr, pace time.Duration) {
	t.Helper()
	listener, err := to.ListenTCP(netip.AddrPortFrom(addr, 0))
	Must(t, err)
	defer listener.Close()
	out, err := from.Dial(Patient(t), "tcp", listener.Addr().String())
	Must(t, err)
	in, err := listener.Accept()
	Must(t, err)

	ctx, stop := context.WithCancel(context.Background())
	sent, received := crc32.NewIEEE(), crc32.NewIEEE()
	var ends errgroup.Group
	ends.Go(func() error {
		defer out.Close()
		random, chunk := rand.NewChaCha8([32]byte{}), make([]byte, 96<<10)
		for ticks := time.Tick(10 * pace); ctx.Err() == nil; <-ticks {
			_, _ = random.Read(chunk[:64])
			if _, err := io.MultiWriter(out, sent).Write(chunk); err != nil {
				return err
			}
		}
		return nil
	})
	ends.Go(func() error {
		defer in.Close()
		_, err := io.Copy(received, in)
		return err
	})
	t.Cleanup(func() {
		stop()
		deadline := time.Now().Add(lab.Patience)
		_, _ = out.SetDeadline(deadline), in.SetDeadline(deadline) // either may have finished
		if err := ends.Wait(); err != nil || sent.Sum32() != received.Sum32() {
			t.Errorf("TCP from %s to %s sent %#x and delivered %#x: %v", from.Name, addr, sent.Sum32(), received.Sum32(), err)
		}
	})
}

// A Load is a ping and a stream in each IP family, the streams running against each
// other.
type Load []*Pinger

// StartLoad keeps up a Load until the test ends. pace is the time between pings.
func StartLoad(t *testing.T, a, b *lab.Pod, pace time.Duration) Load {
	t.Helper()
	pings := Load{StartPing(t, a, b.IPv4(), pace), StartPing(t, b, a.IPv6(), pace)}
	startStream(t, b, a, a.IPv4(), pace)
	startStream(t, a, b, b.IPv6(), pace)
	return pings
}

// Since is Pinger.Since for all of the pings.
func (l Load) Since(t *testing.T, start time.Time) (pause time.Duration, lost int) {
	t.Helper()
	for _, p := range l {
		longest, unanswered := p.Since(t, start)
		pause, lost = max(pause, longest), lost+unanswered
	}
	return pause, lost
}
