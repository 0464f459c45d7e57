package api

import (
	"encoding/json"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
)

// Limits and defaults of the config.
const (
	MaxMTU             = 65520
	DefaultProbeWindow = 100 * time.Millisecond

	minMTU         = 68
	minIPv6MTU     = 1280
	maxProbeWindow = 10 * time.Second
	maxListLen     = 4096
	maxConfigLen   = 1 << 20
)

// A Config is what a runtime gives the plugin on standard input.
type Config struct {
	CNIVersion string
	Socket     string
	Network    Network
	Delegate   string // the IPAM plugin, if any
	DNS        types.DNS

	fields fields
}

// fields are the keys of a JSON object, not yet decoded.
type fields map[string]json.RawMessage

// A setting is one of our keys and the way to read its value.
type setting struct {
	key  string
	read func(json.RawMessage) error
}

// ParseConfig reads and checks a whole config.
func ParseConfig(text []byte) (*Config, error) {
	if len(text) > maxConfigLen {
		return nil, Errorf(types.ErrInvalidNetworkConfig, "the config has %d bytes: the limit is %d", len(text), maxConfigLen)
	}
	c, err := newConfig(text)
	if err != nil {
		return nil, err
	}
	settings := c.settings()
	if err := c.checkSpelling(settings); err != nil {
		return nil, err
	}
	for _, setting := range settings {
		if err := c.fields.read(setting); err != nil {
			return nil, err
		}
	}
	if err := c.chooseAddressing(); err != nil {
		return nil, err
	}
	return c, c.Network.check()
}

// ParseForRemoval reads only what DEL and GC need, and passes over wrong values:
// a runtime calls DEL with the very config that ADD refused.
func ParseForRemoval(text []byte) (*Config, error) {
	c, err := newConfig(text)
	if err != nil {
		return nil, err
	}
	for _, setting := range c.settings() {
		if slices.Contains([]string{"name", "socket", "ipam"}, setting.key) {
			_ = c.fields.read(setting)
		}
	}
	return c, nil
}

func newConfig(text []byte) (*Config, error) {
	c := &Config{Socket: DefaultSocket, Network: Network{Attach: Bridged, Mode: Auto, ProbeWindow: DefaultProbeWindow}}
	if err := json.Unmarshal(text, &c.fields); err != nil {
		return nil, Errorf(types.ErrDecodingFailure, "the config is not a JSON object: %v", err)
	}
	return c, nil
}

func (c *Config) settings() []setting {
	n := &c.Network
	return []setting{
		{"cniVersion", plain(&c.CNIVersion, "a string")},
		{"name", plain(&n.Name, "a string")},
		{"socket", c.readSocket},
		{"pkey", n.readPKey},
		{"master", n.readMaster},
		{"device", n.readDevice},
		{"attach", oneOf(&n.Attach, Bridged, Routed)},
		{"link", n.readLink},
		{"mode", oneOf(&n.Mode, Auto, Datagram)},
		{"mtu", n.readMTU},
		{"promiscuous", plain(&n.Promiscuous, "true or false")},
		{"ipMasq", plain(&n.IPMasq, "true or false")},
		{"subnets", prefixes(&n.Subnets, parseRange)},
		{"ranges", prefixes(&n.Ranges, parseRange)},
		{"exclude", prefixes(&n.Exclude, parseAddressOrCIDR)},
		{"allowedAddresses", prefixes(&n.AllowedAddresses, parseAddressOrCIDR)},
		{"allowedMACs", n.readAllowedMACs},
		{"allowDHCPServer", plain(&n.AllowDHCPServer, "true or false")},
		{"routes", n.readRoutes},
		{"probeWindow", n.readProbeWindow},
		{"ipam", c.readIPAM},
		{"dns", plain(&c.DNS, `an object such as {"nameservers": ["10.0.0.53"]}`)},
	}
}

func (f fields) has(key string) bool { return f[key] != nil && string(f[key]) != "null" }

func (f fields) read(s setting) error {
	if !f.has(s.key) {
		return nil
	}
	if err := s.read(f[s.key]); err != nil {
		return Invalid(s.key, strings.Join(strings.Fields(string(f[s.key])), " "), "%v", err)
	}
	return nil
}

// checkSpelling refuses a key that is almost one of ours. Other unknown keys pass,
// because runtimes and meta-plugins add their own.
func (c *Config) checkSpelling(settings []setting) error {
	for _, key := range slices.Sorted(maps.Keys(c.fields)) {
		if slices.ContainsFunc(settings, func(s setting) bool { return s.key == key }) {
			continue
		}
		for _, setting := range settings {
			if isNearMiss(key, setting.key) {
				return Errorf(types.ErrInvalidNetworkConfig, "unknown key %q: did you mean %q?", key, setting.key)
			}
		}
	}
	return nil
}

