package main

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/spf13/cobra"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/agent/doctor"
	"github.com/ib-cni/ib-cni/pkg/hermon/rdmacore"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

type doctorFlags struct {
	fabric, peer, networkDir string
	guids, pkeys             []string
	asJSON                   bool
}

func doctorCommand(runDir *string) *cobra.Command {
	var f doctorFlags
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Find what keeps pods from the fabric, and say how to mend it",
		Long: `Find what keeps pods from the fabric, and say how to mend it.

It works with or without a running agent, and joins and leaves no group. The root
cause comes first. The exit status is 1 if there is a fault.`,
		Example: `  ib-agent doctor
  ib-agent doctor --pkey 0x8010 --peer 10.60.2.1
  ib-agent doctor --fabric /run/ib-fabric --guid 0x100001`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			config, err := f.config(*runDir)
			if err != nil {
				return err
			}
			findings := doctor.Examine(command.Context(), config)
			if f.asJSON {
				err = writeJSON(command.OutOrStdout(), findings)
			} else {
				err = findings.Write(command.OutOrStdout())
			}
			if err == nil && findings.Faults() > 0 {
				return errors.New("found a fault: mend the first, then ask again")
			}
			return err
		},
	}
	flags := command.Flags()
	flags.StringArrayVar(&f.pkeys, "pkey", nil, "a partition that must work, such as 0x8010; may be repeated")
	flags.StringVar(&f.peer, "peer", "", "have the agent send a datagram of the full MTU to this IP address")
	flags.StringVar(&f.networkDir, "network-dir", "/etc/cni/net.d", "directory of network configs that must work")
	flags.StringVar(&f.fabric, "fabric", "", "examine the software fabric in this directory (default: what the agent uses)")
	flags.StringArrayVar(&f.guids, "guid", nil, "GUID of a software port, such as 0x100001; may be repeated")
	flags.BoolVar(&f.asJSON, "json", false, "print JSON, for scripts")
	command.MarkFlagsRequiredTogether("fabric", "guid")
	return command
}

func (f doctorFlags) config(runDir string) (config doctor.Config, err error) {
	config = doctor.Config{RunDir: runDir, Cards: rdmacore.New(), NetworkDir: f.networkDir}
	for _, text := range f.pkeys {
		pkey, err := ib.ParsePKey(text)
		if err != nil {
			return config, fmt.Errorf("--pkey: %w", err)
		}
		config.PKeys = append(config.PKeys, pkey)
	}
	if f.peer != "" {
		peer, err := netip.ParseAddr(f.peer)
		if config.Peer = peer.Unmap().WithZone(""); err != nil || !config.Peer.IsGlobalUnicast() && !config.Peer.IsLinkLocalUnicast() {
			return config, fmt.Errorf("--peer %q: write the IP address of a pod or host on the partition", f.peer)
		}
	}
	if len(f.guids) > 0 {
		config.Fabric = &agent.SoftFabric{Dir: f.fabric}
		config.Fabric.GUIDs, err = parseGUIDs(f.guids, ib.ParseGUID)
	}
	return config, err
}
