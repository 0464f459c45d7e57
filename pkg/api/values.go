package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// The readers of single values. Their errors say what is allowed; fields.read adds
// the key and the value.

func plain[T any](into *T, allowed string) func(json.RawMessage) error {
	return func(value json.RawMessage) error {
		if json.Unmarshal(value, into) != nil {
			return errors.New("write " + allowed)
		}
		return nil
	}
}

// unquote returns the text of a string, and any other value as it was written.
func unquote(value json.RawMessage) string {
	var text string
	if json.Unmarshal(value, &text) != nil {
		return string(value)
	}
	return text
}

func oneOf[T ~string](into *T, first, second T) func(json.RawMessage) error {
	return func(value json.RawMessage) error {
		if *into = T(unquote(value)); *into != first && *into != second {
			return fmt.Errorf("write %q or %q", first, second)
		}
		return nil
	}
}

func (c *Config) readSocket(value json.RawMessage) error {
	path := unquote(value)
	if !filepath.IsAbs(path) || len(path) > MaxSocketLen || strings.ContainsRune(path, 0) {
		return fmt.Errorf("write an absolute path of at most %d bytes", MaxSocketLen)
	}
	c.Socket = path
	return nil
}

func (c *Config) readIPAM(value json.RawMessage) error {
	var ipam fields
	if json.Unmarshal(value, &ipam) != nil {
		return errors.New(`write an object with the "type" of an IPAM plugin, or {} for no address`)
	}
	var plugin string
	if ipam.has("type") && json.Unmarshal(ipam["type"], &plugin) != nil || strings.ContainsRune(plugin, '/') {
		return errors.New(`"type" must be the name of a plugin in CNI_PATH`)
	}
	if plugin == "" && len(ipam) > 0 && (len(ipam) > 1 || ipam["type"] == nil) {
		return errors.New(`"type" is missing: name an IPAM plugin, or write {} for no address`)
	}
	if plugin == "dhcp" {
		return errors.New(`the dhcp plugin speaks Ethernet's DHCP, and IPoIB's (RFC 4390) has no hardware address to answer to: use "subnets" or another IPAM plugin`)
	}
	if plugin != "" && plugin == unquote(c.fields["type"]) { // it would call itself without end
		return errors.New(`this is no IPAM plugin: for built-in IPAM, write "subnets" and "ranges" in place of "ipam"`)
	}
	c.Delegate = plugin
	return nil
}

func (n *Network) readPKey(value json.RawMessage) (err error) {
	n.PKey, err = ib.ParsePKey(unquote(value))
	return err
}

func (n *Network) readMaster(value json.RawMessage) error {
	if json.Unmarshal(value, &n.Master) != nil || len(n.Master) >= unix.IFNAMSIZ || !isFileName(n.Master) {
		return errors.New(`write the name of a kernel IPoIB interface, such as "ib0" or "ib0.8010"`)
	}
	return nil
}

func (n *Network) readDevice(value json.RawMessage) error {
	const maxLen = 63 // IB_DEVICE_NAME_MAX
	var text string
	err := json.Unmarshal(value, &text)
	card, number, hasPort := strings.Cut(text, ":")
	port, _ := strconv.ParseUint(number, 10, 16)
	if err != nil || len(card) > maxLen || !isFileName(card) || hasPort && (card == "" || port < 1 || port > 255) {
		return errors.New(`write a card, or a card and a port from 1, such as "mlx5_2" or "mlx5_2:1"`)
	}
	n.Device, n.Port = card, uint8(port)
	return nil
}

func isFileName(name string) bool {
	return name != "." && name != ".." && !strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r == '/' || r == ':' })
}

func (n *Network) readMTU(value json.RawMessage) (err error) {
	// Zero stands for the default in ipoib-cni and the reference plugins too.
	if n.MTU, err = strconv.Atoi(unquote(value)); err != nil || n.MTU != 0 && n.MTU < minMTU || n.MTU > MaxMTU {
		return fmt.Errorf("write a whole number from %d to %d", minMTU, MaxMTU)
	}
	return nil
}

func (n *Network) readProbeWindow(value json.RawMessage) (err error) {
	if n.ProbeWindow, err = time.ParseDuration(unquote(value)); err != nil || n.ProbeWindow < 0 || n.ProbeWindow > maxProbeWindow {
		return fmt.Errorf(`write a duration with its unit, such as "100ms", from "0s" (no probing) to "%v"`, maxProbeWindow)
	}
	return nil
}

func (n *Network) readRoutes(value json.RawMessage) error {
	decoder := json.NewDecoder(bytes.NewReader(value))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&n.Routes); err != nil {
		return fmt.Errorf(`write a list such as [{"dst": "10.70.0.0/16", "gw": "10.60.0.1"}] (%w)`, err)
	}
	if len(n.Routes) > maxListLen {
		return fmt.Errorf("write at most %d routes", maxListLen)
	}
	for _, route := range n.Routes {
		switch gateway := route.Gateway; {
		case !route.Dst.IsValid():
			return errors.New(`every route needs a "dst"`)
		case route.Dst != route.Dst.Masked():
			return fmt.Errorf("%v has host bits set: write %v", route.Dst, route.Dst.Masked())
		case gateway.IsValid() && (gateway.Is4() != route.Dst.Addr().Is4() || gateway.Zone() != ""):
			return fmt.Errorf("the gateway %v is not a plain address of the IP family of %v", gateway, route.Dst)
		case min(route.MTU, route.AdvMSS, route.Priority) < 0:
			return fmt.Errorf("the route to %v has a negative number", route.Dst)
		}
	}
	return nil
}

func prefixes(into *[]netip.Prefix, parse func(string) (netip.Prefix, error)) func(json.RawMessage) error {
	return func(value json.RawMessage) error {
		var texts []string
		if json.Unmarshal(value, &texts) != nil || len(texts) > maxListLen {
			return fmt.Errorf(`write a list of at most %d CIDRs, such as ["10.60.0.0/16", "fd60::/64"]`, maxListLen)
		}
		for _, text := range texts {
			prefix, err := parse(text)
			if err != nil {
				return err
			}
			if prefix != prefix.Masked() {
				return fmt.Errorf("%v has host bits set: write %v", prefix, prefix.Masked())
			}
			*into = append(*into, prefix)
		}
		return nil
	}
}

func parseRange(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return prefix, fmt.Errorf(`%.60q is not a CIDR such as "10.60.0.0/16" or "fd60::/64"`, text)
	}
	special := []string{"0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/4", "255.255.255.255/32", "::/8", "fe80::/10", "ff00::/8"}
	if i := slices.IndexFunc(special, func(cidr string) bool { return netip.MustParsePrefix(cidr).Overlaps(prefix) }); i >= 0 {
		return prefix, fmt.Errorf("%v overlaps %s, which is not for hosts: write a unicast subnet", prefix, special[i])
	}
	return prefix, nil
}

func parseAddressOrCIDR(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if addr, addrErr := netip.ParseAddr(text); addrErr == nil && addr.Zone() == "" {
		prefix, err = addr.Prefix(addr.BitLen())
	}
	if err != nil || prefix.Addr().Is4In6() {
		return prefix, fmt.Errorf(`%.60q is not an address or a CIDR, such as "10.60.0.1" or "10.60.0.0/24"`, text)
	}
	return prefix, nil
}
