package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

func newLinkCommand(dir *directory) *cobra.Command {
	return onPort(&cobra.Command{
		Use:     "link up|down",
		Short:   "Plug or pull a port's cable",
		Example: "  ib-fabric link --dir /run/ib-fabric --guid 0x100001 down",
	}, func(guid ib.GUID, args []string) error {
		state := strings.Join(args, " ")
		if state != "up" && state != "down" {
			return fmt.Errorf("%q is not a link's state: say up or down", state)
		}
		return dir.controls().SetLink(guid, state == "up")
	})
}

func newRestartCommand(dir *directory) *cobra.Command {
	var restart fabric.Restart
	command := &cobra.Command{
		Use:   "restart-sm",
		Short: "Restart the subnet manager, which forgets all memberships",
		Example: `  ib-fabric restart-sm --dir /run/ib-fabric
  ib-fabric restart-sm --dir /run/ib-fabric --silent --new-lid --away 2s`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return dir.controls().RestartSM(restart) },
	}
	command.Flags().BoolVar(&restart.Silent, "silent", false, "do not ask the ports to reregister")
	command.Flags().BoolVar(&restart.NewLID, "new-lid", false, "fail over: the manager's LID changes, with no event")
	command.Flags().DurationVar(&restart.Away, "away", 0, "leave MADs unanswered for this long first; forwarding goes on")
	return command
}

func newFaultCommand(dir *directory) *cobra.Command {
	command := &cobra.Command{
		Use:   "fault",
		Short: "Break a port, a card or the whole fabric",
		Example: `  ib-fabric fault --dir /run/ib-fabric new-lid --guid 0x100001
  ib-fabric fault --dir /run/ib-fabric impair --loss 0.01 --delay 5ms`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return errors.New("name a fault: `ib-fabric fault --help` lists them")
		},
	}
	for _, fault := range []struct {
		name, short string
		inflict     func(fabric.Controls, ib.GUID) error
	}{
		{"new-lid", "Give a port another LID", fabric.Controls.ChangeLID},
		{"sqe", "Fail the next send of a port's datagram queue pairs, which puts them in SQE", fabric.Controls.FailSends},
		{"qp-error", "Put all of a port's queue pairs in ERR", fabric.Controls.FailQPs},
		{"fatal", "Give a card a fatal error; it works again once reopened", fabric.Controls.FailDevice},
		{"groups-full", "Take the free entries of a card's multicast table", fabric.Controls.FillGroups},
		{"unplug", "Take a card out of its machine", fabric.Controls.Unplug},
		{"replug", "Put an unplugged card back", fabric.Controls.Replug},
	} {
		command.AddCommand(onPort(&cobra.Command{
			Use: fault.name, Short: fault.short, Args: cobra.NoArgs,
			Example: "  ib-fabric fault --dir /run/ib-fabric " + fault.name + " --guid 0x100001",
		}, func(guid ib.GUID, _ []string) error { return fault.inflict(dir.controls(), guid) }))
	}
	command.AddCommand(newPrefixCommand(dir), newImpairCommand(dir))
	return command
}

func newPrefixCommand(dir *directory) *cobra.Command {
	return &cobra.Command{
		Use:     "prefix PREFIX",
		Short:   "Change the subnet prefix, and so every port's GID",
		Example: "  ib-fabric fault --dir /run/ib-fabric prefix 0xfec0000000000001",
		Args:    cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			digits, isHex := strings.CutPrefix(args[0], "0x")
			prefix, err := strconv.ParseUint(digits, 16, 64)
			if !isHex || err != nil {
				return fmt.Errorf("%q is not a subnet prefix: write 16 hex digits after 0x, such as 0xfec0000000000001", args[0])
			}
			return dir.controls().SetSubnetPrefix(prefix)
		},
	}
}

func newImpairCommand(dir *directory) *cobra.Command {
	var loss float64
	var delay time.Duration
	command := &cobra.Command{
		Use:   "impair",
		Short: "Set loss and delay on the whole fabric; with no flags, end both",
		Example: `  ib-fabric fault --dir /run/ib-fabric impair --loss 0.01 --delay 5ms
  ib-fabric fault --dir /run/ib-fabric impair`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return dir.controls().Impair(loss, delay) },
	}
	command.Flags().Float64Var(&loss, "loss", 0, "the share of packets to lose, from 0 to 1")
	command.Flags().DurationVar(&delay, "delay", 0, "how long to hold each packet back")
	return command
}
