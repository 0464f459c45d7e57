package netdev

import (
	"errors"
	"fmt"

	socket "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A Watcher hands notifications to a function, one at a time.
type Watcher struct {
	conn *socket.Conn
	done chan struct{}
}

// Watch reads conn until Close. It calls lost when the kernel has dropped some.
func Watch(conn *socket.Conn, handle func(socket.Message), lost func()) *Watcher {
	w := &Watcher{conn: conn, done: make(chan struct{})}
	go func() {
		defer close(w.done)
		for {
			messages, err := conn.Receive()
			if errors.Is(err, unix.ENOBUFS) {
				lost()
			} else if err != nil {
				return
			}
			for _, message := range messages {
				handle(message)
			}
		}
	}()
	return w
}

// Close returns once the functions have run for the last time.
func (w *Watcher) Close() error {
	err := w.conn.Close()
	<-w.done
	return err
}

// WatchRemovals tells of each link that leaves the namespace.
func (n *Namespace) WatchRemovals(removed func(*netlink.LinkAttrs), lost func()) (*Watcher, error) {
	return n.watchLinks(unix.RTM_DELLINK, false, removed, lost)
}

// WatchFarEnds tells of changes to links in every namespace that a veth leads to.
// Whoever is in those can make links at will, so a report is no more than a hint.
func (n *Namespace) WatchFarEnds(changed func(*netlink.LinkAttrs), lost func()) (*Watcher, error) {
	return n.watchLinks(unix.RTM_NEWLINK, true, changed, lost)
}

func (n *Namespace) watchLinks(kind socket.HeaderType, everywhere bool, handle func(*netlink.LinkAttrs), lost func()) (*Watcher, error) {
	conn, err := socket.Dial(unix.NETLINK_ROUTE, &socket.Config{NetNS: n.FD(), Groups: unix.RTMGRP_LINK})
	if err != nil {
		return nil, fmt.Errorf("watch links: %w", err)
	}
	if everywhere {
		if err := conn.SetOption(socket.ListenAllNSID, true); err != nil {
			return nil, errors.Join(fmt.Errorf("watch pods' links, which takes CAP_NET_BROADCAST: %w", err), conn.Close())
		}
	}
	return Watch(conn, func(message socket.Message) {
		// A bridge sends messages of the same types about its ports, in its own family.
		if message.Header.Type != kind || len(message.Data) < unix.SizeofIfInfomsg || message.Data[0] != unix.AF_UNSPEC {
			return
		}
		if link, err := netlink.LinkDeserialize(nil, message.Data); err == nil {
			handle(link.Attrs())
		}
	}, lost), nil
}
