package hermon

import (
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A PortNumber counts a card's ports from 1.
type PortNumber uint8

// A PortState is the logical state of a link, numbered as in verbs.
type PortState uint8

// A port is in Init from link-up until a subnet manager has configured it.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
)

func (s PortState) String() string {
	if s < PortDown || s > PortActive {
		return fmt.Sprintf("state %d", uint8(s))
	}
	return [...]string{"down", "initializing", "armed", "active"}[s-PortDown]
}

// PortInfo is a view of a port at one moment. Nobody may change its slice.
type PortInfo struct {
	State PortState
	// RoCE ports are Ethernet: no LIDs, no subnet manager and one P_Key.
	RoCE bool
	// NeedsGRH is set where every address needs a global route header: on RoCE
	// and on some virtual functions.
	NeedsGRH bool

	LID      ib.LID
	GID      ib.GID
	GIDIndex uint8 // where GID is in the port's table
	SMLID    ib.LID
	SMSL     ib.SL
	MTU      ib.MTU    // the active one
	Mbps     int       // the active rate
	PKeys    []ib.PKey // by index, holes included
}

// FindPKey returns the table entry for a partition, preferring full membership.
func (i PortInfo) FindPKey(pkey ib.PKey) (index uint16, entry ib.PKey, found bool) {
	for _, entry := range []ib.PKey{pkey.Full(), pkey.Limited()} {
		if at := slices.Index(i.PKeys, entry); at >= 0 && entry.IsValid() {
			return uint16(at), entry, true
		}
	}
	return 0, 0, false
}

// Memberships returns the table without its holes.
func (i PortInfo) Memberships() []ib.PKey {
	return slices.DeleteFunc(slices.Clone(i.PKeys), func(p ib.PKey) bool { return !p.IsValid() })
}

// A Port is one link of a card.
type Port struct {
	device *Device
	number PortNumber

	info atomic.Pointer[PortInfo]
}

// Device returns the port's card.
func (p *Port) Device() *Device { return p.device }

// Number returns the port's number on its card.
func (p *Port) Number() PortNumber { return p.number }

func (p *Port) String() string { return fmt.Sprintf("%s:%d", p.device.name, p.number) }

// Info returns the cached view, which is renewed before each port event is
// delivered.
func (p *Port) Info() PortInfo { return *p.info.Load() }

// Refresh renews the cached view. Cards do not report every change: ConnectX
// raises no event for a new subnet manager.
func (p *Port) Refresh() (PortInfo, error) {
	p.device.querying.Lock()
	defer p.device.querying.Unlock()
	if err := p.device.checkOpen(); err != nil {
		return PortInfo{}, err
	}
	info, err := p.device.driver.QueryPort(p.number)
	if err != nil {
		return PortInfo{}, fmt.Errorf("query port %s: %w", p, err)
	}
	p.info.Store(&info)
	return info, nil
}

// PKeyFor returns the table entry that a partition's queue pairs use. RoCE has
// no partitions, so there every one shares the default entry.
func (p *Port) PKeyFor(pkey ib.PKey) (index uint16, entry ib.PKey, err error) {
	info, wanted := p.Info(), pkey
	if info.RoCE {
		wanted = ib.DefaultPKey
	}
	index, entry, found := info.FindPKey(wanted)
	if !found {
		return 0, 0, fmt.Errorf("port %s is %w %s; it has %v: use one of those, or add GUID %s to the partition in the subnet manager's partitions.conf",
			p, ErrNoPKey, pkey.Full(), info.Memberships(), info.GID.GUID())
	}
	return index, entry, nil
}
