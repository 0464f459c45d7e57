package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/libcni"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// selectors returns what the flags and the network configs ask for.
func (e *examination) selectors() (selectors []partition.Selector) {
	for _, pkey := range e.PKeys {
		selectors = append(selectors, partition.Selector{PKey: pkey})
	}
	files, err := libcni.ConfFiles(e.NetworkDir, []string{".conf", ".conflist", ".json"})
	if err != nil {
		e.note(Warning, "config", err.Error(), "name the directory of network configs with --network-dir")
	}
	for _, file := range files {
		// A file that is no network at all need not be ours.
		plugins, err := readPlugins(file)
		if err != nil {
			e.note(Warning, "config", fmt.Sprintf("%s: %v", file, err), "correct the file or remove it")
		}
		for _, plugin := range plugins {
			if plugin.Network.Type != "ib-cni" {
				continue
			}
			if config, err := api.ParseConfig(plugin.Bytes); err != nil {
				e.fault("config", fmt.Sprintf("%s: %v", file, err), "correct the file")
			} else {
				selectors = append(selectors, agent.SelectorOf(&config.Network))
			}
		}
	}
	return selectors
}

// readPlugins returns the configs of a file as a runtime gives them to plugins.
func readPlugins(file string) ([]*libcni.PluginConfig, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	if filepath.Ext(file) != ".conflist" {
		plugin, err := libcni.NetworkPluginConfFromBytes(text)
		if err != nil {
			return nil, err
		}
		return []*libcni.PluginConfig{plugin}, nil
	}
	list, err := libcni.NetworkConfFromBytes(text)
	if err != nil {
		return nil, err
	}
	for i, plugin := range list.Plugins {
		if list.Plugins[i], err = libcni.InjectConf(plugin, map[string]any{"name": list.Name, "cniVersion": list.CNIVersion}); err != nil {
			return nil, err
		}
	}
	return list.Plugins, nil
}

// want notes the partition that a selector means: on the port that the agent would
// choose, or else on the one that comes nearest to it.
func (e *examination) want(selector partition.Selector) {
	ports, pkey, err := selector.Narrow(e.ports)
	if err != nil {
		e.fault("config", err.Error(), "correct the network's device or master")
		return
	}
	merit := func(port *hermon.Port) (points int) {
		if e.wanted[partition.Key{GUID: guidOf(port), PKey: pkey}] {
			points += 4
		}
		if _, _, err := port.PKeyFor(pkey); err == nil {
			points += 2
		}
		if port.Info().State == hermon.PortActive {
			points++
		}
		return points
	}
	best := slices.MaxFunc(ports, func(a, b *hermon.Port) int { return merit(a) - merit(b) })
	e.wanted[partition.Key{GUID: guidOf(best), PKey: pkey}] = true
}
