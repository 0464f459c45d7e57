package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/containernetworking/cni/libcni"

	"github.com/ib-cni/ib-cni/pkg/api"
)

const (
	// primaryRetry is also how long a fault may last before it is reported, since the
	// first attempt comes before the API server has answered.
	primaryRetry = 3 * time.Second
	// primaryCheck repairs what others have removed.
	primaryCheck = time.Minute
)

// A Primary is the config list of a cluster's primary network.
type Primary struct {
	list    []byte
	network *api.Network
}

// ParsePrimary checks a config list whose first plugin is a routed ib-cni network.
func ParsePrimary(text []byte) (*Primary, error) {
	list, err := libcni.ConfListFromBytes(text)
	if err != nil {
		return nil, err
	}
	if len(list.Plugins) == 0 || list.Plugins[0].Network.Type != "ib-cni" {
		return nil, errors.New(`the first of "plugins" must have "type": "ib-cni"`)
	}
	first, err := libcni.InjectConf(list.Plugins[0], map[string]any{"name": list.Name})
	if err != nil {
		return nil, err
	}
	config, err := api.ParseConfig(first.Bytes)
	if err != nil {
		return nil, err
	}
	if config.Network.Attach != api.Routed || len(config.Network.Ranges) > 0 {
		return nil, fmt.Errorf(`a primary network has "attach": %q and no "ranges", since it uses each node's pod CIDRs`, api.Routed)
	}
	// Requests are compared with the network, and they have been through JSON.
	p := &Primary{list: text}
	wire, err := json.Marshal(config.Network)
	if err != nil {
		return nil, err
	}
	return p, json.Unmarshal(wire, &p.network)
}

// keepPrimary keeps the node on the primary network with a route to every other, or
// off it if there is none.
func (c *Cluster) keepPrimary(ctx context.Context, running Agent) {
	if c.config.Primary == nil {
		if err := errors.Join(c.config.Dirs.RemoveConfigList(), running.Unanchor()); err != nil && ctx.Err() == nil {
			c.config.Log.WithError(err).Error("Cannot remove an earlier primary network")
		}
		return
	}
	serving := false
	for healthy := time.Now(); ; {
		pause := primaryCheck
		if err := c.servePrimary(ctx, running); err == nil {
			if !serving {
				c.config.Log.WithField("podCIDRs", fmt.Sprint(c.nodes.view().PodCIDRs)).Info("Serving the primary network")
			}
			serving, healthy = true, time.Now()
		} else {
			if ctx.Err() == nil && time.Since(healthy) >= primaryRetry {
				c.events.warnNode("PrimaryNetworkDown", err.Error())
			}
			serving, pause = false, primaryRetry
		}
		if !c.nodes.changed.wait(ctx, pause) {
			return
		}
	}
}

// servePrimary writes the list last, since that turns the node Ready.
func (c *Cluster) servePrimary(ctx context.Context, running Agent) error {
	if err := c.nodes.memo.write(c.nodes.view()); err != nil {
		return err
	}
	if _, err := c.nodes.podRanges(c.config.Primary.network); err != nil {
		return err
	}
	if err := running.Anchor(ctx, c.config.Primary.network); err != nil {
		return err
	}
	return c.config.Dirs.ConfigList(c.config.Primary.list)
}
