package lab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"path/filepath"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netns"
)

// A Namespace is a pinned network namespace.
type Namespace struct {
	Name string
	Path string
}

// NewNamespace makes a namespace with only its loopback link, which is up.
func (l *Lab) NewNamespace(name string) (*Namespace, error) {
	pin := fmt.Sprint(filepath.Base(l.Dir), "-", l.next(&l.serial))
	// NewNamed moves its thread, which Do moves back.
	err := hostNetwork(name).Do(func() error {
		handle, err := netns.NewNamed(pin)
		if err != nil {
			return err
		}
		return errors.Join(handle.Close(), raiseLoopback())
	})
	if err != nil {
		return nil, fmt.Errorf("make a namespace for %s: %w", name, err)
	}
	n := &Namespace{Name: name, Path: filepath.Join(scratchDir, "netns", pin)}
	l.onClose(n.Remove)
	return n, nil
}

func hostNetwork(name string) *Namespace { return &Namespace{Name: name, Path: hostNetworkPath} }

// Remove unpins a namespace made by NewNamespace, behind the back of any plugin. It
// may be repeated.
func (n *Namespace) Remove() error {
	if _, gone := errors.AsType[ns.NSPathNotExistErr](ns.IsNSorErr(n.Path)); gone {
		return nil
	}
	return netns.DeleteNamed(filepath.Base(n.Path))
}

// Do calls f in the namespace. Sockets and processes that f makes stay there;
// goroutines that it starts are outside.
func (n *Namespace) Do(f func() error) error {
	return ns.WithNetNSPath(n.Path, func(ns.NetNS) error { return f() })
}

// Command prepares a program to run in the namespace.
func (n *Namespace) Command(program string, args ...string) *exec.Cmd {
	return n.CommandContext(context.Background(), program, args...)
}

// CommandContext is Command for a program that is killed when ctx ends.
func (n *Namespace) CommandContext(ctx context.Context, program string, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, "nsenter", append([]string{"--net=" + n.Path, "--", program}, args...)...)
}

// Run runs a program in the namespace, as Output does.
func (n *Namespace) Run(program string, args ...string) (string, error) {
	return Output(n.Command(program, args...))
}

// ListenTCP listens in the namespace. Port 0 picks a free one.
func (n *Namespace) ListenTCP(local netip.AddrPort) (listener *net.TCPListener, err error) {
	err = n.Do(func() (err error) {
		listener, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(local))
		return err
	})
	return listener, err
}

// ListenUDP binds a socket in the namespace. Port 0 picks a free one.
func (n *Namespace) ListenUDP(local netip.AddrPort) (conn *net.UDPConn, err error) {
	err = n.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(local))
		return err
	})
	return conn, err
}

// Dial connects from the namespace to a literal address and port.
func (n *Namespace) Dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = n.Do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}
