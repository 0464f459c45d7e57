//go:build system

package traffic

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

// flow returns the two ends of a UDP flow to addr, an address of server.
func flow(t *testing.T, client, server *lab.Pod, addr netip.Addr) (sender, receiver *net.UDPConn) {
	receiver, err := server.ListenUDP(netip.AddrPortFrom(addr, 0))
	must(t, err)
	t.Cleanup(func() { receiver.Close() })
	conn, err := client.Dial(t.Context(), "udp", receiver.LocalAddr().String())
	must(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn.(*net.UDPConn), receiver
}

func setOption(t *testing.T, conn *net.UDPConn, level, option, value int) {
	raw, err := conn.SyscallConn()
	must(t, err)
	must(t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, value) }))
	must(t, err)
}

// sendSegmented checks that one write with UDP GSO arrives as its datagrams.
func sendSegmented(t *testing.T, client, server *lab.Pod, addr netip.Addr) {
	const segment = 1200
	sender, receiver := flow(t, client, server, addr)
	setOption(t, sender, unix.SOL_UDP, unix.UDP_SEGMENT, segment)
	sent, got := make([]byte, 30*segment+333), make([]byte, 1<<16)
	rand.Read(sent)
	_, err := sender.Write(sent)
	must(t, err)
	must(t, receiver.SetReadDeadline(time.Now().Add(lab.Patience)))
	for want := range slices.Chunk(sent, segment) {
		n, err := receiver.Read(got)
		must(t, err)
		if !bytes.Equal(got[:n], want) {
			t.Fatalf("UDP GSO to %s: got %d bytes that are not the next %d", addr, n, len(want))
		}
	}
}

func TestFlowStaysInOrderAsItConnects(t *testing.T) {
	for _, workers := range []string{"--workers=1", "--workers=4"} {
		t.Run(workers, func(t *testing.T) {
			// On a slow machine a connection may be there before enough was sent.
			must(t, lab.Eventually(func() error { return changeOver(t, workers) }))
		})
	}
}

func changeOver(t *testing.T, workers string) error {
	const size, enough = 1000, 20
	left, right := scene.TwoNodes(t, scene.Partitions, workers)
	client, server := scene.Pod(t, left, "client", red), scene.Pod(t, right, "server", red)
	// The pod's own kernel reorders what it has held back for ARP.
	scene.IP(t, client.Namespace, "neighbour add %s dev eth0 use", server.IPv4())
	must(t, lab.Eventually(func() error {
		if !strings.Contains(scene.IP(t, client.Namespace, "neighbour show %s", server.IPv4()), "lladdr") {
			return errors.New("the server is not resolved")
		}
		return nil
	}))
	// The delay draws the handshake out, and keeps datagrams in flight throughout.
	_, err := lab.Output(left.Lab.Fabric.Command("fault", "impair", "--delay", "10ms"))
	must(t, err)
	sender, receiver := flow(t, client, server, server.IPv4())
	setOption(t, receiver, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20)
	var sent uint64
	datagrams, frames := scene.Sent(t, left, red, func() {
		for tail, packet := 2, make([]byte, size); tail > 0 && sent < 5000; {
			for range 100 {
				sent++
				binary.BigEndian.PutUint64(packet, sent)
				_, err := sender.Write(packet)
				must(t, err)
				time.Sleep(100 * time.Microsecond)
			}
			if scene.Reach(t, left, red, server.IPv4()) == ipoib.ReachConnected {
				tail--
			}
		}
	})
	packet := make([]byte, size)
	for want := uint64(1); want <= sent; want++ {
		must(t, receiver.SetReadDeadline(time.Now().Add(5*time.Second)))
		if _, err := receiver.Read(packet); errors.Is(err, os.ErrDeadlineExceeded) {
			return fmt.Errorf("only %d of %d packets arrived", want-1, sent)
		}
		if got := binary.BigEndian.Uint64(packet); got != want {
			t.Fatalf("packet %d arrived in place of %d", got, want)
		}
	}
	t.Logf("%d packets in order: %+v in datagrams, %+v in frames", sent, datagrams, frames)
	if min(datagrams.Bytes, frames.Bytes) < enough*size {
		return errors.New("the flow did not go both ways")
	}
	return nil
}
