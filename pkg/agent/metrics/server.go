// Package metrics serves an agent's Prometheus metrics and health endpoints.
//
// Labels name ports, partitions and fixed reasons, never pods or neighbours, so the
// number of series does not grow with the cluster.
package metrics

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/singleflight"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/agent"
)

const (
	// Anybody on the node's network may connect, and must not use up the agent's descriptors.
	maxConnections = 64
	patience       = 10 * time.Second
)

// A Server listens on one TCP address.
type Server struct {
	*requests
	listener net.Listener
	http     http.Server
	serving  sync.WaitGroup
}

// Listen takes an address. It shares the port with other agents, since two run at
// once during an upgrade.
func Listen(address string) (*Server, error) {
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
		return errors.Join(controlErr, err)
	}}
	listener, err := config.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w: give a free port of this host, as in :9477 or 127.0.0.1:9477", err)
	}
	return &Server{requests: newRequests(), listener: netutil.LimitListener(listener, maxConnections)}, nil
}

// Addr returns where the server listens.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// Serve answers in the background until Close.
func (s *Server) Serve(report func() agent.Report) {
	// A report interrupts the packet workers, so callers at one moment share it.
	var reports singleflight.Group
	shared := func() agent.Report {
		made, _, _ := reports.Do("", func() (any, error) { return report(), nil })
		return made.(agent.Report)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(state(shared), s.counts, s.durations,
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	// A restart cures a stuck worker, which holds up the report. It does not cure a port that is down.
	routes.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		shared()
		fmt.Fprintln(w, "ok")
	})
	routes.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if now := shared(); now.Ready {
			fmt.Fprintln(w, "ok")
		} else {
			http.Error(w, now.Problem, http.StatusServiceUnavailable)
		}
	})
	s.http.Handler = http.TimeoutHandler(routes, patience, "the agent is stuck\n")
	s.http.ReadTimeout, s.http.WriteTimeout = patience, 2*patience
	s.serving.Go(func() { _ = s.http.Serve(s.listener) }) // it retries until the listener is closed
}

// Close leaves the port to a successor, whether or not the agent goes on. It may be
// repeated.
func (s *Server) Close() {
	_, _ = s.http.Close(), s.listener.Close() // the second is for a server that never served
	s.serving.Wait()
}
