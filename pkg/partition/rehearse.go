package partition

import (
	"fmt"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
	"github.com/ib-cni/ib-cni/pkg/uplink"
)

// A FeatureError says that the kernel lacks something that partitions need.
type FeatureError struct {
	Feature string
	// Options are those of the kernel's configuration that give the feature.
	Options string
	Err     error
}

func (e *FeatureError) Error() string { return fmt.Sprintf("cannot use %s: %v", e.Feature, e.Err) }

func (e *FeatureError) Unwrap() error { return e.Err }

// Rehearse builds the kernel's side of a partition in a namespace that it then throws
// away, and returns the frames that it could carry. The error is a [FeatureError].
func Rehearse() (ipoib.FrameLimits, error) {
	namespace, err := netdev.New()
	if err != nil {
		return ipoib.FrameLimits{}, &FeatureError{"network namespaces", "CONFIG_NET_NS", err}
	}
	defer namespace.Close()
	b := &bridge{Namespace: namespace}
	for _, step := range []struct {
		feature, options string
		try              func() error
	}{
		{"veth", "CONFIG_VETH (modprobe veth)", b.tryVeth},
		{"bridges", "CONFIG_BRIDGE (modprobe bridge)", b.build},
		{"GSO limits", "Linux 5.5 or later", b.survey},
		{"nftables' bridge family", "CONFIG_NF_TABLES_BRIDGE (modprobe nf_tables)", b.tryFilter},
		{"packet sockets with mmap-able BPF maps", "Linux 5.5 or later, CONFIG_PACKET and CONFIG_BPF_SYSCALL", b.tryUplink},
	} {
		if err := step.try(); err != nil {
			return ipoib.FrameLimits{}, &FeatureError{step.feature, step.options, err}
		}
	}
	return b.limits(), nil
}

func (b *bridge) tryVeth() error {
	const mtu = 1500
	_, err := b.AddVeth(netdev.Veth{Near: netdev.End{Name: "near", MTU: mtu}, Far: netdev.End{Name: "far", MTU: mtu}, FarSide: b.Namespace})
	return err
}

func (b *bridge) tryFilter() error {
	rules, err := filter.Open(b.FD(), filter.Bridged)
	if err != nil {
		return err
	}
	defer rules.Close()
	return rules.Install(nil)
}

func (b *bridge) tryUplink() error {
	return b.Do(func() error {
		sockets, err := uplink.Open(b.fabric, 1)
		if err != nil {
			return err
		}
		return sockets.Close()
	})
}
