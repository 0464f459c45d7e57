package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/client-go/rest"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/agent/kube"
)

// uninstallPatience is how long an agent serves on after SIGTERM, to learn whether
// ib-cni is being removed. Helm deletes the DaemonSet before the definition.
const uninstallPatience = 5 * time.Second

type kubeFlags struct {
	kube.Config
	primary string
	allow   []string
}

func (f *kubeFlags) register(command *cobra.Command) {
	flags := command.Flags()
	flags.StringVar(&f.Node, "node-name", "", "run in a pod on this Kubernetes node: install the plugin, claim blocks and post events")
	flags.StringVar(&f.Dirs.Bin, "cni-bin-dir", "/opt/cni/bin", "with --node-name, where to install the plugin")
	flags.StringVar(&f.Dirs.Conf, "cni-conf-dir", "/etc/cni/net.d", "with --node-name, where to install the primary network's config list")
	flags.StringVar(&f.primary, "primary", "", "with --node-name, be the primary network with this CNI config list (JSON)")
	flags.StringArrayVar(&f.allow, "allow", nil, "with --node-name, let only these namespaces use a partition, such as 0x8010=storage,backup; repeat it for each partition in use")
	flags.DurationVar(&f.BlockIdle, "block-idle", 10*time.Minute, "with --node-name, give back a block of addresses that has been empty for this long")
}

// A member is the agent's part in a Kubernetes cluster.
type member struct {
	kube.Config
	cluster *kube.Cluster
}

// join gives the agent its cluster. It returns nil outside Kubernetes.
func (f kubeFlags) join(config *agent.Config) (m *member, err error) {
	if f.Node == "" {
		if f.primary != "" || len(f.allow) > 0 {
			return nil, errors.New("--primary and --allow are for Kubernetes: give --node-name too")
		}
		return nil, nil
	}
	if f.BlockIdle < time.Second {
		return nil, fmt.Errorf("--block-idle %v: write 1s or more", f.BlockIdle)
	}
	m = &member{Config: f.Config}
	m.RunDir, m.Log = config.RunDir, config.Log
	if m.Policy, err = kube.ParsePolicy(f.allow); err != nil {
		return nil, fmt.Errorf("--allow: %w", err)
	}
	if f.primary != "" {
		if m.Primary, err = kube.ParsePrimary([]byte(f.primary)); err != nil {
			return nil, fmt.Errorf("--primary: %w", err)
		}
	}
	if m.API, err = rest.InClusterConfig(); err != nil {
		return nil, fmt.Errorf("--node-name is for an agent in a pod with a service account: %w", err)
	}
	if m.cluster, err = kube.New(m.Config); err != nil {
		return nil, err
	}
	config.Cluster = m.cluster
	return m, nil
}

// serve works for the cluster until ctx ends, and then closes the agent.
func (m *member) serve(ctx context.Context, running *agent.Agent) (err error) {
	defer func() { err = errors.Join(err, running.Close()) }()
	program, err := os.Executable()
	if err != nil {
		return err
	}
	if err := m.Dirs.Plugin(filepath.Dir(program)); err != nil {
		return err
	}
	probes, err := answerProbes(running)
	if err != nil {
		return err
	}
	defer probes.Close()

	working, finish := context.WithCancel(context.WithoutCancel(ctx))
	var tasks sync.WaitGroup
	tasks.Go(func() {
		defer finish() // Run ends early if another agent takes over
		m.cluster.Run(working, running)
	})
	select {
	case <-ctx.Done():
	case <-running.Done():
	}
	uninstalled := ctx.Err() != nil && working.Err() == nil && m.cluster.Uninstalled(working, uninstallPatience)
	finish()
	tasks.Wait()
	if !uninstalled {
		return nil
	}
	return m.uninstall(running)
}

func (m *member) uninstall(running *agent.Agent) error {
	m.Log.Info("Removing ib-cni from the node")
	pods := len(running.Report().Pods)
	// ib-cni may have been installed again at once, and the new agent needs the files.
	err := running.Dismantle()
	if errors.Is(err, agent.ErrSuperseded) {
		return nil
	}
	if err := errors.Join(err, m.Dirs.RemoveConfigList(), running.Close()); err != nil {
		return err
	}
	return agent.Erase(m.RunDir, func() error {
		if pods > 0 {
			m.Log.WithField("pods", pods).Warn("Leaving the plugin, without which the runtime could not end the pods that were still attached")
			return nil
		}
		return m.Dirs.RemovePlugin()
	})
}
