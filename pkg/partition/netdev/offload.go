package netdev

import (
	"fmt"
	"slices"
	"strings"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// legacyGSO is the limit of a kernel without BIG TCP.
const legacyGSO = 1 << 16

// GSO holds the sizes from which a link segments frames. The zero value leaves
// them at the kernel's defaults.
type GSO struct{ IPv4, IPv6 int }

func (g GSO) attributes() []nl.NetlinkRequestData {
	if g == (GSO{}) {
		return nil
	}
	return []nl.NetlinkRequestData{number(unix.IFLA_GSO_MAX_SIZE, g.IPv6), number(unix.IFLA_GSO_IPV4_MAX_SIZE, g.IPv4)}
}

// RaiseGSO lifts a link's sizes towards want, and returns what the kernel gave:
// more than 64 KiB for IPv6 from Linux 5.19, and for IPv4 from 6.3.
func (n *Namespace) RaiseGSO(link netlink.Link, want int) (GSO, error) {
	size := min(want, max(int(link.Attrs().TSOMaxSize), legacyGSO))
	header := []nl.NetlinkRequestData{linkHeader(unix.AF_UNSPEC, link.Attrs().Index)}
	if err := n.change(unix.RTM_SETLINK, 0, append(header, GSO{size, size}.attributes()...)...); err != nil {
		return GSO{}, fmt.Errorf("raise gso_max_size: %w", err)
	}
	link, err := n.LinkByIndex(link.Attrs().Index)
	if err != nil {
		return GSO{}, err
	}
	return GSO{IPv4: max(int(link.Attrs().GSOIPv4MaxSize), legacyGSO), IPv6: int(link.Attrs().GSOMaxSize)}, nil
}

// HasUDPGSO reports whether packet sockets take and give UDP GSO frames, which came
// with Linux 6.2.
func HasUDPGSO() bool { return kernelAtLeast(6, 2) }

// NeedsJumboOption reports whether IPv6 GSO frames above 64 KiB carry their length
// in a hop-by-hop option, as they do in Linux 5 and 6.
func NeedsJumboOption() bool { return !kernelAtLeast(7, 0) }

func kernelAtLeast(wantMajor, wantMinor int) bool {
	var name unix.Utsname
	var major, minor int
	_ = unix.Uname(&name) // fails only on a bad pointer
	_, err := fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor)
	return err == nil && (major > wantMajor || major == wantMajor && minor >= wantMinor)
}

// LimitOffloads has the kernel finish, before a link transmits, whatever
// virtio_net_hdr cannot describe. A tunnel's frame, for one, would reach a packet
// socket labelled as plain TCP.
func (n *Namespace) LimitOffloads(name string) error {
	// Naming what stays also covers the offloads of kernels yet to come.
	described := []string{
		"tx-generic-segmentation", "tx-tcp-segmentation", "tx-tcp6-segmentation",
		"tx-tcp-ecn-segmentation", "tx-tcp-mangleid-segmentation",
	}
	if HasUDPGSO() {
		described = append(described, "tx-udp-segmentation")
	}
	return n.Do(func() error {
		tool, err := ethtool.NewEthtool()
		if err != nil {
			return err
		}
		defer tool.Close()
		features, err := tool.Features(name)
		if err != nil {
			return fmt.Errorf("read the offloads of %s: %w", name, err)
		}
		changes := make(map[string]bool)
		for feature, on := range features {
			segments := strings.HasSuffix(feature, "-segmentation") || strings.HasPrefix(feature, "tx-gso-")
			if on && (segments && !slices.Contains(described, feature) || feature == "tx-checksum-sctp") {
				changes[feature] = false
			}
		}
		if err := tool.Change(name, changes); err != nil {
			return fmt.Errorf("switch off offloads of %s: %w", name, err)
		}
		return nil
	})
}
