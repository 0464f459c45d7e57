// Package eoib runs Ethernet over InfiniBand in user space. It plays both parts: an
// [Instance] logs a partition's pods in to a vHub, and a [Gateway] keeps that vHub's
// table and bridges it to an Ethernet.
//
// Both are a station: one goroutine that speaks the control protocol (package fip) and
// publishes a view, and a lane for each uplink that moves frames by that view alone.
//
//	uplink → frame → view: vNIC, gateway or group → segments → data queue pair
//	uplink ← frame ← coalescer ← view: is it ours? ← data queue pair
//
// A station has one receiving data queue pair however many vNICs it has, and two for
// control: one in the default partition, for discovery and login, and one in the vHub's.
package eoib

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ether"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/subnet"
)

// What pods, hosts and gateways can make a station hold. docs/eoib.md gives the same figures.
const (
	maxHubVNICs      = 4095 // an advertisement counts them in 12 bits
	maxNodeVNICs     = 1024
	maxEntries       = 2 * (maxHubVNICs + 1) // with those that linger
	maxGateways      = 256
	maxPortGateways  = 16
	maxHeldUpdates   = 1024
	maxPendingLogins = 256
	maxHandles       = 1 << 14
	maxInbox         = 1024

	// minMTU holds the largest control message.
	minMTU = ib.MTU1024
)

// ErrUnsupportedPort marks a port on which EoIB cannot run.
var ErrUnsupportedPort = errors.New("EoIB addresses ports by LID alone")

// CheckPort returns why EoIB can never run on a port, or nil.
func CheckPort(port subnet.Port) error {
	switch info := port.Info(); {
	case info.RoCE:
		return fmt.Errorf(`%w, and %s is a RoCE port, which has none: use "link": "ipoib", or the Ethernet itself`, ErrUnsupportedPort, port)
	case info.NeedsGRH:
		return fmt.Errorf(`%w, and %s needs a global route header: use "link": "ipoib", or the physical function`, ErrUnsupportedPort, port)
	}
	return nil
}

// Config is what an instance and a gateway both need.
type Config struct {
	PKey ib.PKey
	// Uplinks stay the caller's. An instance is best with one for each of the engine's
	// workers. A gateway has one, on its Ethernet, or none.
	Uplinks []datapath.Uplink
	Limits  datapath.FrameLimits
	// OnChange, if set, is told when Health or Limited change. It must not block.
	OnChange func()
}

// An endpoint is a queue pair on the subnet.
type endpoint struct {
	lid ib.LID
	qpn ib.QPN
}

// isUsable leaves out the management queue pairs, and multicast.
func (e endpoint) isUsable() bool {
	return e.lid != 0 && e.lid < ib.FirstMulticastLID && e.qpn > ib.ManagementQPN && e.qpn != ib.MulticastQPN
}

// derivedMAC returns a local address that stays the same across restarts.
func derivedMAC(guid ib.GUID, pkey ib.PKey, purpose string) ether.MAC {
	sum := sha256.Sum256(fmt.Append(nil, guid, pkey, purpose))
	sum[0] = 0x0e
	return ether.MAC(sum[:])
}

// silenceLimit is how long something that is due every period may stay away.
func silenceLimit(period time.Duration) time.Duration { return period * 5 / 2 }
