package agent

import (
	"context"
	"net/netip"
	"os"
	"time"

	"github.com/ib-cni/ib-cni/pkg/partition"
)

// These interfaces are package partition's Manager and Partition, which need root.

type manager interface {
	succession
	Choose(partition.Selector) (partition.Key, error)
	Open(context.Context, partition.Key, partition.Options) (plumbing, error)
	Adopt(partition.Key, partition.Options, []partition.Attachment) (_ plumbing, gone []partition.Attachment, _ error)
	Prune() error
	Ports() ([]partition.PortStatus, error)
	PortsWithDrops() ([]partition.PortStatus, error)
	Close() error
}

type plumbing interface {
	claimer
	inspector
	Attach(context.Context, partition.Request) (partition.Attachment, error)
	Detach(partition.Attachment) error
	Check(partition.Attachment, *os.File) error
	SetRouter(partition.Router) error
	SetRoutes([]partition.Route) error
	SetPromiscuous(bool) error
	Health() error
	Status() partition.Status
	Close() error
}

type claimer interface {
	Claim(context.Context, netip.Addr, time.Duration) error
	Defend(netip.Addr)
	Conflict(netip.Addr) error
	Release(netip.Addr)
}

type kernelManager struct{ *partition.Manager }

func (m kernelManager) Open(ctx context.Context, key partition.Key, options partition.Options) (plumbing, error) {
	return m.Manager.Open(ctx, key, options)
}

func (m kernelManager) Adopt(key partition.Key, options partition.Options, links []partition.Attachment) (plumbing, []partition.Attachment, error) {
	return m.Manager.Adopt(key, options, links)
}
