package netdev

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// An End describes one end of a veth.
type End struct {
	Name string
	MAC  net.HardwareAddr // nil for a random one
	MTU  int
}

// A Veth describes a pair of links. The near end is made up, the far one down.
type Veth struct {
	Near, Far End
	FarSide   *Namespace
	// Index is the near end's, or zero for any. When both ends have the same index,
	// the kernel takes up to a second to notice their carrier.
	Index  int
	Bridge int // the index of the near end's bridge, if any
	GSO    GSO
}

// AddVeth makes a veth, and returns the near end as it was before it came up.
func (n *Namespace) AddVeth(veth Veth) (netlink.Link, error) {
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated("veth"))
	far := info.AddRtAttr(nl.IFLA_INFO_DATA, nil).AddRtAttr(nl.VETH_INFO_PEER, nil)
	far.AddChild(linkHeader(unix.AF_UNSPEC, 0))
	far.AddChild(number(unix.IFLA_NET_NS_FD, veth.FarSide.FD()))
	for _, attribute := range veth.Far.attributes(veth.GSO) {
		far.AddChild(attribute)
	}
	parts := append([]nl.NetlinkRequestData{linkHeader(unix.AF_UNSPEC, veth.Index), info}, veth.Near.attributes(veth.GSO)...)
	if veth.Bridge != 0 {
		parts = append(parts, number(unix.IFLA_MASTER, veth.Bridge))
	}
	if err := n.change(unix.RTM_NEWLINK, unix.NLM_F_CREATE|unix.NLM_F_EXCL, parts...); err != nil {
		return nil, fmt.Errorf("create veth %q: %w", veth.Far.Name, err)
	}
	made, err := n.ask(unix.RTM_GETLINK, 0, linkHeader(unix.AF_UNSPEC, 0), nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(veth.Near.Name)))
	if err != nil {
		return nil, fmt.Errorf("find veth %q: %w", veth.Near.Name, err)
	}
	near, err := netlink.LinkDeserialize(nil, made)
	if err != nil {
		return nil, err
	}
	// Asking about a link that is up with no carrier would have waited for RCU.
	if err := n.Raise(near.Attrs().Index); err != nil {
		return nil, errors.Join(fmt.Errorf("bring up veth %q: %w", veth.Near.Name, err), n.Remove(near.Attrs().Index))
	}
	return near, nil
}

func (e End) attributes(gso GSO) []nl.NetlinkRequestData {
	attributes := append(gso.attributes(),
		nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(e.Name)),
		number(unix.IFLA_MTU, e.MTU),
		// Left to itself, veth makes a queue per CPU and then waits for RCU to retire
		// all but one.
		number(unix.IFLA_NUM_TX_QUEUES, 1),
		number(unix.IFLA_NUM_RX_QUEUES, 1))
	if e.MAC != nil {
		attributes = append(attributes, nl.NewRtAttr(unix.IFLA_ADDRESS, e.MAC))
	}
	return attributes
}

func linkHeader(family, index int) *nl.IfInfomsg {
	header := nl.NewIfInfomsg(family)
	header.Index = int32(index)
	return header
}

func number(kind, value int) *nl.RtAttr { return nl.NewRtAttr(kind, nl.Uint32Attr(uint32(value))) }

// ByIndex stands for a link in calls that look only at its index.
func ByIndex(index int) netlink.Link {
	return &netlink.Device{Index: index}
}

// FarEnd describes the other end of a veth, without entering its namespace or
// keeping that alive.
func (n *Namespace) FarEnd(near *netlink.LinkAttrs) (Sighting, error) {
	far, err := n.sight(near.ParentIndex, number(unix.IFLA_TARGET_NETNSID, near.NetNsID))
	if err != nil {
		return Sighting{}, fmt.Errorf("find the far end of %s: %w", near.Name, err)
	}
	if far.Peer != near.Index {
		return Sighting{}, fmt.Errorf("the far end of %s has moved", near.Name)
	}
	return far, nil
}

