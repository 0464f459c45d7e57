package lab

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/version"
)

// Network parses the JSON of one plugin's config or of a list. Where ib-cni has no
// `socket` key, it gets this node's.
func (n *Node) Network(config string) (*libcni.NetworkConfigList, error) {
	var list struct {
		Name       string            `json:"name"`
		CNIVersion string            `json:"cniVersion"`
		Plugins    []json.RawMessage `json:"plugins"`
	}
	text := []byte(config)
	err := json.Unmarshal(text, &list)
	if err == nil && list.Plugins == nil {
		list.Plugins = []json.RawMessage{text}
		text, err = json.Marshal(list)
	}
	if err != nil {
		return nil, fmt.Errorf("parse the network config: %w", err)
	}
	network, err := libcni.NetworkConfFromBytes(text)
	if err != nil {
		return nil, err
	}
	for i, plugin := range network.Plugins {
		var keys struct{ Socket json.RawMessage }
		if err := json.Unmarshal(plugin.Bytes, &keys); err != nil {
			return nil, err
		}
		if plugin.Network.Type != "ib-cni" || keys.Socket != nil {
			continue
		}
		if network.Plugins[i], err = libcni.InjectConf(plugin, map[string]any{"socket": n.Socket()}); err != nil {
			return nil, err
		}
	}
	return network, nil
}

// CNI calls f as the node's container runtime would call libcni: in the node's
// namespace, with the node's own cache of results and a deadline.
func (n *Node) CNI(f func(context.Context, *libcni.CNIConfig) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	// With no Stderr, what a failing plugin prints goes into the error.
	plugins := &invoke.DefaultExec{RawExec: new(invoke.RawExec), PluginDecoder: version.PluginDecoder{}}
	cache := filepath.Join(n.Lab.Dir, "cni", filepath.Base(n.RunDir))
	return n.Do(func() error { return f(ctx, libcni.NewCNIConfigWithCacheDir(n.Lab.PluginPath(), cache, plugins)) })
}
