package agent

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
)

// The anchor keeps the node on its routed network while it has no pods there: its
// own processes and its Services must still reach those of other nodes.
type anchor struct {
	mu   sync.Mutex
	site *site
}

// isAnchor tells the anchor's record from a pod's.
func (r record) isAnchor() bool { return r.Link.Link == "" && len(r.Router.Addresses) > 0 }

func (a *Agent) anchorPath() string {
	return filepath.Join(a.config.RunDir, "anchor"+api.RecordSuffix)
}

// Anchor joins the node to a routed network until Unanchor, also across agents.
// Calling it again brings the routes up to date.
func (a *Agent) Anchor(ctx context.Context, network *api.Network) error {
	a.anchor.mu.Lock()
	defer a.anchor.mu.Unlock()
	result := make(chan error, 1)
	a.change(func() {
		ctx, cancel := context.WithCancel(ctx)
		defer context.AfterFunc(a.ctx, cancel)()
		defer cancel()
		result <- a.moveAnchor(ctx, network)
	})
	select {
	case err := <-result:
		return err
	case <-a.ctx.Done():
		return a.ctx.Err()
	}
}

func (a *Agent) moveAnchor(ctx context.Context, network *api.Network) error {
	site, err := a.enter(ctx, network)
	if err == nil {
		if err = a.anchorAt(ctx, site, network); err != nil {
			a.leave(site)
			err = errors.Join(err, a.closeIfIdle(site))
		}
	}
	if err != nil && api.Typed(err, errorCode(err)).Code == types.ErrInvalidNetworkConfig {
		// The network has changed, and it may be the old anchor that is in the way.
		return errors.Join(err, a.dropAnchor())
	}
	return err
}

func (a *Agent) anchorAt(ctx context.Context, s *site, network *api.Network) error {
	plan, err := a.planFor(ctx, s, network)
	if err != nil {
		return err
	}
	router, err := a.route(ctx, s, network, plan)
	if err != nil {
		return err
	}
	if err := a.records.writeAt(a.anchorPath(), record{Network: network, Partition: s.key, Router: router}); err != nil {
		return err
	}
	if a.anchor.site != nil {
		a.leave(a.anchor.site)
	}
	a.anchor.site = s
	return nil
}

// Unanchor lets the routed network close after its last pod.
func (a *Agent) Unanchor() error {
	a.anchor.mu.Lock()
	defer a.anchor.mu.Unlock()
	leave := a.gate.enter(a.ctx)
	if leave == nil {
		return a.ctx.Err()
	}
	defer leave()
	return a.dropAnchor()
}

func (a *Agent) dropAnchor() error {
	if a.anchor.site != nil {
		a.leave(a.anchor.site)
		a.anchor.site = nil
	}
	return removeFile(a.anchorPath())
}

func (a *Agent) loadAnchor() (anchored record, found bool) {
	text, err := os.ReadFile(a.anchorPath())
	if a.config.Cluster == nil || errors.Is(err, fs.ErrNotExist) {
		return anchored, false
	}
	if err == nil {
		anchored, err = a.records.parse(text)
	}
	if err != nil {
		a.config.Log.WithError(err).WithField("file", a.anchorPath()).Warn("Dropping a record")
	}
	return anchored, err == nil
}
