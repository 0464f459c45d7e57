// Package fabric is an InfiniBand subnet for one machine: a switch that the cards
// of package soft plug into, with its subnet manager and the faults of a real one.
//
// The switch is off the packets' way. It publishes a forwarding table in shared
// memory and introduces stations to each other; only MADs pass through it.
package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/fabric/sm"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/ib/erf"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

const acceptRetry = 100 * time.Millisecond

// Config describes a fabric.
type Config struct {
	// Dir is where cards find the switch. It is made if need be.
	Dir        string
	Partitions *sm.Partitions     // nil for those of OpenSM without a file
	Capture    io.Writer          // takes all datagrams and MADs as a pcap file, unless nil
	Log        logrus.FieldLogger // nil for silence
}

// A Switch is a running fabric.
type Switch struct {
	Controls
	dir       string
	log       logrus.FieldLogger
	table     *wire.Table
	tableFile wire.FD
	teardown  undo.Stack

	mu       sync.Mutex
	closed   bool
	conns    map[*wire.Conn]struct{}
	ports    map[ib.GUID]*port
	lids     map[ib.LID]*port
	stations [wire.MaxStations]*station
	lastID   wire.StationID
	capture  *erf.Writer
	subnet
}

// Start runs a switch until Close.
func Start(config Config) (_ *Switch, err error) {
	silent := logrus.New()
	silent.SetOutput(io.Discard)
	s := &Switch{
		dir:        config.Dir,
		log:        cmp.Or[logrus.FieldLogger](config.Log, silent),
		conns:      make(map[*wire.Conn]struct{}),
		ports:      make(map[ib.GUID]*port),
		lids:       make(map[ib.LID]*port),
		partitions: cmp.Or(config.Partitions, sm.DefaultPartitions()),
		prefix:     ib.DefaultSubnetPrefix,
		smLID:      sm.LID,
		members:    make(map[ib.LID][]ib.GUID),
	}
	s.Controls, s.manager = Controls{s.execute}, sm.New(s.partitions)
	defer s.teardown.UnwindOnError(&err)
	if err := s.claimDir(); err != nil {
		return nil, err
	}
	if s.table, s.tableFile, err = wire.Create[wire.Table](); err != nil {
		return nil, err
	}
	s.teardown.Push(func() error {
		wire.Unmap(s.table)
		return s.tableFile.Close()
	})
	if config.Capture != nil {
		if s.capture, err = erf.NewWriter(config.Capture); err != nil {
			return nil, fmt.Errorf("start the capture: %w", err)
		}
		s.table.SetCapturing(true)
	}
	listener, err := wire.Listen(s.dir)
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", wire.SocketPath(s.dir), err)
	}
	var serving sync.WaitGroup
	s.teardown.Push(func() error {
		defer serving.Wait()
		s.hangUp()
		return listener.Close()
	})
	// Whoever can connect can read every station's registered memory.
	if err := os.Chmod(wire.SocketPath(s.dir), 0o600); err != nil {
		return nil, err
	}
	serving.Go(func() { s.accept(listener, &serving) })
	return s, nil
}

// Close stops the switch, which takes every port down, and removes its files.
func (s *Switch) Close() error { return s.teardown.Unwind() }

// claimDir locks the directory and clears it of what a killed switch left.
func (s *Switch) claimDir() error {
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return fmt.Errorf("make the fabric's directory: %w", err)
	}
	dir, err := os.Open(s.dir)
	if err != nil {
		return err
	}
	s.teardown.Push(dir.Close)
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return fmt.Errorf("a switch already runs in %s: stop it, or choose another directory", s.dir)
	} else if err != nil {
		return fmt.Errorf("lock %s: %w", s.dir, err)
	}
	// Closing would not do while a child between fork and exec shares the descriptor.
	s.teardown.Push(func() error { return unix.Flock(int(dir.Fd()), unix.LOCK_UN) })
	s.teardown.Push(s.removeFiles)
	return s.removeFiles()
}

func (s *Switch) removeFiles() error {
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		path := filepath.Join(s.dir, entry.Name())
		if path == wire.SocketPath(s.dir) || strings.HasPrefix(entry.Name(), wire.UnpluggedPrefix) {
			err = errors.Join(err, os.Remove(path))
		}
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (s *Switch) hangUp() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.cancelReturn()
	for conn := range s.conns {
		conn.Interrupt()
	}
}

func (s *Switch) accept(listener *net.UnixListener, serving *sync.WaitGroup) {
	for {
		socket, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			s.log.WithError(err).Warn("Cannot take a connection")
			time.Sleep(acceptRetry)
			continue
		}
		serving.Go(func() { s.serve(wire.NewConn(socket)) })
	}
}

// serve talks to one station, or answers one command.
func (s *Switch) serve(conn *wire.Conn) {
	defer conn.Close()
	s.mu.Lock()
	if s.conns[conn] = struct{}{}; s.closed {
		conn.Interrupt()
	}
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.conns, conn)
	}()

	first, err := conn.Receive()
	if err != nil {
		return
	}
	defer wire.CloseAll(first.Files)
	switch first.Kind {
	case wire.KindHello:
		err = s.serveStation(conn, first.Hello, first.Files)
	case wire.KindCommand:
		err = s.serveCommand(conn, first.Body)
	}
	if err != nil {
		conn.Send(wire.Message{Kind: wire.KindRefusal, Error: err.Error()})
	}
}
