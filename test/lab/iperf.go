package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"strconv"
	"time"
)

// A Throughput is what an iperf3 server received.
type Throughput struct {
	Bytes         float64 `json:"bytes"`
	BitsPerSecond float64 `json:"bits_per_second"`
}

// NextPort returns a port that the lab has not handed out lately, below those that the
// kernel picks.
func (l *Lab) NextPort() uint16 { return uint16(10000 + l.next(&l.serial)%20000) }

// ServeIperf starts an iperf3 server for one test on addr, and returns it with the
// command of its client.
func (l *Lab) ServeIperf(ctx context.Context, client, server *Namespace, addr netip.Addr, args ...string) (*Process, *exec.Cmd, error) {
	p, port, err := l.StartIperf(server, "--one-off")
	return p, client.iperfClient(ctx, netip.AddrPortFrom(addr, port), args), err
}

// StartIperf starts an iperf3 server on the lab's next port.
func (l *Lab) StartIperf(in *Namespace, args ...string) (*Process, uint16, error) {
	port := l.NextPort()
	p, err := l.Start("iperf3 in "+in.Name, in.Command("iperf3", append(args, "--server", "--forceflush", "--port", strconv.Itoa(int(port)))...))
	if err != nil {
		return nil, 0, err
	}
	return p, port, p.AwaitLog("listening")
}

func (n *Namespace) iperfClient(ctx context.Context, server netip.AddrPort, args []string) *exec.Cmd {
	return n.CommandContext(ctx, "iperf3", append([]string{"--client", server.Addr().String(), "--port", strconv.Itoa(int(server.Port()))}, args...)...)
}

// Iperf runs iperf3 from client to addr, an address of server, for about duration.
func (l *Lab) Iperf(client, server *Namespace, addr netip.Addr, duration time.Duration, args ...string) (Throughput, error) {
	p, port, err := l.StartIperf(server, "--one-off")
	if err != nil {
		return Throughput{}, err
	}
	got, err := client.IperfTo(netip.AddrPortFrom(addr, port), duration, args...)
	return got, errors.Join(err, p.Kill())
}

// IperfTo runs iperf3 against a server that listens already.
func (n *Namespace) IperfTo(server netip.AddrPort, duration time.Duration, args ...string) (Throughput, error) {
	ctx, cancel := context.WithTimeout(context.Background(), duration+Patience)
	defer cancel()
	// iperf3 counts whole seconds and takes 0 for no limit, so a trial counts writes.
	limit := "--blockcount=200"
	if duration >= time.Second {
		limit = fmt.Sprint("--time=", int(duration.Seconds()))
	}
	text, err := Output(n.iperfClient(ctx, server, append([]string{"--json", "--interval=0", limit}, args...)))
	if err != nil {
		return Throughput{}, err
	}
	var report struct {
		Error string
		End   struct {
			Received Throughput `json:"sum_received"`
		}
	}
	if err := json.Unmarshal([]byte(text), &report); err != nil {
		return Throughput{}, fmt.Errorf("read iperf3's report: %w", err)
	}
	if report.Error != "" {
		return Throughput{}, fmt.Errorf("iperf3: %s", report.Error)
	}
	return report.End.Received, nil
}
