//go:build system

package isolation

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/test/lab"
)

// A signature is pieces that a frame holds all of.
type signature [][]byte

func newMark() []byte { return []byte(rand.Text()[:16]) }

// packetSocket opens a socket that sends on a link, and receives that protocol from it.
func packetSocket(t *testing.T, in *lab.Namespace, link string, protocol uint16) (socket *os.File) {
	must(t, in.Do(func() error {
		found, err := net.InterfaceByName(link)
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		socket = os.NewFile(uintptr(fd), link)
		t.Cleanup(func() { socket.Close() })
		return errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 8<<20),
			unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1),
			unix.SetsockoptPacketMreq(fd, unix.SOL_PACKET, unix.PACKET_ADD_MEMBERSHIP, &unix.PacketMreq{Ifindex: int32(found.Index), Type: unix.PACKET_MR_PROMISC}),
			unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: found.Index, Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, protocol))}),
		)
	}))
	return socket
}

// A tap keeps every frame that arrives at a pod's eth0, whoever it is for.
type tap struct {
	mu     sync.Mutex
	frames [][]byte
}

func newTap(t *testing.T, pod *lab.Pod) *tap {
	socket, p := packetSocket(t, pod.Namespace, "eth0", unix.ETH_P_ALL), new(tap)
	go func() {
		for buf := make([]byte, 4096); ; {
			n, err := socket.Read(buf)
			if err != nil && !errors.Is(err, unix.ENETDOWN) {
				return
			}
			p.mu.Lock()
			p.frames = append(p.frames, bytes.Clone(buf[:n]))
			p.mu.Unlock()
		}
	}()
	return p
}

func (p *tap) saw(s signature) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.frames, func(frame []byte) bool {
		return !slices.ContainsFunc(s, func(piece []byte) bool { return !bytes.Contains(frame, piece) })
	})
}

func (p *tap) forget() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.frames = nil
}

// await repeats send until the tap has seen a frame.
func (p *tap) await(s signature, send func()) error {
	return lab.Eventually(func() error {
		if p.saw(s) {
			return nil
		}
		send()
		return errors.New("the frame did not arrive")
	})
}
