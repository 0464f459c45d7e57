// Package netdev does a partition's plumbing in the kernel: network namespaces,
// veths, bridge ports, addresses and the notifications about them.
//
// What runs once per pod dumps nothing and waits for no RCU grace period, so its
// cost does not grow with the number of pods.
package netdev

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/undo"
)

// ErrNoNamespace marks a path at which there is no network namespace.
var ErrNoNamespace = errors.New("not a network namespace")

// A Namespace is an open network namespace, which lives at least until Close.
type Namespace struct {
	*netlink.Handle
	file ns.NetNS
	// raw carries the requests that Handle would split in several or cannot make.
	raw  map[int]*nl.SocketHandle
	undo undo.Stack
}

// Current opens the calling thread's namespace.
func Current() (*Namespace, error) { return connect(ns.GetCurrentNS()) }

// New makes an empty namespace.
func New() (*Namespace, error) { return connect(ns.TempNetNS()) }

// Open opens the namespace at a path.
func Open(path string) (*Namespace, error) {
	file, err := ns.GetNS(path)
	if errors.As(err, new(ns.NSPathNotExistErr)) || errors.As(err, new(ns.NSPathNotNSErr)) {
		return nil, ErrNoNamespace
	}
	return connect(file, err)
}

// OpenFile opens the namespace that file refers to. The file stays the caller's.
func OpenFile(file *os.File) (*Namespace, error) {
	if kind, err := unix.IoctlRetInt(int(file.Fd()), unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		return nil, ErrNoNamespace
	}
	return Open(descriptorPath(int(file.Fd())))
}

func descriptorPath(fd int) string { return fmt.Sprintf("/proc/self/fd/%d", fd) }

func connect(file ns.NetNS, err error) (*Namespace, error) {
	if err != nil {
		return nil, fmt.Errorf("open a network namespace: %w", err)
	}
	n := &Namespace{file: file}
	n.undo.Push(file.Close)
	err = n.Do(func() (err error) {
		if n.Handle, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
			return err
		}
		n.undo.Push(func() error { n.Handle.Close(); return nil })
		socket, err := nl.GetNetlinkSocketAt(netns.None(), netns.None(), unix.NETLINK_ROUTE)
		if err != nil {
			return err
		}
		n.undo.Push(func() error { socket.Close(); return nil })
		n.raw = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}
		return nil
	})
	if err != nil {
		return nil, errors.Join(fmt.Errorf("enter a network namespace, which takes CAP_SYS_ADMIN: %w", err), n.Close())
	}
	return n, nil
}

// Close lets go of the namespace.
func (n *Namespace) Close() error { return n.undo.Unwind() }

// FD is valid until Close.
func (n *Namespace) FD() int { return int(n.file.Fd()) }

// Is reports whether both are the same namespace.
func (n *Namespace) Is(other *Namespace) bool {
	return netns.NsHandle(n.FD()).Equal(netns.NsHandle(other.FD()))
}

// Do runs f on a thread inside the namespace.
func (n *Namespace) Do(f func() error) error {
	return n.file.Do(func(ns.NetNS) error { return f() })
}

// Sysctls maps paths below /proc/sys/net to values.
type Sysctls map[string]string

// Set writes the namespace's own settings. It passes over those of a part that the
// kernel lacks, such as IPv6 or br_netfilter.
func (n *Namespace) Set(settings Sysctls) error {
	return n.Do(func() error {
		for name, value := range settings {
			err := os.WriteFile(filepath.Join("/proc/sys/net", name), []byte(value), 0)
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		return nil
	})
}

func (n *Namespace) execute(kind, flags int, parts ...nl.NetlinkRequestData) ([][]byte, error) {
	request := nl.NewNetlinkRequest(kind, flags|unix.NLM_F_ACK)
	request.Sockets, request.Data = n.raw, parts
	return request.Execute(unix.NETLINK_ROUTE, 0)
}
