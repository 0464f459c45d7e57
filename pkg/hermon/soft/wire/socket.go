package wire

import (
	"fmt"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	socketName = "fabric.sock"
	network    = "unixpacket"
	// UnpluggedPrefix starts the names of the files that UnpluggedPath gives.
	UnpluggedPrefix = "unplugged-"
)

// SocketPath returns where a fabric's switch listens.
func SocketPath(dir string) string { return filepath.Join(dir, socketName) }

// UnpluggedPath returns the file whose presence takes a card out of its machine.
func UnpluggedPath(dir string, guid ib.GUID) string {
	return filepath.Join(dir, UnpluggedPrefix+guid.String())
}

// withAddress names the socket through a descriptor of dir, because an address
// has room for only 107 bytes.
func withAddress[T any](dir string, use func(*net.UnixAddr) (T, error)) (none T, err error) {
	handle, err := os.OpenFile(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return none, err
	}
	defer handle.Close()
	return use(&net.UnixAddr{Net: network, Name: fmt.Sprintf("/proc/self/fd/%d/%s", handle.Fd(), socketName)})
}

// Listen makes the switch's socket. The caller removes SocketPath afterwards.
func Listen(dir string) (*net.UnixListener, error) {
	return withAddress(dir, func(address *net.UnixAddr) (*net.UnixListener, error) {
		listener, err := net.ListenUnix(network, address)
		if err == nil {
			listener.SetUnlinkOnClose(false) // by then the address means something else
		}
		return listener, err
	})
}

// Dial connects to a fabric's switch.
func Dial(dir string) (*Conn, error) {
	return withAddress(dir, func(address *net.UnixAddr) (*Conn, error) {
		socket, err := net.DialUnix(network, nil, address)
		if err != nil {
			return nil, err
		}
		return NewConn(socket), nil
	})
}