// isNearMiss reports whether two keys differ, beyond case and separators, by no more
// than a plural, one letter or one swap of neighbours.
func isNearMiss(written, ours string) bool {
	a := strings.ToLower(strings.ReplaceAll(strings.ReplaceAll(written, "_", ""), "-", ""))
	b := strings.ToLower(ours)
	if a+"es" == b {
		return true
	}
	for a != "" && b != "" && a[0] == b[0] {
		a, b = a[1:], b[1:]
	}
	for a != "" && b != "" && a[len(a)-1] == b[len(b)-1] {
		a, b = a[:len(a)-1], b[:len(b)-1]
	}
	return len(a) <= 1 && len(b) <= 1 || len(a) == 2 && len(b) == 2 && a[0] == b[1] && a[1] == b[0]
}

func (c *Config) chooseAddressing() error {
	n := &c.Network
	builtIn := len(n.Subnets)+len(n.Ranges)+len(n.Exclude) > 0
	switch {
	case builtIn && c.fields.has("ipam"):
		return Errorf(types.ErrInvalidNetworkConfig, `"ipam" replaces "subnets", "ranges" and "exclude": keep one or the other`)
	case c.Delegate != "":
		n.Addressing = Delegated
	case c.fields.has("ipam"):
		n.Addressing = ByPod
	case builtIn || n.Attach == Routed:
		n.Addressing = BuiltIn
	case n.Master != "": // as in ipoib-cni
		n.Addressing = ByPod
	case n.PKey.IsValid():
		return Errorf(types.ErrInvalidNetworkConfig, `the network has no addresses: give "subnets" and "ranges", an "ipam" plugin, or "ipam": {} for none`)
	}
	return nil
}

// check looks at what no single key shows.
func (n *Network) check() error {
	if !n.PKey.IsValid() && n.Master == "" {
		return Errorf(types.ErrInvalidNetworkConfig, `"pkey" is missing: name the partition in hex, such as "0x8010", or give "master"`)
	}
	if n.Master != "" && n.Device != "" {
		return Invalid("device", n.Device, `"master" names the port already: keep one of the two`)
	}
	if err := n.checkLink(); err != nil {
		return err
	}
	if n.IPMasq && n.Attach != Routed {
		return Invalid("ipMasq", true, `only a network with "attach": "routed" passes through the node`)
	}
	if n.Attach == Routed && n.Addressing != BuiltIn {
		return Invalid("attach", n.Attach, `the node takes its address from its pod range, so give "ranges" in place of "ipam"`)
	}
	for _, prefix := range slices.Concat(n.Subnets, n.Ranges) {
		if prefix.Addr().Is6() && n.MTU != 0 && n.MTU < minIPv6MTU {
			return Invalid("mtu", n.MTU, "IPv6 (%v) needs at least %d", prefix, minIPv6MTU)
		}
	}
	if err := checkDisjoint("subnets", n.Subnets); err != nil {
		return err
	}
	if err := checkDisjoint("ranges", n.Ranges); err != nil {
		return err
	}
	return n.checkRanges()
}

func (n *Network) checkRanges() error {
	if len(n.Ranges) == 0 {
		return nil // only the agent knows whether it has another source of blocks
	}
	for _, share := range n.Ranges {
		holds := func(subnet netip.Prefix) bool { return subnet.Bits() <= share.Bits() && subnet.Contains(share.Addr()) }
		if len(n.Subnets) > 0 && !slices.ContainsFunc(n.Subnets, holds) {
			return Invalid("ranges", share, `it must lie within one of "subnets", %v`, n.Subnets)
		}
		if n.Attach == Routed && share.Addr().BitLen()-share.Bits() < 2 {
			return Invalid("ranges", share, "a routed range needs at least four addresses, as the node takes one")
		}
	}
	for _, subnet := range n.Subnets {
		if !slices.ContainsFunc(n.Ranges, func(share netip.Prefix) bool { return share.Addr().Is4() == subnet.Addr().Is4() }) {
			return Invalid("ranges", n.Ranges, "none is of the IP family of the subnet %v: add this node's share of it", subnet)
		}
	}
	return nil
}

func checkDisjoint(key string, prefixes []netip.Prefix) error {
	sorted := slices.SortedFunc(slices.Values(prefixes), func(a, b netip.Prefix) int { return a.Addr().Compare(b.Addr()) })
	for i := 1; i < len(sorted); i++ {
		if sorted[i].Overlaps(sorted[i-1]) {
			return Invalid(key, sorted[i], "it overlaps %v", sorted[i-1])
		}
	}
	return nil
}
