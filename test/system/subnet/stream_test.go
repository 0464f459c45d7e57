//go:build system

package subnet

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
	"github.com/ib-cni/ib-cni/test/stdhost"
)

const (
	streamInterval = 5 * time.Millisecond
	// steadyRun datagrams in a row show that a stream flows. They take longer than a
	// fault does to reach a card.
	steadyRun = 50
)

// background runs a task until the test ends, when conn is closed under it.
func background(t *testing.T, conn io.Closer, task func(context.Context)) {
	var running sync.WaitGroup
	running.Go(func() { task(t.Context()) })
	t.Cleanup(func() {
		conn.Close()
		running.Wait()
	})
}

func bind(t *testing.T, in *lab.Namespace, addr netip.Addr) *net.UDPConn {
	t.Helper()
	conn, err := in.ListenUDP(netip.AddrPortFrom(addr, 0))
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func localAddr(conn *net.UDPConn) netip.AddrPort { return conn.LocalAddr().(*net.UDPAddr).AddrPort() }

// join joins a group on the one link of a pod or a standard host. Closing the socket leaves it.
func join(t *testing.T, in *lab.Namespace, group netip.AddrPort) (conn *net.UDPConn) {
	t.Helper()
	must(t, in.Do(func() error {
		links, err := net.Interfaces()
		if err != nil {
			return err
		}
		at := slices.IndexFunc(links, func(link net.Interface) bool { return link.Name == "eth0" || link.Name == stdhost.Interface })
		conn, err = net.ListenMulticastUDP("udp", &links[at], net.UDPAddrFromAddrPort(group))
		return err
	}))
	t.Cleanup(func() { conn.Close() })
	return conn
}

// addrLike returns the pod's address of the IP family of other.
func addrLike(pod *lab.Pod, other netip.Addr) netip.Addr {
	if other.Is4() {
		return pod.IPv4()
	}
	return pod.IPv6()
}

// emit sends numbered datagrams until the test ends or conn is closed.
func emit(t *testing.T, conn *net.UDPConn, to netip.AddrPort) {
	background(t, conn, func(ctx context.Context) {
		for number := uint64(0); ctx.Err() == nil; number++ {
			datagram := binary.BigEndian.AppendUint64(nil, number)
			datagram = binary.BigEndian.AppendUint64(datagram, uint64(time.Since(epoch)))
			// Any other failure is a loss, which the receiver sees.
			if _, err := conn.WriteToUDPAddrPort(datagram, to); errors.Is(err, net.ErrClosed) {
				return
			}
			time.Sleep(streamInterval)
		}
	})
}

var epoch = time.Now()

type arrival struct {
	number        uint64
	sent, arrived time.Time
}

// A stream records what one socket gets from one emit.
type stream struct {
	name     string
	mu       sync.Mutex
	arrivals []arrival
}

func record(t *testing.T, name string, conn *net.UDPConn) *stream {
	s := &stream{name: name}
	background(t, conn, func(context.Context) {
		for datagram := make([]byte, 16); ; {
			if _, err := conn.Read(datagram); err != nil {
				return
			}
			sent := epoch.Add(time.Duration(binary.BigEndian.Uint64(datagram[8:])))
			s.mu.Lock()
			s.arrivals = append(s.arrivals, arrival{binary.BigEndian.Uint64(datagram), sent, time.Now()})
			s.mu.Unlock()
		}
	})
	return s
}

func echoStream(t *testing.T, from, to *lab.Pod, addr netip.Addr) *stream {
	server, client := bind(t, to.Namespace, addr), bind(t, from.Namespace, addrLike(from, addr))
	background(t, server, func(context.Context) {
		for datagram := make([]byte, 16); ; {
			_, peer, err := server.ReadFromUDPAddrPort(datagram)
			if err != nil {
				return
			}
			_, _ = server.WriteToUDPAddrPort(datagram, peer) // the client sees the loss
		}
	})
	emit(t, client, localAddr(server))
	return record(t, fmt.Sprintf("echo from %s to %s", from.Name, addr), client)
}

func groupStream(t *testing.T, from, to *lab.Pod, group netip.Addr) *stream {
	target := netip.AddrPortFrom(group, from.Node.Lab.NextPort())
	emit(t, bind(t, from.Namespace, addrLike(from, group)), target)
	return record(t, fmt.Sprintf("group %s from %s", group, from.Name), join(t, to.Namespace, target))
}

func (s *stream) sentSince(start time.Time) []arrival {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.arrivals), func(a arrival) bool { return a.sent.Before(start) })
}

