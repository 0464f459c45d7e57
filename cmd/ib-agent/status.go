package main

import (
	"encoding/json"
	"errors"

	"github.com/spf13/cobra"

	"github.com/ib-cni/ib-cni/pkg/agent"
)

func statusCommand(runDir *string) *cobra.Command {
	command := &cobra.Command{
		Use:   "status",
		Short: "Show ports, partitions, pods, neighbours and counters",
		Long: `Show ports, partitions, pods, neighbours and counters.

The exit status is 0 once the agent can serve ADD.`,
		Example: `  ib-agent status
  ib-agent status --json | jq .pods`,
		Args: cobra.NoArgs,
	}
	asJSON := command.Flags().Bool("json", false, "print JSON, for scripts")
	command.RunE = func(command *cobra.Command, _ []string) error {
		report, err := agent.FetchReport(*runDir)
		if err != nil {
			return err
		}
		if *asJSON {
			encoder := json.NewEncoder(command.OutOrStdout())
			encoder.SetIndent("", "  ")
			err = encoder.Encode(report)
		} else {
			err = report.WriteTables(command.OutOrStdout())
		}
		if err == nil && !report.Ready {
			return errors.New(report.Problem)
		}
		return err
	}
	return command
}
