package ipoib

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/offload"
)

// An interest is what an IGMP or MLD report says about one group.
type interest uint8

const (
	interestJoin interest = iota
	// interestJoinShared is a join in an old version, where one pod's report silences
	// the others'.
	interestJoinShared
	interestLeave
	// interestDoubt means that only a query can tell whether anybody still listens.
	interestDoubt
)

const (
	igmpQuery, igmpV1Report, igmpV2Report, igmpLeave, igmpV3Report = 0x11, 0x12, 0x16, 0x17, 0x22
	mldQuery, mldV1Report, mldDone, mldV2Report                    = 130, 131, 132, 143

	recordIsInclude, recordToInclude, recordBlock = 1, 3, 6
)

// parseReport calls visit for each group in an IGMP or MLD report, and for none in
// any other packet that has passed isIP. Sources are left to the pods' kernels.
func parseReport(ip []byte, visit func(group netip.Addr, interest interest)) {
	protocol, offset, ok := offload.Transport(ip)
	if !ok || len(ip)-offset < 8 {
		return
	}
	message := ip[offset:]
	single := func(at, size int, interest interest) {
		if len(message) >= at+size {
			group, _ := netip.AddrFromSlice(message[at : at+size])
			visit(group, interest)
		}
	}
	switch kind := message[0]; {
	case protocol == unix.IPPROTO_IGMP && (kind == igmpV1Report || kind == igmpV2Report):
		single(4, 4, interestJoinShared)
	case protocol == unix.IPPROTO_IGMP && kind == igmpLeave:
		single(4, 4, interestDoubt)
	case protocol == unix.IPPROTO_IGMP && kind == igmpV3Report:
		parseRecords(message, 4, visit)
	case protocol == unix.IPPROTO_ICMPV6 && kind == mldV1Report:
		single(8, 16, interestJoinShared)
	case protocol == unix.IPPROTO_ICMPV6 && kind == mldDone:
		single(8, 16, interestDoubt)
	case protocol == unix.IPPROTO_ICMPV6 && kind == mldV2Report:
		parseRecords(message, 16, visit)
	}
}

// parseRecords reads IGMPv3 and MLDv2 reports, which differ in the address size.
func parseRecords(message []byte, size int, visit func(netip.Addr, interest)) {
	records := message[8:]
	for range binary.BigEndian.Uint16(message[6:]) {
		if len(records) < 4+size {
			return
		}
		kind, sources := records[0], int(binary.BigEndian.Uint16(records[2:]))
		group, _ := netip.AddrFromSlice(records[4 : 4+size])
		switch {
		case kind == recordBlock:
			visit(group, interestDoubt)
		case (kind == recordIsInclude || kind == recordToInclude) && sources == 0:
			visit(group, interestLeave)
		default:
			visit(group, interestJoin)
		}
		records = records[min(4+size+sources*size+4*int(records[1]), len(records)):]
	}
}

// generalQueries returns an IGMPv3 and an MLDv2 query for all groups.
func generalQueries(answerWithin time.Duration) (igmp, mld []byte) {
	const robustness, intervalSeconds = 2, byte(queryInterval / time.Second)
	query := []byte{igmpQuery, byte(answerWithin / (100 * time.Millisecond)), 0, 0, 0, 0, 0, 0, robustness, intervalSeconds, 0, 0}
	binary.BigEndian.PutUint16(query[2:], ^offload.Checksum(query, 0))
	// From 0.0.0.0, as snooping switches ask, with the router alert option.
	header := slices.Concat([]byte{0x46, 0xc0, 0, byte(24 + len(query)), 0, 0, 0, 0, 1, unix.IPPROTO_IGMP, 0, 0, 0, 0, 0, 0}, allHosts.AsSlice(), []byte{0x94, 4, 0, 0})
	binary.BigEndian.PutUint16(header[10:], ^offload.Checksum(header, 0))

	icmp := make([]byte, 28)
	icmp[0], icmp[24], icmp[25] = mldQuery, robustness, intervalSeconds
	binary.BigEndian.PutUint16(icmp[4:], uint16(answerWithin.Milliseconds()))
	routerAlert := []byte{unix.IPPROTO_ICMPV6, 0, 5, 2, 0, 0, 1, 0}
	return append(header, query...), icmpv6Packet(agentIPv6, allNodes, 1, routerAlert, icmp)
}
