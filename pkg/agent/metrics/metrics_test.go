package metrics

import (
	"errors"
	"io"
	"net/http"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func busyNode(neighbours int) agent.Report {
	instance := &ipoib.Status{Drops: map[string]uint64{"no_path": 3}, Groups: []ipoib.GroupStatus{{}, {Error: "refused"}, {}}}
	for i := range neighbours {
		instance.Neighbours = append(instance.Neighbours, ipoib.NeighbourStatus{Addr: netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}), Mode: ipoib.ReachDatagram})
	}
	return agent.Report{
		Ready: true, Ports: []partition.PortStatus{{Name: "mlx5_0:1", GUID: 1, Active: true, Drops: map[hermon.DropReason]uint64{hermon.DropNoReceive: 3}, Mbps: 100_000}},
		Partitions: []partition.Status{
			{GUID: 1, PKey: 0x8010, Instance: instance},
			{GUID: 2, PKey: 0x8010, Problem: "the card is away"},
		},
	}
}

func serve(t *testing.T, address string, report agent.Report) *Server {
	t.Helper()
	server, err := Listen(address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(server.Close)
	server.Serve(func() agent.Report { return report })
	return server
}

func get(t *testing.T, server *Server, path string, wantStatus int) string {
	t.Helper()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + server.Addr().String() + path)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != wantStatus {
		t.Fatalf("%s: %s, %v: %s", path, response.Status, err, body)
	}
	return string(body)
}

func TestValues(t *testing.T) {
	server := serve(t, "127.0.0.1:0", busyNode(200))
	server.Observe(api.Add, time.Millisecond, errors.New("refused"))
	server.Observe("made-up", time.Millisecond, nil)
	text := get(t, server, "/metrics", http.StatusOK)
	for _, want := range []string{
		`ib_cni_port_rate_bytes_per_second{port="mlx5_0:1"} 1.25e+10`,
		`ib_cni_partition_up{pkey="0x8010",port="mlx5_0:1"} 1`,
		`ib_cni_neighbours{mode="datagram",pkey="0x8010",port="mlx5_0:1"} 200`,
		`ib_cni_multicast_groups{pkey="0x8010",port="mlx5_0:1",state="joined"} 2`,
		`ib_cni_dropped_packets_total{pkey="0x8010",port="mlx5_0:1",reason="no_path"} 3`,
		`ib_cni_requests_total{result="error",verb="ADD"} 1`,
	} {
		if !strings.Contains(text, want+"\n") {
			t.Errorf("no %s in\n%s", want, text)
		}
	}
	quiet := get(t, serve(t, "127.0.0.1:0", busyNode(0)), "/metrics", http.StatusOK)
	if got, want := strings.Count(text, "\nib_cni_"), strings.Count(quiet, "\nib_cni_"); got != want {
		t.Errorf("neighbours or a made-up verb took the series from %d to %d", want, got)
	}
}

func TestEveryMetricNamedExists(t *testing.T) {
	text := get(t, serve(t, "127.0.0.1:0", busyNode(1)), "/metrics", http.StatusOK)
	names := regexp.MustCompile(`\b(ib_cni|process|go)_[a-z_]+`)
	for _, path := range []string{"deploy/monitoring/rules.yaml", "deploy/monitoring/dashboard.json", "docs/operations.md"} {
		file, err := os.ReadFile("../../../" + path)
		named := names.FindAllString(string(file), -1)
		if err != nil || len(named) == 0 {
			t.Fatalf("%s names no metric: %v", path, err)
		}
		for _, name := range named {
			if !regexp.MustCompile(`(?m)^(# TYPE )?` + name + `[ {]`).MatchString(text) {
				t.Errorf("%s names %s, which the agent does not have", path, name)
			}
		}
	}
}

func TestSuccessorSharesThePort(t *testing.T) {
	old := serve(t, "127.0.0.1:0", busyNode(0))
	get(t, old, "/readyz", http.StatusOK)
	successor := serve(t, old.Addr().String(), agent.Report{Problem: "no port is active"})
	old.Close()
	get(t, successor, "/healthz", http.StatusOK)
	if text := get(t, successor, "/readyz", http.StatusServiceUnavailable); text != "no port is active\n" {
		t.Errorf("/readyz says %q", text)
	}
}
