package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/api"
)

func listen(runDir, name string) (*net.UnixListener, error) {
	path := filepath.Join(runDir, name)
	if len(path) > api.MaxSocketLen {
		return nil, fmt.Errorf("the socket's path %s is over %d bytes: choose a shorter --run-dir", path, api.MaxSocketLen)
	}
	if err := removeFile(path); err != nil {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		listener.Close()
		return nil, err
	}
	return listener, nil
}

func (a *Agent) stopListening() error {
	if a.listener == nil { // the predecessor has kept it
		return nil
	}
	if err := a.listener.Close(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

// checkPeer admits only the agent's own user, which is root wherever it can make
// a link, whatever has become of the socket's mode.
func checkPeer(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := errors.Join(controlErr, err); err != nil {
		return err
	}
	if int(peer.Uid) != os.Geteuid() {
		return api.Errorf(api.CodeDenied, "user %d may not use ib-agent: run as root", peer.Uid)
	}
	return nil
}

func removeFile(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
