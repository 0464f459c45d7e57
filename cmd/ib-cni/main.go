// Command ib-cni is the CNI plugin. It checks the config, runs a delegated IPAM
// plugin if there is one, and asks the node's ib-agent for the rest.
//
// A runtime starts it anew for every call, so it imports nothing that is slow to
// initialise, and does without the runtime's watch on its CPU limit.
//
//go:debug updatemaxprocs=0
package main

import (
	"errors"
	"os"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/ib-cni/ib-cni/pkg/api"
)

func main() {
	// The agent refuses the node's own namespace. skel would check again, at the price of a thread.
	_ = os.Setenv("CNI_NETNS_OVERRIDE", "1") // fails only on a bad name
	skel.PluginMainFuncs(skel.CNIFuncs{
		Add:    typed(add, types.ErrTryAgainLater),
		Del:    typed(del, types.ErrTryAgainLater),
		Check:  typed(check, types.ErrTryAgainLater),
		GC:     typed(collect, types.ErrTryAgainLater),
		Status: typed(status, types.ErrLimitedConnectivity),
	}, version.VersionsStartingFrom("0.3.0"), "CNI plugin ib-cni "+api.Release())
}

// typed gives a verb's errors their code. Left to itself, skel would print only the
// innermost typed error and drop what was said around it.
func typed(verb func(*skel.CmdArgs) error, agentDown uint) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		switch err := verb(args); {
		case err == nil:
			return nil
		case errors.Is(err, api.ErrAgentDown):
			return api.Typed(err, agentDown)
		default:
			return api.Typed(err, types.ErrInternal)
		}
	}
}
