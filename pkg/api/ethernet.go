package api

import (
	"encoding/json"
	"fmt"
)

func (n *Network) readLink(value json.RawMessage) error {
	var link string
	err := oneOf(&link, "ipoib", "eoib")(value)
	n.EoIB = link == "eoib"
	return err
}

func (n *Network) readAllowedMACs(value json.RawMessage) error {
	if json.Unmarshal(value, &n.AllowedMACs) != nil || len(n.AllowedMACs) > maxListLen {
		return fmt.Errorf(`write a list of at most %d unicast MACs or prefixes, such as ["52:54:00:00:00:00/24"]`, maxListLen)
	}
	return nil
}

func (n *Network) checkLink() error {
	const needsEoIB = `only a network with "link": "eoib" carries Ethernet`
	switch {
	case n.EoIB && n.Attach == Routed:
		return Invalid("attach", n.Attach, `EoIB puts pods on one Ethernet, which routing through the node would hide from them: write "bridged", or "link": "ipoib"`)
	case n.EoIB:
		n.Mode = Datagram // all that EoIB has
	case len(n.AllowedMACs) > 0:
		return Invalid("allowedMACs", n.AllowedMACs, needsEoIB)
	case n.AllowDHCPServer:
		return Invalid("allowDHCPServer", true, needsEoIB)
	}
	return nil
}
