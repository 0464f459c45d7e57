package netdev

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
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

// AddVeth makes a veth in one request, and returns the near end.
func (n *Namespace) AddVeth(veth Veth) (netlink.Link, error) {
	near := linkHeader(unix.AF_UNSPEC, veth.Index)
	near.Flags, near.Change = unix.IFF_UP, unix.IFF_UP
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated("veth"))
	far := info.AddRtAttr(nl.IFLA_INFO_DATA, nil).AddRtAttr(nl.VETH_INFO_PEER, nil)
	far.AddChild(linkHeader(unix.AF_UNSPEC, 0))
	far.AddChild(number(unix.IFLA_NET_NS_FD, veth.FarSide.FD()))
	for _, attribute := range veth.Far.attributes(veth.GSO) {
		far.AddChild(attribute)
	}
	parts := append([]nl.NetlinkRequestData{near, info}, veth.Near.attributes(veth.GSO)...)
	if veth.Bridge != 0 {
		parts = append(parts, number(unix.IFLA_MASTER, veth.Bridge))
	}
	if _, err := n.execute(unix.RTM_NEWLINK, unix.NLM_F_CREATE|unix.NLM_F_EXCL, parts...); err != nil {
		return nil, fmt.Errorf("create veth %q: %w", veth.Far.Name, err)
	}
	return n.LinkByName(veth.Near.Name)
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
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
}

// FarEnd describes the other end of a veth, without entering its namespace or
// keeping that alive.
func (n *Namespace) FarEnd(near *netlink.LinkAttrs) (Sighting, error) {
	replies, err := n.execute(unix.RTM_GETLINK, 0,
		linkHeader(unix.AF_UNSPEC, near.ParentIndex), number(unix.IFLA_TARGET_NETNSID, near.NetNsID))
	if err != nil {
		return Sighting{}, fmt.Errorf("find the far end of %s: %w", near.Name, err)
	}
	far, ok := parseSighting(slices.Concat(replies...))
	if !ok || far.Peer != near.Index {
		return Sighting{}, fmt.Errorf("the far end of %s has moved", near.Name)
	}
	return far, nil
}

// Remove deletes a link, which may be gone already. The kernel answers some 25 ms
// after it has told a [Watcher], so the call has a socket to itself.
func (n *Namespace) Remove(index int) error {
	handle, err := netlink.NewHandleAt(netns.NsHandle(n.FD()), unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer handle.Close()
	if err := handle.LinkDel(ByIndex(index)); err != nil && !IsMissing(err) {
		return fmt.Errorf("delete link %d: %w", index, err)
	}
	return nil
}

// IsMissing reports whether err says that there is no such link.
func IsMissing(err error) bool {
	return errors.Is(err, unix.ENODEV) || errors.As(err, new(netlink.LinkNotFoundError))
}

// LearnNothing stops a bridge port from learning addresses. Unicast for an address
// with no static entry then goes to the ports that have flood set, and no others.
func (n *Namespace) LearnNothing(port int, flood bool) error {
	flags := nl.NewRtAttr(unix.IFLA_PROTINFO|unix.NLA_F_NESTED, nil)
	flags.AddRtAttr(nl.IFLA_BRPORT_LEARNING, []byte{0})
	if !flood {
		flags.AddRtAttr(nl.IFLA_BRPORT_UNICAST_FLOOD, []byte{0})
	}
	if _, err := n.execute(unix.RTM_SETLINK, 0, linkHeader(unix.AF_BRIDGE, port), flags); err != nil {
		return fmt.Errorf("set a bridge port's flags: %w", err)
	}
	return nil
}

// StaticEntry tells a bridge that mac is behind port.
func StaticEntry(port int, mac net.HardwareAddr) *netlink.Neigh {
	return &netlink.Neigh{Family: unix.AF_BRIDGE, Flags: netlink.NTF_MASTER, State: netlink.NUD_NOARP, LinkIndex: port, HardwareAddr: mac}
}

// AwaitCarrier returns once the kernel has noticed a link's carrier. In that same
// step it starts the link's queue and has its bridge port forward.
func (n *Namespace) AwaitCarrier(ctx context.Context, index int) error {
	return await(ctx, "a link's carrier", func() (bool, error) {
		link, err := n.LinkByIndex(index)
		return err == nil && link.Attrs().OperState == netlink.OperUp, err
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
