package filter

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// Every key starts with the index of a pod's port.
const (
	macSet        = "macs"
	hairpinSet    = "hairpins" // each port paired with itself
	claimSet      = "claimants"
	ethernetSet   = "ethernets"
	dhcpServerSet = "dhcp_servers"
	meterSet      = "claim_rates" // filled by the kernel
)

// A family holds what differs between IPv4 and IPv6.
type family struct {
	owned, allowed string // sets: single addresses, and ranges
	kind           nftables.SetDatatype
	proto          byte
	source         uint32 // where the source address is in the header
}

var (
	ipv4 = family{"owned4", "allowed4", nftables.TypeIPAddr, unix.NFPROTO_IPV4, 12}
	ipv6 = family{"owned6", "allowed6", nftables.TypeIP6Addr, unix.NFPROTO_IPV6, 8}
)

func familyOf(addr netip.Addr) family {
	if addr.Is4() {
		return ipv4
	}
	return ipv6
}

func (f *Filter) addSets() error {
	pair := func(name string, second nftables.SetDatatype, ranges bool) *nftables.Set {
		return &nftables.Set{Name: name, KeyType: nftables.MustConcatSetType(nftables.TypeIFIndex, second), Concatenation: true, Interval: ranges}
	}
	var faults []error
	for i, set := range []*nftables.Set{
		pair(macSet, nftables.TypeEtherAddr, false),
		pair(hairpinSet, nftables.TypeIFIndex, false),
		pair(ipv4.owned, ipv4.kind, false),
		pair(ipv6.owned, ipv6.kind, false),
		pair(ipv4.allowed, ipv4.kind, true),
		pair(ipv6.allowed, ipv6.kind, true),
		{Name: claimSet, KeyType: nftables.TypeIFIndex},
		{Name: ethernetSet, KeyType: nftables.TypeIFIndex},
		{Name: dhcpServerSet, KeyType: nftables.TypeIFIndex},
		{Name: meterSet, KeyType: nftables.TypeIFIndex, Dynamic: true, HasTimeout: true, Timeout: time.Minute},
	} {
		// Left to itself, the library takes IDs from a global counter without a lock.
		set.Table, set.ID = f.table, uint32(i+1)
		faults = append(faults, f.conn.AddSet(set, nil))
	}
	return errors.Join(faults...)
}

// An element is one key of a set, or the range from key to end.
type element struct{ set, key, end string }

func (p Port) elements(index int) []element {
	port := string(binary.NativeEndian.AppendUint32(nil, uint32(index)))
	elements := []element{{set: hairpinSet, key: port + port}}
	for _, mac := range append(slices.Clip(p.FurtherMACs), p.MAC) {
		elements = append(elements, element{set: macSet, key: port + string(mac[:]) + "\x00\x00"}) // padded to whole registers
	}
	for set, isIn := range map[string]bool{claimSet: p.Claims, ethernetSet: p.Ethernet, dhcpServerSet: p.DHCPServer} {
		if isIn {
			elements = append(elements, element{set: set, key: port})
		}
	}
	for _, addr := range p.Addresses {
		elements = append(elements, element{set: familyOf(addr).owned, key: port + string(addr.AsSlice())})
	}
	for _, prefix := range disjoint(p.Allowed) {
		first := prefix.Addr()
		elements = append(elements, element{familyOf(first).allowed, port + string(first.AsSlice()), port + string(last(prefix))})
	}
	return elements
}

// disjoint leaves out prefixes that lie within others: a set refuses overlaps.
func disjoint(prefixes []netip.Prefix) []netip.Prefix {
	var kept []netip.Prefix
	for _, prefix := range slices.SortedFunc(slices.Values(prefixes), func(a, b netip.Prefix) int { return cmp.Compare(a.Bits(), b.Bits()) }) {
		if !slices.ContainsFunc(kept, prefix.Overlaps) {
			kept = append(kept, prefix.Masked())
		}
	}
	return kept
}

func last(prefix netip.Prefix) []byte {
	addr := prefix.Addr().AsSlice()
	for bit := prefix.Bits(); bit < 8*len(addr); bit++ {
		addr[bit/8] |= 0x80 >> (bit % 8)
	}
	return addr
}

// queue adds to the batch the messages that apply an operation to elements.
func (f *Filter) queue(apply func(*nftables.Set, []nftables.SetElement) error, elements []element) error {
	const perMessage = 500 // an attribute holds 64 KiB
	bySet := make(map[string][]nftables.SetElement)
	for _, e := range elements {
		bySet[e.set] = append(bySet[e.set], nftables.SetElement{Key: []byte(e.key), KeyEnd: []byte(e.end)})
	}
	var faults []error
	for name, all := range bySet {
		for some := range slices.Chunk(all, perMessage) {
			faults = append(faults, apply(&nftables.Set{Table: f.table, Name: name}, some))
		}
	}
	return errors.Join(faults...)
}

// Installed reads from the kernel the ports' MACs and single addresses, which
// include what an earlier process learned of its pods.
func (f *Filter) Installed() (map[int]Port, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	ports := make(map[int]Port)
	if _, err := f.conn.ListTableOfFamily(f.table.Name, f.table.Family); errors.Is(err, unix.ENOENT) {
		return ports, nil
	}
	for _, name := range []string{macSet, ipv4.owned, ipv6.owned} {
		elements, err := f.conn.GetSetElements(&nftables.Set{Table: f.table, Name: name})
		if err != nil {
			return nil, fmt.Errorf("read the source filters' set %s: %w", name, err)
		}
		for _, e := range elements {
			index, value := int(binary.NativeEndian.Uint32(e.Key)), e.Key[4:]
			port := ports[index]
			if addr, ok := netip.AddrFromSlice(value); ok {
				port.Addresses = append(port.Addresses, addr)
			} else {
				copy(port.MAC[:], value)
			}
			ports[index] = port
		}
	}
	return ports, nil
}
