// Package uplink reads and writes whole frames, offload header first, on a link
// through packet sockets. Unlike a TAP device they carry frames above 64 KiB,
// spread flows over workers, and can be handed to another process.
package uplink

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/cilium/ebpf"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// A Group is all the sockets on one link.
type Group struct {
	// Sockets has one for each worker. Each flow arrives on one of them.
	Sockets  []*Socket
	backlogs *backlogs
	fds      []int // numbered as the sorter numbers them
}

// Open makes a group on a link in the calling thread's network namespace.
func Open(ifindex, workers int) (_ *Group, err error) {
	g := &Group{}
	if g.backlogs, err = newBacklogs(workers); err != nil {
		return nil, err
	}
	defer g.closeOnError(&err)
	for range firstQueueSocket + workers*queuesPerWorker {
		// Protocol 0 hears nothing until the socket is bound.
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return nil, err
		}
		g.fds = append(g.fds, fd)
	}
	var rings errgroup.Group // each waits for an RCU grace period, which they can share
	for number, fd := range g.fds[firstQueueSocket:] {
		rings.Go(func() error { return layoutFor(workers).configureQueue(fd, number%queuesPerWorker) })
	}
	if err := rings.Wait(); err != nil {
		return nil, err
	}
	if err := g.mapSockets(); err != nil {
		return nil, err
	}
	return g, g.listen(ifindex)
}

// listen keeps the sockets deaf until they are a group: alone, each would get
// every frame.
func (g *Group) listen(ifindex int) error {
	sorter, err := loadSorter(g.backlogs.array)
	if err != nil {
		return err
	}
	defer sorter.Close()
	deaf := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
	fanout := (unix.PACKET_FANOUT_EBPF | unix.PACKET_FANOUT_FLAG_UNIQUEID) << 16
	for _, fd := range g.fds {
		err := errors.Join(
			unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &deaf),
			unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: bits.ReverseBytes16(unix.ETH_P_ALL), Ifindex: ifindex}),
			unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_FANOUT, fanout),
		)
		if err != nil {
			return err
		}
		if fanout, err = unix.GetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_FANOUT); err != nil {
			return err
		}
	}
	// Until there is a sorter, everything goes to the sink.
	for _, fd := range g.fds[firstQueueSocket:] {
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0); err != nil {
			return err
		}
	}
	return unix.SetsockoptInt(g.fds[sinkSocket], unix.SOL_PACKET, unix.PACKET_FANOUT_DATA, sorter.FD())
}

func (g *Group) mapSockets() error {
	workers := int(g.backlogs.array.MaxEntries())
	for worker := range workers {
		s := &Socket{backlog: g.backlogs.of(worker)}
		g.Sockets = append(g.Sockets, s)
		for kind := range s.queues {
			if err := s.queues[kind].open(g.fds[firstQueueSocket+worker*queuesPerWorker+kind], kind, layoutFor(workers), s.backlog); err != nil {
				return err
			}
		}
	}
	return nil
}

// FDs returns what another process needs for [Inherit]. They stay the group's.
func (g *Group) FDs() []int { return append([]int{g.backlogs.array.FD()}, g.fds...) }

// Inherit takes ownership of another process's [Group.FDs]. Only one of the two may
// read at a time, and it goes on where the other stopped.
func Inherit(fds []int) (_ *Group, err error) {
	if len(fds) == 0 {
		return nil, errors.New("no packet sockets were handed over")
	}
	g := &Group{fds: fds[1:]}
	defer g.closeOnError(&err)
	array, err := ebpf.NewMapFromFD(fds[0])
	if err != nil {
		return nil, err
	}
	if g.backlogs, err = mapBacklogs(array); err != nil {
		return nil, err
	}
	if workers := int(array.MaxEntries()); len(g.fds) != firstQueueSocket+workers*queuesPerWorker {
		return nil, fmt.Errorf("%d were handed over for %d workers", len(g.fds), workers)
	}
	return g, g.mapSockets()
}

// Supersede carries on the counts of a group with as many workers, whose waiting frames
// nobody will read. Neither may be in use.
func (g *Group) Supersede(old *Group) {
	for worker, s := range old.Sockets {
		s.collectLosses()
		heir := g.Sockets[worker].backlog
		heir.refused.Add(s.backlog.refused.Load())
		heir.tagged.Add(s.backlog.tagged.Load())
		heir.abandoned.Add(s.backlog.abandoned.Load() + s.queues[express].filled() + s.queues[bulk].filled())
	}
}

func (g *Group) closeOnError(err *error) {
	if *err != nil {
		*err = errors.Join(fmt.Errorf("set up packet sockets: %w", *err), g.Close())
	}
}

// Close closes the sockets. No worker may be using them.
func (g *Group) Close() error {
	var faults []error
	for _, s := range g.Sockets {
		s.outlet.retire()
		defer s.outlet.closing.Wait()
		for kind := range s.queues {
			faults = append(faults, s.queues[kind].close())
		}
	}
	var closing errgroup.Group // grace periods again
	for _, fd := range g.fds {
		closing.Go(func() error { return unix.Close(fd) })
	}
	if g.backlogs != nil {
		faults = append(faults, g.backlogs.close())
	}
	return errors.Join(append(faults, closing.Wait())...)
}