// awaitSteady returns how long after start the stream began to flow without a break.
func (s *stream) awaitSteady(t *testing.T, start time.Time) (delay time.Duration) {
	t.Helper()
	await(t, func() error {
		arrivals, first := s.sentSince(start), 0
		for i := 1; i < len(arrivals); i++ {
			if arrivals[i].number != arrivals[i-1].number+1 {
				first = i
			} else if i-first == steadyRun {
				delay = arrivals[first].arrived.Sub(start)
				return nil
			}
		}
		return fmt.Errorf("%s does not flow: %d datagrams have come, the last %d in a row", s.name, len(arrivals), len(arrivals)-first)
	})
	return delay
}

// awaitSteady returns the delay of the last stream to flow.
func awaitSteady(t *testing.T, start time.Time, streams ...*stream) (longest time.Duration, name string) {
	t.Helper()
	for _, s := range streams {
		if delay := s.awaitSteady(t, start); delay > longest {
			longest, name = delay, s.name
		}
	}
	return longest, name
}

// wantUnbroken checks that each stream delivers every datagram once and in order,
// before and after a call as well as during it.
func wantUnbroken(t *testing.T, streams []*stream, during func()) {
	t.Helper()
	awaitSteady(t, time.Now(), streams...)
	start := time.Now()
	awaitSteady(t, start, streams...)
	during()
	awaitSteady(t, time.Now(), streams...)
	for _, s := range streams {
		arrivals := s.sentSince(start)
		for i := 1; i < len(arrivals); i++ {
			if arrivals[i].number != arrivals[i-1].number+1 {
				t.Fatalf("%s: datagram %d follows %d, after %s", s.name, arrivals[i].number, arrivals[i-1].number, arrivals[i].sent.Sub(start))
			}
		}
	}
}

// A conversation is one TCP connection that keeps echoing.
type conversation struct {
	rounds atomic.Int64
	broken atomic.Pointer[error]
}

func converse(t *testing.T, from, to *lab.Pod) *conversation {
	listener, err := to.ListenTCP(netip.AddrPortFrom(to.IPv4(), 0))
	must(t, err)
	defer listener.Close()
	client, err := from.Dial(scene.Patient(t), "tcp", listener.Addr().String())
	must(t, err)
	server, err := listener.Accept()
	must(t, err)
	c := new(conversation)
	background(t, server, func(context.Context) { _, _ = io.Copy(server, server) }) // the client sees a failure
	background(t, client, func(context.Context) {
		sent, got := make([]byte, 20000), make([]byte, 20000)
		var err error
		for ; err == nil; time.Sleep(streamInterval) {
			rand.Read(sent)
			if _, err = client.Write(sent); err == nil {
				_, err = io.ReadFull(client, got)
			}
			if err == nil && !bytes.Equal(sent, got) {
				err = lab.ErrCorrupt
			}
			if err == nil {
				c.rounds.Add(1)
			}
		}
		c.broken.Store(&err)
	})
	return c
}

func (c *conversation) awaitProgress(t *testing.T) {
	t.Helper()
	before := c.rounds.Load()
	await(t, func() error {
		if err := c.broken.Load(); err != nil {
			t.Fatalf("the TCP connection broke: %v", *err)
		}
		if c.rounds.Load() < before+2 {
			return errors.New("the TCP connection is stuck")
		}
		return nil
	})
}
