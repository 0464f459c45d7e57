package netdev

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// IPNet converts a prefix, host bits included.
func IPNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}

// Prefix is the inverse of IPNet.
func Prefix(network *net.IPNet) netip.Prefix {
	addr, _ := netip.AddrFromSlice(network.IP)
	bits, _ := network.Mask.Size()
	return netip.PrefixFrom(addr.Unmap(), bits)
}

// Only returns the prefix that holds addr alone.
func Only(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// NoLinkLocal keeps the kernel from making up an IPv6 address when a link gains
// carrier. A link that has no IPv6 needs nothing.
func (n *Namespace) NoLinkLocal(index int) error {
	const modeNone = 1 // IN6_ADDR_GEN_MODE_NONE
	spec := nl.NewRtAttr(unix.IFLA_AF_SPEC, nil)
	spec.AddRtAttr(unix.AF_INET6, nil).AddRtAttr(unix.IFLA_INET6_ADDR_GEN_MODE, []byte{modeNone})
	_, err := n.execute(unix.RTM_SETLINK, 0, linkHeader(unix.AF_UNSPEC, index), spec)
	if err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
		return fmt.Errorf("set addr_gen_mode: %w", err)
	}
	return nil
}

// AddAddress gives a link an address, with no duplicate detection. With onLink, the
// rest of the prefix is reached through that link.
func (n *Namespace) AddAddress(index int, prefix netip.Prefix, onLink bool) error {
	address := &netlink.Addr{IPNet: IPNet(prefix)}
	if prefix.Addr().Is6() {
		address.Flags |= unix.IFA_F_NODAD
	}
	if !onLink {
		address.Flags |= unix.IFA_F_NOPREFIXROUTE
	}
	if err := n.AddrReplace(ByIndex(index), address); err != nil {
		return fmt.Errorf("add address %s: %w", prefix, err)
	}
	return nil
}

// LacksIPv6 reports whether AddAddress failed because the link has no IPv6: it is
// disabled, absent from the kernel, or ruled out by the MTU.
func LacksIPv6(err error) bool {
	return slices.ContainsFunc([]error{unix.EACCES, unix.EOPNOTSUPP, unix.EINVAL, unix.ENOBUFS}, func(errno error) bool { return errors.Is(err, errno) })
}

// AwaitLocal returns once an address takes packets. Even without duplicate
// detection, IPv6 leaves that to a work queue.
func (n *Namespace) AwaitLocal(ctx context.Context, index int, addr netip.Addr) error {
	if addr.Is4() {
		return nil
	}
	return await(ctx, "address "+addr.String(), func() (bool, error) {
		routes, err := n.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{OifIndex: index})
		if errors.Is(err, unix.ENETUNREACH) {
			return false, nil
		}
		return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL, err
	})
}

// Addresses lists a link's addresses. It dumps, so it is not for every ADD.
func (n *Namespace) Addresses(index int) ([]netip.Prefix, error) {
	list, err := Dump(func() ([]netlink.Addr, error) { return n.AddrList(ByIndex(index), netlink.FAMILY_ALL) })
	var prefixes []netip.Prefix
	for _, address := range list {
		prefixes = append(prefixes, Prefix(address.IPNet))
	}
	return prefixes, err
}

// Dump repeats a listing that a concurrent change has interrupted.
func Dump[T any](list func() ([]T, error)) (items []T, err error) {
	for range 20 {
		if items, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}
