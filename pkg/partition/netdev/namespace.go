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
	"runtime"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/undo"
)

// ErrNoNamespace marks a path at which there is no network namespace.
var ErrNoNamespace = errors.New("not a network namespace")

// A Namespace is an open network namespace, which lives at least until Close.
type Namespace struct {
	*netlink.Handle
	file netns.NsHandle
	*requester
	undo undo.Stack
}

// Current opens the calling thread's namespace.
func Current() (*Namespace, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return connect(netns.Get())
}

// New makes an empty namespace.
func New() (*Namespace, error) {
	var made netns.NsHandle
	err := roam(func() (err error) { made, err = netns.New(); return err })
	return connect(made, err)
}

// Open opens the namespace at a path.
func Open(path string) (*Namespace, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNoNamespace
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	return OpenFile(file)
}

// OpenFile opens the namespace that file refers to. The file stays the caller's.
func OpenFile(file *os.File) (*Namespace, error) {
	if kind, err := unix.IoctlRetInt(int(file.Fd()), unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		return nil, ErrNoNamespace
	}
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	return connect(netns.NsHandle(fd), err)
}

func descriptorPath(fd int) string { return fmt.Sprintf("/proc/self/fd/%d", fd) }

func connect(file netns.NsHandle, err error) (*Namespace, error) {
	if err != nil {
		return nil, fmt.Errorf("open a network namespace: %w", err)
	}
	n := &Namespace{file: file}
	n.undo.Push(n.file.Close)
	err = n.Do(func() (err error) {
		if n.Handle, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
			return err
		}
		n.undo.Push(func() error { n.Handle.Close(); return nil })
		if n.requester, err = newRequester(); err != nil {
			return err
		}
		n.undo.Push(n.close) // the requester's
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
func (n *Namespace) FD() int { return int(n.file) }

// Is reports whether both are the same namespace.
func (n *Namespace) Is(other *Namespace) bool { return n.file.Equal(other.file) }

// Do runs f on a thread inside the namespace.
func (n *Namespace) Do(f func() error) error {
	return roam(func() error {
		if err := netns.Set(n.file); err != nil {
			return err
		}
		return f()
	})
}

// roam runs f on a thread that may leave its namespace. One that cannot return stays
// locked, and so ends with its goroutine.
func roam(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := netns.Get()
		if err == nil {
			if err = f(); netns.Set(home) == nil {
				runtime.UnlockOSThread()
			}
			err = errors.Join(err, home.Close())
		}
		result <- err
	}()
	return <-result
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
