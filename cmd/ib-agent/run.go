package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/rdmacore"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

type runFlags struct {
	kubernetes                  kubeFlags
	fabric, logLevel, logFormat string
	metricsAddress              string
	guids, gateways             []string
	workers                     int
	waitForCard                 bool
}

func runCommand(runDir *string) *cobra.Command {
	var f runFlags
	command := &cobra.Command{
		Use:   "run",
		Short: "Serve the CNI plugin and carry pods' traffic, in the foreground",
		Long: `Serve the CNI plugin and carry pods' traffic, in the foreground.

On SIGTERM or SIGINT, pods keep their links and addresses for the next agent.

If an agent runs on the directory already, this one takes over without a gap, and
the other stands by. IB_CNI_GENERATION orders them: none takes over from a higher
number. It defaults to the time at which the program was installed.`,
		Example: `  ib-agent run
  ib-agent run --fabric /run/ib-fabric --guid 0x100001`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			config, err := f.config(*runDir)
			if err != nil {
				return err
			}
			if config.Generation, err = generation(); err != nil {
				return err
			}
			ctx, stop := untilInterrupted(command.Context())
			defer stop()
			return agent.TakeTurns(ctx, config, func(config agent.Config) error { return f.serve(ctx, config) })
		},
	}
	flags := command.Flags()
	flags.StringVar(&f.fabric, "fabric", "", "use the software fabric in this directory, and not the machine's cards")
	flags.StringArrayVar(&f.guids, "guid", nil, "GUID of a software port, such as 0x100001, or auto to derive it from --node-name; repeat it for several rails")
	flags.StringArrayVar(&f.gateways, "eoib-gateway", nil, "be an EoIB gateway for a partition, and bridge it to an Ethernet: `PKEY[=INTERFACE]`; repeat it for several")
	flags.IntVar(&f.workers, "workers", 0, "packet workers per port (default: by the number of CPUs)")
	flags.BoolVar(&f.waitForCard, "wait-for-card", false, "idle on a node without a card, and do not fail")
	flags.StringVar(&f.logLevel, "log-level", "info", "debug, info, warn or error")
	flags.StringVar(&f.logFormat, "log-format", "text", "text or json")
	flags.StringVar(&f.metricsAddress, "metrics-address", "", "serve /metrics, /healthz and /readyz here, such as :9477 (default: no TCP port)")
	f.kubernetes.register(command)
	command.MarkFlagsRequiredTogether("fabric", "guid")
	return command
}

// serve runs one agent until ctx ends or another agent has taken over.
func (f runFlags) serve(ctx context.Context, config agent.Config) error {
	member, err := f.kubernetes.join(&config)
	if err != nil {
		return err
	}
	running, stopMetrics, err := startWithMetrics(config, f.metricsAddress)
	if err != nil {
		return err
	}
	defer stopMetrics()
	if member != nil {
		return member.serve(ctx, running)
	}
	select {
	case <-ctx.Done():
	case <-running.Done():
	}
	return running.Close()
}

func (f runFlags) config(runDir string) (config agent.Config, err error) {
	if f.workers < 0 || f.workers > datapath.MaxWorkers {
		return config, fmt.Errorf("--workers %d: write a number from 1 to %d", f.workers, datapath.MaxWorkers)
	}
	if runDir == "" {
		return config, errors.New("--run-dir is empty: name a directory, or leave the flag out")
	}
	config = agent.Config{Workers: f.workers, WaitForCard: f.waitForCard}
	if config.RunDir, err = filepath.Abs(runDir); err != nil {
		return config, err
	}
	if config.Gateways, err = parseGateways(f.gateways); err != nil {
		return config, err
	}
	if config.Log, err = f.logger(); err != nil {
		return config, err
	}
	config.Provider, err = f.provider()
	return config, err
}

func (f runFlags) provider() (hermon.Provider, error) {
	if len(f.guids) == 0 {
		return rdmacore.New(), nil
	}
	guids, err := parseGUIDs(f.guids, f.parseGUID)
	if err != nil {
		return nil, err
	}
	return soft.New(f.fabric, guids...), nil
}

func parseGUIDs(texts []string, parse func(string) (ib.GUID, error)) (guids []ib.GUID, _ error) {
	for _, text := range texts {
		guid, err := parse(text)
		if err != nil {
			return nil, fmt.Errorf("--guid: %w", err)
		}
		if slices.Contains(guids, guid) {
			return nil, fmt.Errorf("--guid %s is given twice: each port needs its own", text)
		}
		guids = append(guids, guid)
	}
	return guids, nil
}

func (f runFlags) parseGUID(text string) (ib.GUID, error) {
	if text != "auto" {
		return ib.ParseGUID(text)
	}
	if f.kubernetes.Node == "" {
		return 0, errors.New("auto derives the GUID from the node's name: give --node-name too")
	}
	digest := sha256.Sum256([]byte(f.kubernetes.Node))
	return ib.GUID(binary.BigEndian.Uint64(digest[:])), nil
}

func (f runFlags) logger() (*logrus.Logger, error) {
	log := logrus.New()
	level, err := logrus.ParseLevel(f.logLevel)
	if err != nil {
		return nil, fmt.Errorf("--log-level %q: write debug, info, warn or error", f.logLevel)
	}
	log.SetLevel(level)
	const withMilliseconds = "2006-01-02T15:04:05.000Z07:00"
	switch f.logFormat {
	case "text":
		log.SetFormatter(&logrus.TextFormatter{FullTimestamp: true, TimestampFormat: withMilliseconds})
	case "json":
		log.SetFormatter(&logrus.JSONFormatter{TimestampFormat: withMilliseconds})
	default:
		return nil, fmt.Errorf("--log-format %q: write text or json", f.logFormat)
	}
	return log, nil
}
