// Package filter keeps pods from posing as one another, with nftables.
//
// The rules are fixed. What each pod may use is in sets keyed by its port, so a
// pod's coming or going changes a few elements, and an honest packet costs two hash
// lookups however many pods there are. A port with no elements can send nothing.
package filter

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/google/nftables"
	socket "github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ether"
)

// PodPrefix starts the name of every link that is filtered.
const PodPrefix = "ibpod"

const tableName = "ib-cni"

// A Kind says how pods are attached.
type Kind nftables.TableFamily

const (
	// Bridged pods are filtered as their frames enter the bridge.
	Bridged = Kind(nftables.TableFamilyBridge)
	// Routed pods are filtered as their packets enter the node's IP stack. Their
	// frames go no further, so MACs and ARP can mislead nobody but themselves.
	Routed = Kind(nftables.TableFamilyINet)
)

// A Reason is why a frame was dropped. It names a counter.
type Reason string

// The reasons.
const (
	SpoofedMAC     Reason = "spoofed_mac"
	SpoofedAddress Reason = "spoofed_address" // as a source, or in ARP or ND
	RouterMessage  Reason = "router_message"  // an advertisement or a redirect
	OtherProtocol  Reason = "other_protocol"  // VLAN tags included
	Malformed      Reason = "malformed"       // or with headers that hide what it is
	Isolated       Reason = "limited_member"  // from pod to pod
	DHCPServer     Reason = "dhcp_server"
	ToBridge       Reason = "to_bridge"
	// Withheld is one port's copy of a broadcast that the others get. It is routine.
	Withheld Reason = "withheld_copy"
)

var reasons = []Reason{SpoofedMAC, SpoofedAddress, RouterMessage, OtherProtocol, Malformed, Isolated, DHCPServer, ToBridge, Withheld}

// A Port is what one pod may use. The zero value allows nothing.
type Port struct {
	MAC       [6]byte
	Addresses []netip.Addr
	Allowed   []netip.Prefix
	// Claims has other addresses that the pod tries reported to WatchClaims.
	Claims bool

	// Ethernet allows any EtherType but a VLAN tag, and a DHCP client. With Claims, other
	// MACs are reported too.
	Ethernet, DHCPServer bool
	FurtherMACs          []ether.MAC
}

// A Filter is the table of one namespace. It stays in force after Close.
type Filter struct {
	kind  Kind
	netns int
	table *nftables.Table

	mu sync.Mutex
	// The connection lasts, since closing one after a deletion waits for RCU.
	conn     *nftables.Conn
	socket   *socket.Conn
	ports    map[int]Port
	isolated bool
	// These are what the guard restores.
	installed bool
	hidden    []netip.Prefix
	inside    string

	stopGuard func()
}

// Open connects to the namespace with descriptor netns, which must outlive the
// Filter. It changes nothing, and takes on the isolation of a table that is there.
func Open(netns int, kind Kind) (*Filter, error) {
	f := &Filter{kind: kind, netns: netns, ports: make(map[int]Port)}
	f.table = &nftables.Table{Name: tableName, Family: nftables.TableFamily(kind)}
	var err error
	f.conn, err = nftables.New(nftables.WithNetNSFd(netns), nftables.AsLasting(), nftables.WithSockOptions(func(conn *socket.Conn) error {
		f.socket = conn
		// A whole table goes in one batch, and every message of it is answered.
		return errors.Join(conn.SetReadBuffer(4<<20), conn.SetWriteBuffer(4<<20))
	}))
	if err != nil {
		return nil, explain(err)
	}
	rules, _ := f.conn.GetRules(f.table, &nftables.Chain{Name: isolationChain}) // fails if there is no table yet
	f.isolated = len(rules) > 0
	f.stopGuard = func() {}
	if kind == Routed {
		f.stopGuard = f.startGuard()
	}
	return f, nil
}

func explain(err error) error {
	return fmt.Errorf("set source filters, which need nf_tables with its bridge and inet families (Linux 5.6 or later): %w", err)
}

// Close leaves the table as it is.
func (f *Filter) Close() error {
	f.stopGuard()
	return f.conn.CloseLasting()
}

// Install replaces the table, in one step, with one for these ports by index.
func (f *Filter) Install(ports map[int]Port) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	clear(f.ports)
	maps.Copy(f.ports, ports)
	return f.install()
}

func (f *Filter) install() error {
	f.installed = true
	counts := f.counts()
	f.dropTable(f.table)
	f.conn.AddTable(f.table)
	for _, reason := range reasons {
		f.conn.AddObj(&nftables.CounterObj{Table: f.table, Name: string(reason), Packets: counts[reason]})
	}
	var all []element
	for index, port := range f.ports {
		all = append(all, port.elements(index)...)
	}
	err := f.addSets()
	f.addRules()
	return errors.Join(err, f.queue(f.conn.SetAddElements, all), f.flush())
}

// dropTable adds the table first, because deleting a missing one fails the batch.
func (f *Filter) dropTable(table *nftables.Table) { f.conn.DelTable(f.conn.AddTable(table)) }

func (f *Filter) flush() error {
	// The library waits for an answer to each message, but a kernel that refuses the
	// batch as a whole sends just one.
	err := errors.Join(f.socket.SetDeadline(time.Now().Add(20*time.Second)), f.conn.Flush(), f.socket.SetDeadline(time.Time{}))
	if err != nil {
		return explain(err)
	}
	return nil
}

// Set changes what the pod behind a link may use.
func (f *Filter) Set(index int, port Port) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	old, had := f.ports[index]
	f.ports[index] = port
	var before []element
	if had {
		before = old.elements(index)
	}
	err := f.change(before, port.elements(index))
	if err != nil && had {
		f.ports[index] = old
	} else if err != nil {
		delete(f.ports, index)
	}
	return err
}

// Delete forgets a link, if it is known.
func (f *Filter) Delete(index int) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	old, had := f.ports[index]
	if !had {
		return nil
	}
	delete(f.ports, index)
	return f.change(old.elements(index), nil)
}

func (f *Filter) change(before, after []element) error {
	err := errors.Join(
		f.queue(f.conn.SetDeleteElements, without(before, after)),
		f.queue(f.conn.SetAddElements, without(after, before)),
		f.flush())
	if errors.Is(err, unix.ENOENT) {
		return f.restore()
	}
	return err
}

func without(all, some []element) []element {
	return slices.DeleteFunc(slices.Clone(all), func(e element) bool { return slices.Contains(some, e) })
}

// Isolate stops, or lets again, traffic from one pod to another.
func (f *Filter) Isolate(on bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.isolated == on {
		return nil
	}
	f.isolated = on
	err := f.install()
	if err != nil {
		f.isolated = !on
	}
	return err
}

// IsIsolated reports what Isolate last set, in this process or an earlier one.
func (f *Filter) IsIsolated() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.isolated
}

// Counts returns how many frames were dropped for each reason.
func (f *Filter) Counts() map[Reason]uint64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.counts()
}

func (f *Filter) counts() map[Reason]uint64 {
	counts := make(map[Reason]uint64)
	objects, _ := f.conn.GetObjects(f.table) // with no table, nothing was dropped
	for _, object := range objects {
		if counter, ok := object.(*nftables.CounterObj); ok {
			counts[Reason(counter.Name)] = counter.Packets
		}
	}
	return counts
}

// Remove deletes the namespace's tables, that of Masquerade too.
func (f *Filter) Remove() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.installed = false
	f.dropTable(f.table)
	f.dropTable(natTable)
	return f.flush()
}
