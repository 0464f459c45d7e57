package main

import (
	"context"
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/ib-cni/ib-cni/test/bench/load"
	"github.com/ib-cni/ib-cni/test/lab"
)

// A metric is named by its unit.
type metric string

const (
	gbps        metric = "Gb/s"
	cpuPerGB    metric = "CPU s/GB"
	medianTrip  metric = "µs median"
	p99Trip     metric = "µs p99"
	kpps        metric = "kpps"
	connections metric = "conn/s"
	addTime     metric = "ms ADD"
	delTime     metric = "ms DEL"
	firstTime   metric = "ms"
	agentCPU    metric = "% of a core"
	cores       metric = "cores busy" // of the whole machine
)

type figures map[metric]float64

// A workload is one run on a bed.
type workload func(b *bed, duration time.Duration) (figures, error)

// A family picks a pod's address.
type family func(*lab.Pod) netip.Addr

var ipv4, ipv6 family = (*lab.Pod).IPv4, (*lab.Pod).IPv6

func stream(family family, iperfArgs ...string) workload {
	return func(b *bed, duration time.Duration) (figures, error) {
		if err := b.warmUp(family); err != nil {
			return nil, err
		}
		return meterStream(func() (lab.Throughput, error) {
			return b.lab.Iperf(b.clients[0].Namespace, b.servers[0].Namespace, family(b.servers[0]), duration, iperfArgs...)
		})
	}
}

func meterStream(run func() (lab.Throughput, error)) (figures, error) {
	var got lab.Throughput
	used, err := meter(func() (err error) {
		got, err = run()
		return err
	})
	// A trial of tiny writes can end before the server has read one.
	gigabytes := max(got.Bytes, 1) / 1e9
	return figures{gbps: got.BitsPerSecond / 1e9, cpuPerGB: used.cpu.Seconds() / gigabytes, cores: used.cores()}, err
}

func tripFigures(got load.Result, used usage) figures {
	return figures{medianTrip: got.Median.Seconds() * 1e6, p99Trip: got.P99.Seconds() * 1e6, cores: used.cores()}
}

func roundTrips(interval time.Duration) workload {
	return func(b *bed, duration time.Duration) (figures, error) {
		got, used, err := b.runLoad(load.Echo, load.Job{Program: load.RoundTrips, Duration: duration, Interval: interval})
		return tripFigures(got, used), err
	}
}

func connectionRate(b *bed, duration time.Duration) (figures, error) {
	got, used, err := b.runLoad(load.Echo, load.Job{Program: load.Connections, Duration: duration})
	return figures{connections: got.PerSecond, cores: used.cores()}, err
}

// packetRate sends that many datagrams a call, by UDP GSO if more than one.
func packetRate(size, perCall int) workload {
	return func(b *bed, duration time.Duration) (figures, error) {
		got, used, err := b.runLoad(load.Sink, load.Job{Program: load.Flood, Duration: duration, Size: size, PerCall: perCall})
		return figures{kpps: got.PerSecond / 1e3, cores: used.cores()}, err
	}
}

func besideBulk(work workload) workload {
	return func(b *bed, duration time.Duration) (_ figures, err error) {
		from, to := b.clients[1], b.servers[1]
		server, cmd, err := b.lab.ServeIperf(context.Background(), from.Namespace, to.Namespace, to.IPv4(), "--time=0", "--forceflush")
		if err != nil {
			return nil, err
		}
		client, err := b.lab.Start("bulk stream", cmd)
		if err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, client.Kill(), server.Kill()) }()
		if err := client.AwaitLog("connected to"); err != nil {
			return nil, err
		}
		// Short round trips would prove nothing if the stream stood still for them.
		before, err := bytesReceived(to)
		if err != nil {
			return nil, err
		}
		start := time.Now()
		got, err := work(b, duration)
		if err != nil {
			return nil, err
		}
		after, err := bytesReceived(to)
		got[gbps] = float64(after-before) * 8 / time.Since(start).Seconds() / 1e9
		return got, err
	}
}

