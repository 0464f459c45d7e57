// Command ib-fabric is an InfiniBand subnet in software, for one machine.
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func main() {
	if err := newRootCommand().Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "ib-fabric:", err)
		os.Exit(1)
	}
}

// A directory names a fabric. Every command takes one.
type directory struct{ path string }

func (d *directory) controls() fabric.Controls { return fabric.NewClient(d.path) }

func newRootCommand() *cobra.Command {
	dir := &directory{}
	root := &cobra.Command{
		Use:   "ib-fabric",
		Short: "An InfiniBand switch and subnet manager in software, for one machine",
		Example: `  ib-fabric run --dir /run/ib-fabric &
  ib-agent run --fabric /run/ib-fabric --guid 0x100001 &
  ib-fabric status --dir /run/ib-fabric`,
		SilenceUsage:  true,
		SilenceErrors: true,
		Version:       api.Release(),
		PersistentPreRunE: func(command *cobra.Command, _ []string) error {
			if dir.path == "" && command.Example != "" { // cobra's own commands have none
				return errors.New("--dir is required: name the fabric's directory, such as /run/ib-fabric")
			}
			return nil
		},
	}
	root.PersistentFlags().StringVar(&dir.path, "dir", "", "the fabric's `DIR`, where cards and commands find the switch (required)")
	root.AddCommand(newRunCommand(dir), newStatusCommand(dir), newLinkCommand(dir), newRestartCommand(dir), newFaultCommand(dir))
	return root
}

// onPort gives a command its --guid flag and its action.
func onPort(command *cobra.Command, act func(guid ib.GUID, args []string) error) *cobra.Command {
	text := command.Flags().String("guid", "", "the port's `GUID`, such as 0x100001 (required)")
	cobra.CheckErr(command.MarkFlagRequired("guid"))
	command.RunE = func(_ *cobra.Command, args []string) error {
		guid, err := ib.ParseGUID(*text)
		if err != nil {
			return err
		}
		return act(guid, args)
	}
	return command
}
