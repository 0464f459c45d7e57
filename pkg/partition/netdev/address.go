package netdev

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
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
	err := n.change(unix.RTM_SETLINK, 0, linkHeader(unix.AF_UNSPEC, index), spec)
	if err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
		return fmt.Errorf("set addr_gen_mode: %w", err)
	}
	return nil
}

// AddAddress gives a link an address, with no duplicate detection. With onLink, the
// rest of the prefix is reached through that link.
func (n *Namespace) AddAddress(index int, prefix netip.Prefix, onLink bool) error {
	addr := prefix.Addr()
	header := nl.NewIfAddrmsg(nl.GetIPFamily(addr.AsSlice()))
	header.Index, header.Prefixlen = uint32(index), uint8(prefix.Bits())
	parts, flags := []nl.NetlinkRequestData{header, nl.NewRtAttr(unix.IFA_LOCAL, addr.AsSlice())}, 0
	if addr.Is6() {
		flags = unix.IFA_F_NODAD
	} else if prefix.Bits() < 31 { // RFC 3021
		broadcast := binary.BigEndian.Uint32(addr.AsSlice()) | math.MaxUint32>>prefix.Bits()
		parts = append(parts, nl.NewRtAttr(unix.IFA_BROADCAST, nl.BEUint32Attr(broadcast)))
	}
	if !onLink {
		flags |= unix.IFA_F_NOPREFIXROUTE
	}
	if err := n.change(unix.RTM_NEWADDR, unix.NLM_F_CREATE|unix.NLM_F_REPLACE, append(parts, number(unix.IFA_FLAGS, flags))...); err != nil {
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
		question := &nl.RtMsg{Family: unix.AF_INET6, Dst_len: 128}
		route, err := n.ask(unix.RTM_GETROUTE, 0, question, nl.NewRtAttr(unix.RTA_DST, addr.AsSlice()), number(unix.RTA_OIF, index))
		if errors.Is(err, unix.ENETUNREACH) {
			return false, nil
		}
		return err == nil && nl.DeserializeRtMsg(route).Type == unix.RTN_LOCAL, err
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
