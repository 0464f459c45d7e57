// Package load holds the two ends of each small-packet workload. Each end runs as a
// process of its own with one thread and blocking sockets, as a C program would.
package load

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Env keeps the Go runtime from interrupting a program.
var Env = []string{"GOGC=off", "GODEBUG=asyncpreemptoff=1"}

// Ready is the line that a server prints once it listens.
const Ready = "ready\n"

// A Program is one end of a workload.
type Program string

// Echo serves RoundTrips and Connections; Sink serves Flood.
const (
	Echo        Program = "echo"
	RoundTrips  Program = "round-trips"
	Connections Program = "connections"
	Sink        Program = "sink"
	Flood       Program = "flood"
)

// A Job tells a process what to do.
type Job struct {
	Program  Program
	Server   netip.AddrPort
	Duration time.Duration
	Interval time.Duration // between the starts of round trips
	Size     int           // of a datagram
	PerCall  int           // datagrams in each write
}

// A Result is what RoundTrips, Connections and Sink print as they end.
type Result struct {
	PerSecond   float64
	Median, P99 time.Duration
}

// Run does a job given as JSON, and prints its result as JSON.
func Run(text string) error {
	var job Job
	if err := json.Unmarshal([]byte(text), &job); err != nil {
		return err
	}
	program, ok := map[Program]func(Job) (Result, error){
		Echo: echo, RoundTrips: roundTrips, Connections: connections, Sink: sink, Flood: flood,
	}[job.Program]
	if !ok {
		return fmt.Errorf("no program is called %q", job.Program)
	}
	result, err := program(job)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}

// echo serves one connection at a time until it is killed.
func echo(job Job) (Result, error) {
	listener, err := bind(unix.SOCK_STREAM, job.Server)
	if err != nil {
		return Result{}, err
	}
	if err := unix.Listen(int(listener), unix.SOMAXCONN); err != nil {
		return Result{}, err
	}
	fmt.Print(Ready)
	var b [1]byte
	for {
		fd, _, errno := unix.RawSyscall6(unix.SYS_ACCEPT4, uintptr(listener), 0, 0, 0, 0, 0)
		if errno != 0 {
			return Result{}, os.NewSyscallError("accept", errno)
		}
		for conn := socket(fd); ; {
			if n, _ := conn.read(b[:]); n == 0 || conn.write(b[:]) != nil {
				break
			}
		}
		unix.Close(int(fd))
	}
}

func exchange(conn socket) error {
	var b [1]byte
	if err := conn.write(b[:]); err != nil {
		return err
	}
	n, err := conn.read(b[:])
	if n == 0 && err == nil {
		return io.ErrUnexpectedEOF
	}
	return err
}

func roundTrips(job Job) (Result, error) {
	conn, err := dial(unix.SOCK_STREAM, job.Server)
	if err != nil {
		return Result{}, err
	}
	return repeat(job, func() error { return exchange(conn) })
}

func connections(job Job) (Result, error) {
	return repeat(job, func() error {
		conn, err := dial(unix.SOCK_STREAM, job.Server)
		if err != nil {
			return err
		}
		return errors.Join(exchange(conn), conn.reset())
	})
}

func repeat(job Job, step func() error) (Result, error) {
	times := make([]time.Duration, 0, 1<<20)
	start := time.Now()
	for len(times) == 0 || time.Since(start) < job.Duration {
		before := time.Now()
		if err := step(); err != nil {
			return Result{}, err
		}
		took := time.Since(before)
		times = append(times, took)
		if took < job.Interval {
			rest := unix.NsecToTimespec((job.Interval - took).Nanoseconds())
			if err := unix.Nanosleep(&rest, nil); err != nil {
				return Result{}, err
			}
		}
	}
	rate := float64(len(times)) / time.Since(start).Seconds()
	slices.Sort(times)
	return Result{PerSecond: rate, Median: times[len(times)/2], P99: times[len(times)*99/100]}, nil
}

func flood(job Job) (Result, error) {
	conn, err := dial(unix.SOCK_DGRAM, job.Server)
	if err == nil && job.PerCall > 1 {
		err = unix.SetsockoptInt(int(conn), unix.SOL_UDP, unix.UDP_SEGMENT, job.Size)
	}
	if err != nil {
		return Result{}, err
	}
	datagram := make([]byte, job.Size*max(job.PerCall, 1))
	for start := time.Now(); time.Since(start) < job.Duration; {
		if err := conn.write(datagram); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return Result{}, err
		}
	}
	return Result{}, nil
}

// sink counts datagrams from the first until they cease.
func sink(job Job) (Result, error) {
	const (
		silence = 300 * time.Millisecond
		// Room for a time slice of the sender's, so that the path loses packets, not this.
		queueBytes = 8 << 20
	)
	conn, err := bind(unix.SOCK_DGRAM, job.Server)
	if group := job.Server.Addr(); err == nil && group.IsMulticast() {
		err = unix.SetsockoptIPMreq(int(conn), unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreq{Multiaddr: group.As4()})
	}
	if err != nil {
		return Result{}, err
	}
	if err := unix.SetsockoptInt(int(conn), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, queueBytes); err != nil {
		return Result{}, err
	}
	fmt.Print(Ready)
	datagram := make([]byte, job.Size)
	if _, err := conn.read(datagram); err != nil {
		return Result{}, err
	}
	if err := conn.setReadTimeout(silence); err != nil {
		return Result{}, err
	}
	first, busy := time.Now(), time.Duration(0)
	for count := 1; ; count++ {
		_, err := conn.read(datagram)
		if errors.Is(err, unix.EAGAIN) {
			return Result{PerSecond: float64(count) / max(busy, job.Duration).Seconds()}, nil
		}
		if err != nil {
			return Result{}, err
		}
		busy = time.Since(first)
	}
}
