package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ipam"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// check answers CHECK. The request lists what the runtime believes the pod has.
func (a *Agent) check(ctx context.Context, request *api.Request, namespace *os.File) error {
	id := request.Key.ID()
	unlock, err := a.attachmentLocks.lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	at := a.attachment(id)
	if at == nil {
		return api.Errorf(types.ErrUnknownContainer, "the container has no %q on the network %q: it was never added, or its link is gone", request.Key.IfName, request.Key.Network)
	}
	for _, address := range at.Link.Addresses {
		// Later plugins may have added others.
		if !slices.Contains(prefixesOf(request.Addresses), address) {
			return api.Errorf(api.CodeBroken, `%q was given %v, but "prevResult" has %v`, request.Key.IfName, address, prefixesOf(request.Addresses))
		}
	}
	if err := at.site.plumbing.Check(at.Link, namespace); err != nil {
		return api.Typed(err, api.CodeBroken)
	}
	return nil
}

// status answers STATUS: whether an ADD on the network could be served.
func (a *Agent) status(network *api.Network) error {
	key, err := a.choose(network)
	if err == nil {
		err = a.checkSource(network)
	}
	if site, users := a.site(key); err == nil && users > 0 {
		if err := site.plumbing.Health(); err != nil {
			return api.Errorf(types.ErrLimitedConnectivity, "%v", err)
		}
		if err = site.admit(network); err == nil && len(network.Ranges) > 0 {
			err = a.checkSupply(site, network)
		}
	} else if err == nil {
		ports, _ := a.manager.Ports() // other cards' faults do not matter here
		err = anyActive(slices.DeleteFunc(ports, func(port partition.PortStatus) bool { return port.GUID != key.GUID }))
	}
	switch {
	case errors.Is(err, partition.ErrTryLater):
		return api.Errorf(types.ErrLimitedConnectivity, "%v", err)
	case err != nil:
		return api.Errorf(types.ErrPluginNotAvailable, "%v", err)
	}
	return nil
}

// checkSupply reports a network whose fixed ranges are all given to this node's pods.
func (a *Agent) checkSupply(s *site, network *api.Network) error {
	plan, err := a.planFor(a.ctx, s, network)
	if err != nil {
		return err
	}
	b := s.book
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil || len(b.foreign) > 0 { // only an ADD would find out
		return nil
	}
	for _, own := range plan.stocks {
		b.refill(own)
		fits := func(spare *spare) bool { _, found := own.pool.Find(spare.addr); return found }
		if !slices.ContainsFunc(b.stocks, func(s *stock) bool { return slices.ContainsFunc(s.spares, fits) }) {
			return fmt.Errorf(`%w in %v: delete pods, or widen "ranges"`, ipam.ErrExhausted, ranges(own.pool.Blocks()))
		}
	}
	return nil
}

// readiness returns why no ADD at all could be served, given a listing of the ports.
func readiness(ports []partition.PortStatus, err error) error {
	if len(ports) == 0 && err != nil {
		return err
	}
	return anyActive(ports)
}

func anyActive(ports []partition.PortStatus) error {
	var states []string
	for _, port := range ports {
		if port.Active {
			return nil
		}
		states = append(states, port.Name+" is "+port.State)
	}
	return fmt.Errorf("%w: no port is active (%s): check the cable and that a subnet manager runs", partition.ErrTryLater, strings.Join(states, ", "))
}
