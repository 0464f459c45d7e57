package main

import (
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/agent/metrics"
)

// startWithMetrics listens first, so that a bad address fails before the agent has
// taken over from another.
func startWithMetrics(config agent.Config, address string) (running *agent.Agent, stopMetrics func(), err error) {
	if address == "" {
		running, err = agent.Start(config)
		return running, func() {}, err
	}
	server, err := metrics.Listen(address)
	if err != nil {
		return nil, nil, fmt.Errorf("--metrics-address: %w", err)
	}
	config.OnRequest = server.Observe
	if running, err = agent.Start(config); err != nil {
		server.Close()
		return nil, nil, err
	}
	server.Serve(running.ReportWhileOpen)
	go func() {
		<-running.Done() // a successor has the pods, and should get every scrape
		server.Close()
	}()
	config.Log.WithField("address", server.Addr().String()).Info("Serving metrics")
	return running, server.Close, nil
}
