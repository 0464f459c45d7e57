//go:build system

package partition

import (
	"bytes"
	"encoding/binary"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A wire is a pod's raw access to its interface.
type wire struct{ file *os.File }

func openWire(t *testing.T, pod *testPod) (w wire) {
	t.Helper()
	must(t, pod.Do(func() error {
		link, err := net.InterfaceByName(pod.IfName)
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		w = wire{os.NewFile(uintptr(fd), "wire")}
		return unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: link.Index, Protocol: binary.NativeEndian.Uint16(be16(unix.ETH_P_ALL))})
	}))
	t.Cleanup(func() { w.file.Close() })
	return w
}

func (w wire) send(t *testing.T, frame []byte) {
	t.Helper()
	_, err := w.file.Write(frame)
	must(t, err)
}

// await returns the frames that arrive before want does.
func (w wire) await(t *testing.T, want []byte) (before [][]byte) {
	t.Helper()
	must(t, w.file.SetReadDeadline(time.Now().Add(20*time.Second)))
	for {
		buffer := make([]byte, 4096)
		n, err := w.file.Read(buffer)
		must(t, err)
		if bytes.Equal(buffer[:n], want) {
			return before
		}
		before = append(before, buffer[:n])
	}
}

// The builders below make only as much of a packet as a filter reads.

func be16(value int) []byte { return binary.BigEndian.AppendUint16(nil, uint16(value)) }
func ip(text string) []byte { return netip.MustParseAddr(text).AsSlice() }

func mac(text string) []byte {
	hardware, _ := net.ParseMAC(text)
	return hardware
}

func frame(from string, etherType int, parts ...[]byte) []byte {
	return slices.Concat(mac("ff:ff:ff:ff:ff:ff"), mac(from), be16(etherType), slices.Concat(parts...))
}

func arp(senderMAC, sender, target string) []byte {
	return slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, 1}, mac(senderMAC), ip(sender), make([]byte, 6), ip(target))
}

func ip4(source string, protocol byte, fragment int, payload []byte) []byte {
	return slices.Concat([]byte{0x45, 0}, be16(20+len(payload)), be16(1), be16(fragment), []byte{1, protocol, 0, 0}, ip(source), ip("224.0.0.1"), payload)
}

func ip6(source string, next byte, parts ...[]byte) []byte {
	payload := slices.Concat(parts...)
	return slices.Concat([]byte{0x60, 0, 0, 0}, be16(len(payload)), []byte{next, 255}, ip(source), ip("ff02::1"), payload)
}

func icmp(kind byte) []byte              { return []byte{kind, 0, 0, 0, 0, 0, 0, 0} }
func nd(kind byte, target string) []byte { return append(icmp(kind), ip(target)...) }
func option(kind byte, hw string) []byte { return append([]byte{kind, 1}, mac(hw)...) }
func options(next byte) []byte           { return []byte{next, 0, 1, 4, 0, 0, 0, 0} }
func fragment(next byte, at int) []byte {
	return slices.Concat([]byte{next, 0}, be16(at|1), []byte{0, 0, 0, 1})
}
