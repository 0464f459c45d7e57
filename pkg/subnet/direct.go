package subnet

import (
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// RoCE has no SA: a GID is all the address there is.
const (
	routedHopLimit = 64
	// directLifetime is about a quarter of a second, as rdma_cm assumes on RoCE.
	directLifetime = 16
	// RoCE has no partitions either, so each gets a Q_Key of its own to keep them
	// apart. The top bit is clear: no privilege is needed.
	directQKeyBase ib.QKey = 0x0b1b0000
)

func directAddress(to ib.GID) hermon.Address {
	return hermon.Address{Global: true, DGID: to, HopLimit: routedHopLimit}
}

func directPath(info hermon.PortInfo, to ib.GID) Path {
	return Path{Address: directAddress(to), MTU: info.MTU, PacketLifetime: directLifetime}
}

func directGroup(info hermon.PortInfo, pkey ib.PKey, mgid ib.GID) Group {
	return Group{MGID: mgid, PKey: pkey, QKey: directQKeyBase | ib.QKey(pkey), MTU: info.MTU, Address: directAddress(mgid)}
}
