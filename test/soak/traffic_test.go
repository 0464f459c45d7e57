//go:build system

package soak

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const (
	// Every resident listens on it, so a datagram that strays finds a reader.
	udpPort = 4000
	// The pace leaves two processors enough for agents under the race detector.
	chunkEvery, datagramEvery = 100 * time.Millisecond, 20 * time.Millisecond
	chunkSize                 = 300_000
	datagramHeader            = 6 // a CRC of the rest, and the sender's P_Key
)

var broadcast = netip.MustParseAddr("10.60.255.255")

// traffic runs between the residents of each partition.
type traffic struct {
	ctx   context.Context
	stop  context.CancelFunc
	group errgroup.Group
	// Each counts the bytes that have arrived on a connection, or at a pod.
	streams, datagrams []*atomic.Int64
}

func startTraffic(t *testing.T, residents []resident) *traffic {
	tr := new(traffic)
	tr.ctx, tr.stop = context.WithCancel(t.Context())
	for i, r := range residents {
		next := residents[(i+len(partitions))%len(residents)]
		for _, addr := range scene.Addrs(next.Pod) {
			tr.stream(t, r, next, addr)
		}
		tr.exchange(t, r, append(scene.Addrs(next.Pod), broadcast))
	}
	return tr
}

// stream keeps one connection through every fault.
func (tr *traffic) stream(t *testing.T, from, to resident, addr netip.Addr) {
	listener, err := to.ListenTCP(netip.AddrPortFrom(addr, 0))
	scene.Must(t, err)
	defer listener.Close()
	out, err := from.Dial(scene.Patient(t), "tcp", listener.Addr().String())
	scene.Must(t, err)
	in, err := listener.Accept()
	scene.Must(t, err)
	context.AfterFunc(tr.ctx, func() { in.Close(); out.Close() })
	var key [32]byte
	binary.BigEndian.PutUint64(key[:], *seed+uint64(len(tr.streams)))
	received := new(atomic.Int64)
	tr.streams = append(tr.streams, received)
	name := fmt.Sprint("TCP from ", from.Name, " to ", addr)

	source, sent := rand.NewChaCha8(key), make([]byte, chunkSize)
	tr.repeat(name, func() error {
		time.Sleep(chunkEvery)
		_, _ = source.Read(sent)
		_, err := out.Write(sent)
		return err
	})
	expected, want, got := rand.NewChaCha8(key), make([]byte, chunkSize), make([]byte, chunkSize)
	tr.repeat(name, func() error {
		if _, err := io.ReadFull(in, got); err != nil {
			return err
		}
		if _, _ = expected.Read(want); !bytes.Equal(got, want) {
			return fmt.Errorf("after %d bytes: %w", received.Load(), lab.ErrCorrupt)
		}
		received.Add(chunkSize)
		return nil
	})
}

func (tr *traffic) exchange(t *testing.T, r resident, targets []netip.Addr) {
	conn, err := r.ListenUDP(netip.AddrPortFrom(netip.IPv6Unspecified(), udpPort))
	scene.Must(t, err)
	context.AfterFunc(tr.ctx, func() { conn.Close() })
	received := new(atomic.Int64)
	tr.datagrams = append(tr.datagrams, received)

	random, sent := rand.New(rand.NewPCG(*seed, uint64(len(tr.datagrams))<<32)), make([]byte, 9000)
	filler := rand.NewChaCha8([32]byte{byte(len(tr.datagrams))})
	tr.repeat("UDP from "+r.Name, func() error {
		time.Sleep(datagramEvery)
		datagram := sent[:datagramHeader+random.IntN(len(sent)-datagramHeader)]
		_, _ = filler.Read(datagram)
		binary.BigEndian.PutUint16(datagram[4:], uint16(r.pkey))
		binary.BigEndian.PutUint32(datagram, crc32.ChecksumIEEE(datagram[4:]))
		// During a fault it may fail, and be lost like any other.
		_, _ = conn.WriteToUDPAddrPort(datagram, netip.AddrPortFrom(targets[random.IntN(len(targets))], udpPort))
		return nil
	})
	got := make([]byte, 1<<16)
	tr.repeat("UDP at "+r.Name, func() error {
		n, from, err := conn.ReadFromUDPAddrPort(got)
		switch {
		case err != nil:
			return err
		case n < datagramHeader || binary.BigEndian.Uint32(got) != crc32.ChecksumIEEE(got[4:n]):
			return fmt.Errorf("%d bytes from %s: %w", n, from, lab.ErrCorrupt)
		case ib.PKey(binary.BigEndian.Uint16(got[4:])) != r.pkey:
			return fmt.Errorf("a datagram from %s has crossed from another partition", from)
		case from.Addr().Unmap() != r.IPv4(): // its own broadcast
			received.Add(int64(n))
		}
		return nil
	})
}

// repeat runs step until the traffic is stopped, which is the only excuse for an error.
func (tr *traffic) repeat(name string, step func() error) {
	tr.group.Go(func() error {
		for tr.ctx.Err() == nil {
			if err := step(); err != nil && (tr.ctx.Err() == nil || errors.Is(err, lab.ErrCorrupt)) {
				return fmt.Errorf("%s, at %s: %w", name, time.Now().Format(time.TimeOnly), err)
			}
		}
		return nil
	})
}

// finish checks that everything still flows, and stops it.
func (tr *traffic) finish(t *testing.T) {
	t.Helper()
	total := func(kind string, counts []*atomic.Int64) (sum int64) {
		for i, count := range counts {
			before := count.Load()
			if err := lab.Eventually(func() error {
				if count.Load() == before {
					return fmt.Errorf("%s flow %d has not recovered", kind, i)
				}
				return nil
			}); err != nil {
				t.Error(err)
			}
			sum += count.Load()
		}
		return sum
	}
	t.Logf("checked %d MB of TCP and %d MB of UDP", total("TCP", tr.streams)/1e6, total("UDP", tr.datagrams)/1e6)
	tr.stop()
	scene.Must(t, tr.group.Wait())
}
