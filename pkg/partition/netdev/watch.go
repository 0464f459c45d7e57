package netdev

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/bits"

	socket "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"golang.org/x/net/bpf"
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
func (n *Namespace) WatchRemovals(removed func(Sighting), lost func()) (*Watcher, error) {
	return n.watchLinks(unix.RTM_DELLINK, false, removed, lost)
}

// WatchFarEnds tells of changes to links in every namespace that a veth leads to.
// Whoever is in those can make links at will, so a report is no more than a hint.
func (n *Namespace) WatchFarEnds(changed func(Sighting), lost func()) (*Watcher, error) {
	return n.watchLinks(unix.RTM_NEWLINK, true, changed, lost)
}

func (n *Namespace) watchLinks(kind socket.HeaderType, everywhere bool, handle func(Sighting), lost func()) (*Watcher, error) {
	conn, err := socket.Dial(unix.NETLINK_ROUTE, &socket.Config{NetNS: n.FD()})
	if err != nil {
		return nil, fmt.Errorf("watch links: %w", err)
	}
	// The filter comes first, or a change that slipped in would pass for a removal.
	if err := errors.Join(conn.SetBPF(only(kind)), conn.JoinGroup(unix.RTNLGRP_LINK)); err != nil {
		return nil, errors.Join(fmt.Errorf("watch links: %w", err), conn.Close())
	}
	if everywhere {
		if err := conn.SetOption(socket.ListenAllNSID, true); err != nil {
			return nil, errors.Join(fmt.Errorf("watch pods' links, which takes CAP_NET_BROADCAST: %w", err), conn.Close())
		}
	}
	return Watch(conn, func(message socket.Message) {
		if link, ok := parseSighting(message.Data); ok {
			handle(link)
		}
	}, lost), nil
}

// only keeps the watcher asleep through the other messages, of which each ADD causes twenty.
func only(kind socket.HeaderType) []bpf.RawInstruction {
	const typeAt, familyAt = 4, unix.NLMSG_HDRLEN
	program, _ := bpf.Assemble([]bpf.Instruction{ // these are valid
		bpf.LoadAbsolute{Off: typeAt, Size: 2},
		bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: uint32(bits.ReverseBytes16(uint16(kind))), SkipTrue: 3},
		bpf.LoadAbsolute{Off: familyAt, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: unix.AF_UNSPEC, SkipTrue: 1},
		bpf.RetConstant{Val: math.MaxUint32},
		bpf.RetConstant{Val: 0},
	})
	return program
}

// A Sighting is the little that is read of a link which a pod may have made.
type Sighting struct {
	Index   int
	Peer    int // the index of a veth's other end
	MTU     int
	MAC     [6]byte
	Running bool // it has carrier, and the kernel has noticed
	// Dropped counts frames in both directions.
	Dropped uint64
}

func parseSighting(data []byte) (link Sighting, ok bool) {
	// A bridge sends messages of the same types about its ports, in its own family.
	if len(data) < unix.SizeofIfInfomsg || data[0] != unix.AF_UNSPEC {
		return Sighting{}, false
	}
	attributes, err := socket.NewAttributeDecoder(data[unix.SizeofIfInfomsg:])
	if err != nil {
		return Sighting{}, false
	}
	link.Index = int(binary.NativeEndian.Uint32(data[4:]))
	for attributes.Next() {
		switch attributes.Type() {
		case unix.IFLA_LINK:
			link.Peer = int(attributes.Uint32())
		case unix.IFLA_MTU:
			link.MTU = int(attributes.Uint32())
		case unix.IFLA_ADDRESS:
			copy(link.MAC[:], attributes.Bytes())
		case unix.IFLA_OPERSTATE:
			link.Running = attributes.Uint8() == netlink.OperUp
		case unix.IFLA_STATS64:
			var stats struct {
				_                    [6]uint64 // packets, bytes and errors
				RxDropped, TxDropped uint64
			}
			_, _ = binary.Decode(attributes.Bytes(), binary.NativeEndian, &stats) // the kernel's struct only grows
			link.Dropped = stats.RxDropped + stats.TxDropped
		}
	}
	return link, attributes.Err() == nil
}
