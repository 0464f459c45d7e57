package datapath

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// A waker is where a worker sleeps: on its channel, its uplinks and its mail.
// It blocks the thread itself, since Go's poller would add a hand-over to each
// wake-up.
type waker struct {
	epoll, bell, channel int
	events               [16]unix.EpollEvent
}

func newWaker(channel int) (*waker, error) {
	epoll, epollErr := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	bell, bellErr := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	w := &waker{epoll: epoll, bell: bell, channel: channel}
	if err := errors.Join(epollErr, bellErr, w.watch(bell), w.watch(channel)); err != nil {
		_ = w.close() // one of the two may never have opened
		return nil, fmt.Errorf("make a worker's wait set: %w", err)
	}
	return w, nil
}

func (w *waker) close() error { return errors.Join(unix.Close(w.epoll), unix.Close(w.bell)) }

// watch is edge-triggered: the worker sleeps only after it has found every source
// empty, and a source in error must not keep it awake.
func (w *waker) watch(fd int) error {
	return unix.EpollCtl(w.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(fd)})
}

func (w *waker) forget(fd int) {
	_ = unix.EpollCtl(w.epoll, unix.EPOLL_CTL_DEL, fd, nil) // fails only if it is gone already
}

// wake needs no matching read: each write is an edge, and the count cannot fill.
func (w *waker) wake() {
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	_, _ = unix.Write(w.bell, one[:])
}

func (w *waker) sleep() {
	_, _ = unix.EpollWait(w.epoll, w.events[:], -1) // a signal only wakes it early
}

func (w *waker) sleepOnChannel(limit time.Duration) {
	fds := [1]unix.PollFd{{Fd: int32(w.channel), Events: unix.POLLIN}}
	timeout := unix.NsecToTimespec(int64(limit))
	_, _ = unix.Ppoll(fds[:], &timeout, nil) // a signal only wakes it early
}
