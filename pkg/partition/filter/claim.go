package filter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/google/nftables/expr"
	socket "github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	logPacket = unix.NFNL_SUBSYS_ULOG << 8
	logConfig = unix.NFNL_SUBSYS_ULOG<<8 | 1

	configCommand = 1
	commandBind   = 1

	attrHeader  = 1 // starts with the EtherType
	attrPort    = 6 // NFULA_IFINDEX_PHYSINDEV
	attrSender  = 8 // a length, padding, and the MAC
	attrPayload = 9
)

const (
	claimGroup   = 1
	claimSnaplen = 64 // to the end of ND's target
	// reportsPerSecond keeps one pod's flood from crowding out the others' claims.
	reportsPerSecond = 50
)

func reportClaim() phrase {
	limit := &expr.Limit{Type: expr.LimitTypePkts, Rate: reportsPerSecond, Unit: expr.LimitTimeSecond, Burst: reportsPerSecond}
	return append(portIn(claimSet),
		&expr.Dynset{SrcRegKey: first, SetName: meterSet, Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: []expr.Any{limit}},
		&expr.Log{
			Key:   1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_SNAPLEN | 1<<unix.NFTA_LOG_QTHRESHOLD,
			Group: claimGroup, Snaplen: claimSnaplen, QThreshold: 1,
		},
	)
}

// A Claim is what the sender of a dropped frame took for its own.
type Claim struct {
	Port      int
	MAC       ether.MAC
	Addresses []netip.Addr
}

// WatchClaims tells of the addresses that ports with Claims were stopped from
// using. A report may be lost, but a pod that goes on trying causes another.
func (f *Filter) WatchClaims(tried func(Claim)) (*netdev.Watcher, error) {
	conn, err := socket.Dial(unix.NETLINK_NETFILTER, &socket.Config{NetNS: f.netns})
	if err != nil {
		return nil, explain(err)
	}
	command := socket.NewAttributeEncoder()
	command.Uint8(configCommand, commandBind)
	attributes, err := command.Encode()
	if err == nil {
		_, err = conn.Send(socket.Message{
			Header: socket.Header{Type: logConfig, Flags: socket.Request | socket.Acknowledge},
			Data:   append([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, claimGroup}, attributes...),
		})
	}
	if err == nil {
		_, err = conn.Receive() // the answer, unless a report has overtaken it
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("watch for the addresses that pods take, which needs the nfnetlink_log module: %w", err), conn.Close())
	}
	return netdev.Watch(conn, func(message socket.Message) {
		if message.Header.Type != logPacket {
			return
		}
		if claim := parseReport(message.Data); claim.Port != 0 {
			tried(claim)
		}
	}, func() {}), nil
}

func parseReport(data []byte) (claim Claim) {
	const headerLen = 4 // struct nfgenmsg
	if len(data) < headerLen {
		return Claim{}
	}
	attributes, err := socket.NewAttributeDecoder(data[headerLen:])
	if err != nil {
		return Claim{}
	}
	attributes.ByteOrder = binary.BigEndian
	var header, packet []byte
	for attributes.Next() {
		switch attributes.Type() {
		case attrHeader:
			header = attributes.Bytes()
		case attrPort:
			claim.Port = int(attributes.Uint32())
		case attrSender:
			if sender := attributes.Bytes(); len(sender) > 4 {
				copy(claim.MAC[:], sender[4:])
			}
		case attrPayload:
			packet = attributes.Bytes()
		}
	}
	if len(header) < 2 {
		return Claim{}
	}
	claim.Addresses = claimedBy(binary.BigEndian.Uint16(header), packet)
	return claim
}

// claimedBy returns the unicast addresses that a packet's sender uses as its own.
func claimedBy(etherType uint16, packet []byte) (addresses []netip.Addr) {
	take := func(offset, length int) bool {
		if len(packet) < offset+length {
			return false
		}
		addr, _ := netip.AddrFromSlice(packet[offset : offset+length])
		if !addr.Is4In6() && (addr.IsGlobalUnicast() || addr.IsLinkLocalUnicast()) {
			addresses = append(addresses, addr)
		}
		return !addr.IsUnspecified()
	}
	switch etherType {
	case unix.ETH_P_IP:
		take(int(ipv4.source), 4)
	case unix.ETH_P_ARP:
		if !take(14, 4) {
			take(24, 4)
		}
	case unix.ETH_P_IPV6:
		hasSource := take(int(ipv6.source), 16)
		if len(packet) > 40 && packet[6] == unix.IPPROTO_ICMPV6 && (packet[40] == ndAdvertisement || packet[40] == ndSolicitation && !hasSource) {
			take(48, 16)
		}
	}
	return addresses
}
