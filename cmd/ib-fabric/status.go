package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/ib-cni/ib-cni/pkg/fabric"
)

func newStatusCommand(dir *directory) *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "status",
		Short: "Show ports, P_Key tables, counters and multicast groups",
		Example: `  ib-fabric status --dir /run/ib-fabric
  ib-fabric status --dir /run/ib-fabric --json`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			status, err := dir.controls().Status()
			if err != nil {
				return err
			}
			if !asJSON {
				return printStatus(command.OutOrStdout(), status)
			}
			encoder := json.NewEncoder(command.OutOrStdout())
			encoder.SetIndent("", "  ")
			return encoder.Encode(status)
		},
	}
	command.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return command
}

func printStatus(out io.Writer, status fabric.Status) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	manager := fmt.Sprintf("at LID %#x", status.SMLID)
	if status.SMAway {
		manager = "away"
	}
	fmt.Fprintf(w, "Subnet manager %s; %d SA requests; loss %v, delay %s\n", manager, status.SARequests, status.Loss, status.Delay)

	fmt.Fprintln(w, "\nPORT\tSTATE\tLID\tGID\tOPEN\tP_KEYS\tSENT (BYTES)\tRECEIVED (BYTES)\tDROPS")
	for _, p := range status.Ports {
		c := p.Counters
		fmt.Fprintf(w, "%s\t%s\t%#x\t%s\t%d\t%s\t%d (%d)\t%d (%d)\t%s\n", p.GUID, p.State, p.LID, p.GID, p.Stations,
			strings.Trim(fmt.Sprint(p.PKeys), "[]"), c.SentPackets, c.SentBytes, c.ReceivedPackets, c.ReceivedBytes, pairs(c.Drops))
	}

	fmt.Fprintln(w, "\nGROUP\tMLID\tP_KEY\tQ_KEY\tMTU\tMEMBERS")
	for _, g := range status.Groups {
		fmt.Fprintf(w, "%s\t%#x\t%s\t%s\t%d\t%s\n", g.MGID, g.MLID, g.PKey, g.QKey, g.MTU, pairs(g.Members))
	}
	return w.Flush()
}

func pairs[K cmp.Ordered, V any](m map[K]V) string {
	var list []string
	for _, key := range slices.Sorted(maps.Keys(m)) {
		list = append(list, fmt.Sprintf("%v=%v", key, m[key]))
	}
	return cmp.Or(strings.Join(list, " "), "-")
}
