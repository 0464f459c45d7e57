package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/ib-cni/ib-cni/pkg/agent"
)

const (
	// probeSocket is private to the pod. During a rollout two agents share the node's
	// ports and the run directory, where a probe could reach the wrong one.
	probeSocket  = "/run/ib-agent/probe.sock"
	probeTimeout = 5 * time.Second
)

func probeCommand(runDir *string) *cobra.Command {
	return &cobra.Command{
		Use:   "probe",
		Short: "Succeed if this pod's own agent responds, for the kubelet",
		Long: `Succeed if this pod's own agent responds, for the kubelet.

An agent responds once it has taken over the node and installed the plugin, with
or without a card. Use status to learn whether it can serve ADD.`,
		Example: `  kubectl -n kube-system exec daemonset/ib-cni -- ib-agent probe`,
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			conn, err := net.DialTimeout("unix", probeSocket, probeTimeout)
			if err != nil {
				return explainAbsence(*runDir, err)
			}
			defer conn.Close()
			if err = conn.SetDeadline(time.Now().Add(probeTimeout)); err == nil {
				_, err = io.ReadFull(conn, make([]byte, 1))
			}
			if err != nil {
				return fmt.Errorf("the agent does not respond: %w", err)
			}
			return nil
		},
	}
}

// explainAbsence relies on a probe having the environment of the pod's agent.
func explainAbsence(runDir string, dialErr error) error {
	own, err := generation()
	if err != nil {
		return err
	}
	if reason := agent.WhyStandBy(runDir, own); reason != nil {
		return fmt.Errorf("this pod's agent stands by: %w", reason)
	}
	return fmt.Errorf("no agent has started in this pod: %w", dialErr)
}

func answerProbes(running *agent.Agent) (io.Closer, error) {
	// The pod's earlier container may have been killed.
	if err := os.Remove(probeSocket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := net.Listen("unix", probeSocket)
	if err != nil {
		return nil, fmt.Errorf("%w: mount an emptyDir there", err)
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			running.Usage() // it takes the locks that ADD needs, and waits for nothing else
			_, _ = conn.Write([]byte{'\n'})
			conn.Close()
		}
	}()
	return listener, nil
}