func bytesReceived(pod *lab.Pod) (bytes uint64, err error) {
	err = pod.Do(func() error {
		link, err := netlink.LinkByName("eth0")
		if err == nil {
			bytes = link.Attrs().Statistics.RxBytes
		}
		return err
	})
	return bytes, err
}

// addAndDelete times the plugins' whole processes, as a runtime sees them.
func addAndDelete(b *bed, duration time.Duration) (figures, error) {
	pod, err := b.nodes[0].NewPod("passing")
	if err != nil {
		return nil, err
	}
	attachment, err := pod.Prepare("eth0", b.config)
	if err != nil {
		return nil, err
	}
	times := map[metric][]float64{}
	timed := func(m metric, verb func() error) error {
		start := time.Now()
		err := verb()
		times[m] = append(times[m], time.Since(start).Seconds()*1e3)
		return err
	}
	for start := time.Now(); time.Since(start) < duration; {
		if err := errors.Join(timed(addTime, attachment.Add), timed(delTime, attachment.Del)); err != nil {
			return nil, err
		}
		// Work that a plugin leaves for after its answer is not the next pod's to pay for.
		time.Sleep(50 * time.Millisecond)
	}
	return figures{addTime: median(times[addTime]), delTime: median(times[delTime])}, pod.Delete()
}

func idle(b *bed, duration time.Duration) (figures, error) {
	agent := b.nodes[0].Agent.PID()
	before, err := processCPU(agent)
	if err != nil {
		return nil, err
	}
	time.Sleep(duration)
	after, err := processCPU(agent)
	return figures{agentCPU: 100 * (after - before).Seconds() / duration.Seconds()}, err
}

// runLoad runs job in the first client, against a server program in the first server.
func (b *bed) runLoad(serverProgram load.Program, job load.Job) (result load.Result, used usage, err error) {
	if err := b.warmUp(ipv4); err != nil {
		return result, used, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), job.Duration+lab.Patience)
	defer cancel()
	job.Server = netip.AddrPortFrom(b.servers[0].IPv4(), b.lab.NextPort())
	serving := job
	serving.Program = serverProgram
	server, err := startServer(ctx, b.lab, b.servers[0].Namespace, serving)
	if err != nil {
		return result, used, err
	}
	if result, used, err = runClient(ctx, b.clients[0].Namespace, job); err == nil && serverProgram == load.Sink {
		result, err = awaitSink(server)
	}
	return result, used, err
}

func runClient(ctx context.Context, in *lab.Namespace, job load.Job) (result load.Result, used usage, err error) {
	client, err := loadCommand(ctx, in, job)
	if err != nil {
		return result, used, err
	}
	used, err = meter(func() error {
		text, err := lab.Output(client)
		if err != nil {
			return err
		}
		return json.Unmarshal([]byte(text), &result)
	})
	return result, used, err
}

func startServer(ctx context.Context, l *lab.Lab, in *lab.Namespace, job load.Job) (*lab.Process, error) {
	cmd, err := loadCommand(ctx, in, job)
	if err != nil {
		return nil, err
	}
	server, err := l.Start(string(job.Program), cmd)
	if err != nil {
		return nil, err
	}
	return server, server.AwaitLog(load.Ready)
}

func awaitSink(sink *lab.Process) (result load.Result, err error) {
	if err := sink.Wait(); err != nil {
		return result, err
	}
	err = json.Unmarshal([]byte(strings.TrimPrefix(sink.Log(), load.Ready)), &result)
	return result, err
}

func loadCommand(ctx context.Context, in *lab.Namespace, job load.Job) (*exec.Cmd, error) {
	text, err := json.Marshal(job)
	if err != nil {
		return nil, err
	}
	// The lab's first process is this program.
	cmd := in.CommandContext(ctx, "/proc/1/exe", loadArg, string(text))
	cmd.Env = append(os.Environ(), load.Env...)
	return cmd, nil
}