func (n *Namespace) sight(index int, where ...nl.NetlinkRequestData) (Sighting, error) {
	answer, err := n.ask(unix.RTM_GETLINK, 0, append([]nl.NetlinkRequestData{linkHeader(unix.AF_UNSPEC, index)}, where...)...)
	link, ok := parseSighting(answer)
	if err == nil && !ok {
		err = unix.EBADMSG
	}
	return link, err
}

// Raise brings a link up.
func (n *Namespace) Raise(index int) error {
	header := linkHeader(unix.AF_UNSPEC, index)
	header.Flags, header.Change = unix.IFF_UP, unix.IFF_UP
	return n.change(unix.RTM_SETLINK, 0, header)
}

// Remove deletes a link, which may be gone already. The kernel answers some 25 ms
// after it has told a [Watcher], so the call has a socket to itself.
func (n *Namespace) Remove(index int) error {
	var own *requester
	if err := n.Do(func() (err error) { own, err = newRequester(); return err }); err != nil {
		return err
	}
	defer own.close()
	if err := own.change(unix.RTM_DELLINK, 0, linkHeader(unix.AF_UNSPEC, index)); err != nil && !IsMissing(err) {
		return fmt.Errorf("delete link %d: %w", index, err)
	}
	return nil
}

// IsMissing reports whether err says that there is no such link.
func IsMissing(err error) bool {
	return errors.Is(err, unix.ENODEV) || errors.As(err, new(netlink.LinkNotFoundError))
}

// PortFlags say whether a bridge learns the sources of a port's frames, and whether the
// port gets the unicast for which there is no entry.
type PortFlags struct{ Learn, Flood bool }

// SetPortFlags sets those of a bridge's port.
func (n *Namespace) SetPortFlags(port int, set PortFlags) error {
	flags := nl.NewRtAttr(unix.IFLA_PROTINFO|unix.NLA_F_NESTED, nil)
	asByte := map[bool][]byte{false: {0}, true: {1}}
	flags.AddRtAttr(nl.IFLA_BRPORT_LEARNING, asByte[set.Learn])
	flags.AddRtAttr(nl.IFLA_BRPORT_UNICAST_FLOOD, asByte[set.Flood])
	if err := n.change(unix.RTM_SETLINK, 0, linkHeader(unix.AF_BRIDGE, port), flags); err != nil {
		return fmt.Errorf("set a bridge port's flags: %w", err)
	}
	return nil
}

// AddEntry tells a bridge that mac is behind port.
func (n *Namespace) AddEntry(port int, mac net.HardwareAddr) error {
	return n.change(unix.RTM_NEWNEIGH, unix.NLM_F_CREATE|unix.NLM_F_REPLACE, staticEntry(port, mac)...)
}

// RemoveEntry undoes AddEntry.
func (n *Namespace) RemoveEntry(port int, mac net.HardwareAddr) error {
	return n.change(unix.RTM_DELNEIGH, 0, staticEntry(port, mac)...)
}

func staticEntry(port int, mac net.HardwareAddr) []nl.NetlinkRequestData {
	return []nl.NetlinkRequestData{
		&netlink.Ndmsg{Family: unix.AF_BRIDGE, Index: uint32(port), State: netlink.NUD_NOARP, Flags: netlink.NTF_MASTER},
		nl.NewRtAttr(netlink.NDA_LLADDR, mac),
	}
}

// AwaitCarrier returns once the kernel has noticed a link's carrier. In that same
// step it starts the link's queue and has its bridge port forward.
func (n *Namespace) AwaitCarrier(ctx context.Context, index int) error {
	return await(ctx, "a link's carrier", func() (bool, error) {
		link, err := n.sight(index)
		return link.Running, err
	})
}

// await polls for work that the kernel has queued, and has mostly done already.
func await(ctx context.Context, what string, done func() (bool, error)) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	for pause := 50 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if ctx.Err() != nil {
			return fmt.Errorf("wait for %s: %w", what, ctx.Err())
		}
		// Go's own timers would round the pause up to a millisecond.
		_ = unix.Nanosleep(new(unix.NsecToTimespec(int64(pause))), nil)
	}
}
