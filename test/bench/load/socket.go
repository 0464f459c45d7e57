package load

import (
	"net/netip"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A socket blocks in the kernel. Its calls are raw, so Go's scheduler neither parks
// the thread nor wakes another while it waits.
type socket uintptr

func open(kind int, addr netip.AddrPort) (socket, unix.Sockaddr, error) {
	family, sockaddr := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())})
	if addr.Addr().Is4() {
		family, sockaddr = unix.AF_INET, &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	fd, err := unix.Socket(family, kind, 0)
	return socket(fd), sockaddr, os.NewSyscallError("socket", err)
}

func bind(kind int, local netip.AddrPort) (socket, error) {
	s, sockaddr, err := open(kind, local)
	if err != nil {
		return 0, err
	}
	return s, os.NewSyscallError("bind", unix.Bind(int(s), sockaddr))
}

func dial(kind int, remote netip.AddrPort) (socket, error) {
	s, sockaddr, err := open(kind, remote)
	if err != nil {
		return 0, err
	}
	return s, os.NewSyscallError("connect", unix.Connect(int(s), sockaddr))
}

func (s socket) read(b []byte) (int, error) { return s.call("read", unix.SYS_READ, b) }

func (s socket) write(b []byte) error {
	_, err := s.call("write", unix.SYS_WRITE, b)
	return err
}

func (s socket) call(name string, number uintptr, b []byte) (int, error) {
	for {
		n, _, errno := unix.RawSyscall(number, uintptr(s), uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)))
		if errno == 0 {
			return int(n), nil
		}
		if errno != unix.EINTR {
			return 0, os.NewSyscallError(name, errno)
		}
	}
}

func (s socket) setReadTimeout(d time.Duration) error {
	timeout := unix.NsecToTimeval(d.Nanoseconds())
	return unix.SetsockoptTimeval(int(s), unix.SOL_SOCKET, unix.SO_RCVTIMEO, &timeout)
}

// reset closes a connection without TIME_WAIT, which would use up the ports.
func (s socket) reset() error {
	if err := unix.SetsockoptLinger(int(s), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}); err != nil {
		return err
	}
	return unix.Close(int(s))
}
