// Package fip reads and writes EoIB's control messages, which borrow the framing of
// the FCoE Initialization Protocol: a header, then descriptors in a fixed order.
package fip

import (
	"time"

	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A Kind is a message's subcode.
type Kind uint8

// The messages.
const (
	Solicit Kind = 1 + iota
	Advertise
	Login
	LoginAck
	Logout
	Update
	Table
	Keepalive
)

// A Message holds the fields of every kind. Those that its kind lacks are zero.
type Message struct {
	Kind Kind
	// Available says that a gateway takes logins, and Solicited that it was asked.
	Available, Solicited bool

	Address Address // Solicit, Advertise, Login, LoginAck
	Gateway Gateway // Advertise
	VNIC    VNIC    // Login, LoginAck; Keepalive and Logout have ID, MAC and Name
	PKey    ib.PKey // LoginAck

	// Keepalive, Logout, Update and Table.
	Hub  HubID
	TUSN uint32 // the table's sequence number

	// Keepalive and Logout, which name their port in Address.GUID.
	Periodic, WantsTable bool

	EthernetUp  bool    // Update
	Entries     []Entry // one in an Update
	First, Last bool    // of a Table's fragments
	Total       int     // entries in all of them
	Checksum    uint32  // in the last
}

// An Address names a queue pair and its port.
type Address struct {
	QPN    ib.QPN
	SL     ib.SL
	PortID uint16 // the gateway's Ethernet port, in 12 bits
	LID    ib.LID
	GUID   ib.GUID
}

// Gateway is what a gateway says of itself.
type Gateway struct {
	// HostVNICs says that hosts may choose their MACs.
	HostVNICs            bool
	VNICs                uint16
	SystemGUID           ib.GUID
	SystemName, PortName string

	AdvertisePeriod, HeartbeatPeriod, KeepalivePeriod time.Duration
}

// HostChosen is the bit in the ID of a vNIC whose MAC the host chose.
const HostChosen = 0x8000

// A VNIC is one Ethernet interface of a host.
type VNIC struct {
	MTU        uint16
	ID         uint16
	OwnMAC     bool // the host has chosen MAC
	VLAN       uint16
	MAC        ether.MAC
	Prefix     Prefix
	MACBits    uint8 // how many of a MAC's low bits are in an MGID
	Syndrome   Syndrome
	ControlQPN ib.QPN // the sender's
	Name       string
}

// A Syndrome is the outcome of a login.
type Syndrome uint8

// The outcomes.
const (
	Admitted Syndrome = iota
	Rejected
	NoResources
	NoAddresses
	UnknownHost
	Unsupported
)

// A HubID names a vHub: one VLAN of one Ethernet port.
type HubID uint32

// NewHubID joins a port's ID and a VLAN.
func NewHubID(portID, vlan uint16) HubID { return HubID(portID)<<12 | HubID(vlan) }

// An EntryType says what is behind an entry.
type EntryType uint8

// The types that lead to a queue pair.
const (
	EntryVNIC EntryType = iota
	EntryGateway
	EntryUnicastMiss
)

// An Entry is one line of a vHub's table. In an Update, one that is not Valid is removed.
type Entry struct {
	Valid bool
	Type  EntryType
	MAC   ether.MAC
	QPN   ib.QPN
	SL    ib.SL
	LID   ib.LID
}

// The keys and groups that every host and gateway agrees on.
const (
	ControlQKey ib.QKey = 0x80020002
	DataQKey    ib.QKey = 0x80020003
)

// The discovery groups, in the default partition.
var (
	SolicitMGID   = ib.GID{0xff, 0x12, 0xe0, 0x1b, 0, 7}
	AdvertiseMGID = ib.GID{0xff, 0x12, 0xe0, 0x1b, 0, 6}
)

// A Prefix starts the MGIDs of a gateway's groups.
type Prefix [5]byte

// A GroupType tells a vHub's groups apart.
type GroupType uint8

// The groups of a vHub.
const (
	DataGroup   GroupType = 0
	UpdateGroup GroupType = 2
	TableGroup  GroupType = 3
)

// MGID names a vHub's group, with the low macBits bits of the broadcast MAC.
func (p Prefix) MGID(kind GroupType, macBits uint8, hub HubID) (mgid ib.GID) {
	be.PutUint64(mgid[4:], 1<<min(macBits, 48)-1)
	be.PutUint32(mgid[12:], uint32(hub))
	mgid[copy(mgid[:], p[:])] = byte(kind)
	return mgid
}
