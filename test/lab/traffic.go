package lab

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	mathrand "math/rand/v2"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

// The checks in this file keep trying until ctx ends. Give them Patience where traffic
// should pass, and a short deadline where it should not.

// ErrCorrupt means that traffic arrived, but changed.
var ErrCorrupt = errors.New("the data arrived changed")

const (
	resendAfter = 250 * time.Millisecond
	maxDatagram = 1 << 16
)

// Ping sends echo requests with size bytes of data until one is answered.
func (n *Namespace) Ping(ctx context.Context, to netip.Addr, size int) error {
	var err error
	for ctx.Err() == nil {
		// With a deadline, ping sends until it has an answer or an ICMP error.
		var text string
		text, err = Output(n.CommandContext(ctx, "ping", "-n", "-c", "1", "-i", "0.2", "-w", "5", "-s", strconv.Itoa(size), to.String()))
		if strings.Contains(text, "wrong data byte") || strings.Contains(text, "BAD CHECKSUM") {
			return fmt.Errorf("ping from %s: %w: %s", n.Name, ErrCorrupt, text)
		}
		if err == nil {
			return nil
		}
		time.Sleep(resendAfter)
	}
	return fmt.Errorf("ping from %s: %w", n.Name, errors.Join(ctx.Err(), err))
}

// EchoUDP sends a datagram of size random bytes to addr, an address of server, until
// one comes back, and compares the two.
func (n *Namespace) EchoUDP(ctx context.Context, server *Namespace, addr netip.Addr, size int) error {
	listener, err := server.ListenUDP(netip.AddrPortFrom(addr, 0))
	if err != nil {
		return err
	}
	var echo errgroup.Group
	echo.Go(func() error { return reflectDatagrams(listener) })
	err = n.exchangeDatagram(ctx, listener.LocalAddr().String(), size)
	if err := errors.Join(err, listener.Close(), echo.Wait()); err != nil {
		return fmt.Errorf("UDP echo of %d bytes from %s to %s: %w", size, n.Name, addr, err)
	}
	return nil
}

func reflectDatagrams(conn *net.UDPConn) error {
	buf := make([]byte, maxDatagram)
	for {
		n, from, err := conn.ReadFromUDPAddrPort(buf)
		if err == nil {
			_, err = conn.WriteToUDPAddrPort(buf[:n], from)
		}
		if errors.Is(err, net.ErrClosed) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

func (n *Namespace) exchangeDatagram(ctx context.Context, address string, size int) error {
	conn, err := n.Dial(ctx, "udp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	sent, reply := make([]byte, size), make([]byte, maxDatagram)
	rand.Read(sent)
	for ctx.Err() == nil {
		resend := time.Now().Add(resendAfter)
		var got int
		// An ICMP error fails one call, and the next may pass: a path's MTU is learnt so.
		if _, err = conn.Write(sent); err == nil {
			err = conn.SetReadDeadline(resend)
		}
		if err == nil {
			got, err = conn.Read(reply)
		}
		if err == nil {
			if !bytes.Equal(reply[:got], sent) {
				return ErrCorrupt
			}
			return nil
		}
		time.Sleep(time.Until(resend))
	}
	return errors.Join(ctx.Err(), err)
}

// TransferTCP sends size random bytes to addr, an address of server, and compares the
// length and checksum of what arrives.
func (n *Namespace) TransferTCP(ctx context.Context, server *Namespace, addr netip.Addr, size int64) error {
	listener, err := server.ListenTCP(netip.AddrPortFrom(addr, 0))
	if err != nil {
		return err
	}
	defer listener.Close()
	ends, ctx := errgroup.WithContext(ctx)
	context.AfterFunc(ctx, func() { listener.Close() })
	var sent, received digest
	ends.Go(func() error {
		conn, err := listener.Accept()
		if err == nil {
			received, err = pump(ctx, conn, io.Discard, conn)
		}
		return err
	})
	ends.Go(func() error {
		conn, err := n.Dial(ctx, "tcp", listener.Addr().String())
		if err == nil {
			var seed [32]byte
			rand.Read(seed[:])
			sent, err = pump(ctx, conn, conn, io.LimitReader(mathrand.NewChaCha8(seed), size))
		}
		return err
	})
	if err = ends.Wait(); err != nil {
		err = context.Cause(ctx) // and not the closed socket that follows from it
	} else if sent != received {
		err = fmt.Errorf("%w: sent %+v, received %+v", ErrCorrupt, sent, received)
	}
	if err != nil {
		return fmt.Errorf("TCP from %s to %s, after %d of %d bytes: %w", n.Name, addr, received.length, size, err)
	}
	return nil
}

type digest struct {
	length int64
	crc    uint32
}

// pump copies src to dst, one of which is conn, and closes conn.
func pump(ctx context.Context, conn net.Conn, dst io.Writer, src io.Reader) (digest, error) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	crc := crc32.NewIEEE()
	// Large writes make the kernel build its largest frames.
	length, err := io.CopyBuffer(io.MultiWriter(dst, crc), struct{ io.Reader }{src}, make([]byte, 1<<20))
	return digest{length, crc.Sum32()}, err
}
