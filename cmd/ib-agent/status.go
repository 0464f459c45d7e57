package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/signal"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/agent"
)

const shortestInterval = 100 * time.Millisecond

func statusCommand(runDir *string) *cobra.Command {
	command := &cobra.Command{
		Use:   "status",
		Short: "Show ports, partitions, groups, pods, neighbours and counters",
		Long: `Show ports, partitions, groups, pods, neighbours and counters.

The exit status is 0 once the agent can serve ADD.`,
		Example: `  ib-agent status
  ib-agent status --watch
  ib-agent status --json | jq .pods`,
		Args: cobra.NoArgs,
	}
	asJSON := command.Flags().Bool("json", false, "print JSON, for scripts; with --watch, one line each time")
	watching := command.Flags().BoolP("watch", "w", false, "print again and again, with rates, until interrupted")
	interval := command.Flags().Duration("interval", time.Second, "how often --watch prints")
	command.RunE = func(command *cobra.Command, _ []string) error {
		if *interval < shortestInterval {
			return fmt.Errorf("--interval %v: write %v or more", *interval, shortestInterval)
		}
		if *watching {
			return watch(command, *runDir, *interval, *asJSON)
		}
		report, err := agent.FetchReport(*runDir)
		if err != nil {
			return err
		}
		if *asJSON {
			err = writeJSON(command.OutOrStdout(), report)
		} else {
			err = report.WriteTables(command.OutOrStdout(), nil)
		}
		if err == nil && !report.Ready {
			return errors.New(report.Problem)
		}
		return err
	}
	return command
}

// watch goes on while the agent is away, since a restart is worth watching.
func watch(command *cobra.Command, runDir string, interval time.Duration, asJSON bool) error {
	const clearScreen = "\x1b[H\x1b[2J"
	out, separator := command.OutOrStdout(), "\n"
	if isTerminal(unix.Stdout) {
		separator = clearScreen
	}
	var earlier *agent.Report
	for ; ; time.Sleep(interval) {
		report, err := agent.FetchReport(runDir)
		switch {
		case err != nil && earlier == nil:
			return err
		case err != nil:
			command.PrintErrln("ib-agent:", err)
			continue
		case asJSON:
			err = json.NewEncoder(out).Encode(report)
		default:
			fmt.Fprint(out, separator, report.Time.Format(time.TimeOnly), " ")
			err = report.WriteTables(out, earlier)
		}
		if err != nil {
			return err
		}
		earlier = &report
	}
}

func writeJSON[T any](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

func isTerminal(fd int) bool {
	_, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	return err == nil
}

// untilInterrupted returns a context that the first SIGINT or SIGTERM ends. A second
// ends the process.
func untilInterrupted(parent context.Context) (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(parent, unix.SIGTERM, unix.SIGINT)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}
