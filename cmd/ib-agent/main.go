// Command ib-agent is the node agent, and the operator's view of it.
package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/ib-cni/ib-cni/pkg/api"
)

func main() {
	if err := rootCommand().Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "ib-agent:", err)
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "ib-agent",
		Short: "Put a node's pods on InfiniBand partitions",
		Example: `  ib-agent run
  ib-agent status --watch
  ib-agent doctor --pkey 0x8010`,
		Version:       api.Release(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	runDir := root.PersistentFlags().String("run-dir", api.DefaultRunDir, "directory of the socket, the records and the partitions' namespaces")
	root.AddCommand(runCommand(runDir), probeCommand(runDir), statusCommand(runDir), doctorCommand(runDir), captureCommand(runDir))
	addCompletionExamples(root)
	return root
}
