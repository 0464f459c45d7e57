package agent

import (
	"context"
	"net/netip"
	"slices"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// route joins the node to the partition as its pods' router, or brings that up to
// date. The node keeps its addresses until the site closes.
func (a *Agent) route(ctx context.Context, s *site, network *api.Network, plan *plan) (partition.Router, error) {
	s.routing.Lock()
	defer s.routing.Unlock()
	if len(s.router.Addresses) == 0 {
		addresses, err := s.book.claim(ctx, plan.gateways, nil, network.ProbeWindow)
		if err != nil {
			return s.router, err
		}
		s.router.Addresses = addresses
	} else if !slices.Equal(s.router.Addresses, plan.gateways) {
		return s.router, api.Invalid("ranges", network.Ranges, "the node routes as %v, which can change only once the network has no pods here", s.router.Addresses)
	}
	s.router.MTU, s.router.Masquerade = network.MTU, network.IPMasq
	return s.router, a.applyRouter(s, network)
}

func (a *Agent) applyRouter(s *site, network *api.Network) error {
	if err := s.plumbing.SetRouter(s.router); err != nil {
		return err
	}
	// All nodes may share one list, so the entry for this node's own pods is passed over.
	remote := slices.DeleteFunc(slices.Clone(network.Routes), func(route api.Route) bool {
		return !route.Gateway.IsValid() || route.Gateway == gatewayFor(route.Gateway, s.router)
	})
	if len(network.Ranges) == 0 && a.config.Cluster != nil {
		remote = append(remote, a.config.Cluster.Routes()...)
	}
	return s.plumbing.SetRoutes(kernelRoutes(remote))
}

// gatewayFor returns the node's address in the IP family of addr, if it routes.
func gatewayFor(addr netip.Addr, router partition.Router) netip.Addr {
	for _, own := range router.Addresses {
		if own.Addr().Is4() == addr.Is4() {
			return own.Addr()
		}
	}
	return netip.Addr{}
}

// routedPodRoutes returns the routes of a pod whose only neighbour is the node. A
// config that names no route for pods, which is one without a gateway, gives them
// default routes.
func routedPodRoutes(configured []api.Route, router partition.Router) (routes []api.Route) {
	if !slices.ContainsFunc(configured, func(route api.Route) bool { return !route.Gateway.IsValid() }) {
		for _, own := range router.Addresses {
			routes = append(routes, api.Route{Dst: netip.PrefixFrom(own.Addr(), 0).Masked(), Gateway: own.Addr()})
		}
		return routes
	}
	for _, route := range configured {
		route.Gateway = gatewayFor(route.Dst.Addr(), router)
		routes = append(routes, route)
	}
	return routes
}

// bridgedPodRoutes sends a delegate's routes that name no gateway through that of
// its addresses, as the reference plugins do.
func bridgedPodRoutes(request *api.Request) []api.Route {
	routes := slices.Clone(request.Routes)
	for i, route := range routes {
		for _, address := range request.Addresses {
			onLink := route.Scope != nil && *route.Scope != 0
			if !routes[i].Gateway.IsValid() && !onLink && address.Prefix.Addr().Is4() == route.Dst.Addr().Is4() {
				routes[i].Gateway = address.Gateway
			}
		}
	}
	return append(routes, request.Network.Routes...)
}

func kernelRoutes(routes []api.Route) []partition.Route {
	converted := make([]partition.Route, len(routes))
	for i, route := range routes {
		converted[i] = partition.Route{Dst: route.Dst.Masked(), Via: route.Gateway, MTU: route.MTU, AdvMSS: route.AdvMSS, Priority: route.Priority}
		if route.Table != nil {
			converted[i].Table = *route.Table
		}
		if route.Scope != nil {
			converted[i].Scope = *route.Scope
		}
	}
	return converted
}
