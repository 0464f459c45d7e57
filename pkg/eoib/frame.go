package eoib

import (
	"encoding/binary"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ether"
)

// The word in front of each Ethernet frame on the fabric.
const (
	dataHeaderLen = 4

	plainData     = 0xc0000000 // the signature, and version 0
	signatureMask = 0xf0000000
	hasFCS        = 1 << 22
	segmentMask   = 0x003f0000 // more follow, or an offset
	// bridgedData has a segment ID, which means nothing in a whole frame. Our gateways
	// set it and never bridge a frame that has it, so no number of them makes a loop.
	bridgedData = plainData | 0x1b1b

	fcsLen = 4
)

const (
	ipv4HeaderLen = 20
	ipv6HeaderLen = 40
)

var be = binary.BigEndian

// These read a frame that has a whole Ethernet header.

func destinationOf(frame []byte) ether.MAC { return ether.MAC(frame) }
func sourceOf(frame []byte) ether.MAC      { return ether.MAC(frame[6:]) }
func typeOf(frame []byte) uint16           { return be.Uint16(frame[12:]) }

// isTagged finds the frames of other VLANs: a vHub carries one.
func isTagged(frame []byte) bool {
	return typeOf(frame) == unix.ETH_P_8021Q || typeOf(frame) == unix.ETH_P_8021AD
}

func isIP(frame []byte) bool {
	ip := frame[datapath.EthernetLen:]
	return typeOf(frame) == unix.ETH_P_IP && len(ip) >= ipv4HeaderLen && ip[0]>>4 == 4 ||
		typeOf(frame) == unix.ETH_P_IPV6 && len(ip) >= ipv6HeaderLen && ip[0]>>4 == 6
}

// isLinkLocal finds the groups that no bridge forwards: spanning tree, LACP and LLDP.
func isLinkLocal(m ether.MAC) bool { return [5]byte(m[:]) == [5]byte{0x01, 0x80, 0xc2} && m[5] < 0x10 }
