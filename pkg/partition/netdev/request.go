package netdev

import (
	"encoding/binary"
	"os"
	"sync"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A requester makes the requests of which every ADD has some. The kernel has answered
// by the time that one is sent, so its socket stays out of Go's poller, where each answer
// would wake a thread for nothing.
type requester struct {
	mu sync.Mutex
	fd int
}

// newRequester speaks to the calling thread's namespace.
func newRequester() (*requester, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	return &requester{fd: fd}, os.NewSyscallError("socket", err)
}

func (r *requester) close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	fd := r.fd
	r.fd = -1
	return unix.Close(fd)
}

// change makes a request that is only acknowledged.
func (r *requester) change(kind, flags int, parts ...nl.NetlinkRequestData) error {
	_, err := r.ask(kind, flags|unix.NLM_F_ACK, parts...)
	return err
}

// ask makes a request that has one answer.
func (r *requester) ask(kind, flags int, parts ...nl.NetlinkRequestData) ([]byte, error) {
	request := nl.NewNetlinkRequest(kind, flags)
	request.Data = parts
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, err := unix.Write(r.fd, request.Serialize()); err != nil {
		return nil, err
	}
	datagram, err := r.receive()
	if err != nil {
		return nil, err
	}
	messages, err := syscall.ParseNetlinkMessage(datagram)
	if err != nil {
		return nil, err
	}
	answer := messages[0]
	if answer.Header.Type != unix.NLMSG_ERROR {
		return answer.Data, nil
	}
	if code := int32(binary.NativeEndian.Uint32(answer.Data)); code != 0 {
		return nil, unix.Errno(-code)
	}
	return nil, nil
}

// receive returns the kernel's answer. A pod that administers its own namespace may
// write to the socket too, and can make a link's description as long as it likes.
func (r *requester) receive() ([]byte, error) {
	for {
		size, _, err := unix.Recvfrom(r.fd, nil, unix.MSG_DONTWAIT|unix.MSG_PEEK|unix.MSG_TRUNC)
		if err != nil {
			return nil, err
		}
		datagram := make([]byte, size)
		_, from, err := unix.Recvfrom(r.fd, datagram, unix.MSG_DONTWAIT)
		if sender, ok := from.(*unix.SockaddrNetlink); err != nil || ok && sender.Pid == 0 {
			return datagram, err
		}
	}
}
