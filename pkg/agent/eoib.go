package agent

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/eoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

func linkName(isEoIB bool) string {
	if isEoIB {
		return "eoib"
	}
	return "ipoib"
}

func ethernetOf(network *api.Network) *partition.Ethernet {
	if !network.EoIB {
		return nil
	}
	return &partition.Ethernet{AllowedMACs: network.AllowedMACs, DHCPServer: network.AllowDHCPServer}
}

// GatewayName returns the name of one of the node's gateways, for people.
func GatewayName(g partition.GatewayStatus) string { return "gateway/" + g.PKey.String() }

func (r Report) ownGateways() *table {
	t := newTable("SERVING", "PORT", "INTERFACE", "STATE", "VNICS", "REFUSED", "FROM ETHERNET", "TO ETHERNET", "DROPS")
	for _, g := range r.Gateways {
		if s := g.Running; s != nil {
			t.add(GatewayName(g), g.Port, g.Interface, s.State, len(s.VNICs), s.Refused, s.Sent.Packets, s.Received.Packets, dropList(s.Drops))
		} else {
			t.add(GatewayName(g), "", g.Interface, "down", "", "", "", "", "")
		}
	}
	return t
}

func dropList(drops map[string]uint64) string {
	var items []string
	for _, reason := range slices.Sorted(maps.Keys(drops)) {
		if drops[reason] > 0 {
			items = append(items, fmt.Sprint(reason, "=", drops[reason]))
		}
	}
	return strings.Join(items, ",")
}

func (r Report) knownGateways() *table {
	t := newTable("GATEWAY", "NAME", "PARTITION", "LID", "STATE", "PROBLEM")
	for _, p := range r.Partitions {
		if p.EoIB == nil {
			continue
		}
		for _, g := range p.EoIB.Gateways {
			t.add(g.GUID, g.Name, r.Name(p.Key), uint16(g.LID), g.State, g.Problem)
		}
	}
	return t
}

func (r Report) vnics() *table {
	t := newTable("VNIC", "NAME", "WHERE", "LID", "QPN", "STATE", "PROBLEM")
	add := func(where string, vnics []eoib.VNICStatus) {
		for _, v := range vnics {
			t.add(v.MAC, v.Name, where, uint16(v.LID), v.QPN, v.State, v.Problem)
		}
	}
	for _, p := range r.Partitions {
		if p.EoIB != nil {
			add(r.Name(p.Key), p.EoIB.VNICs)
		}
	}
	for _, g := range r.Gateways {
		if g.Running != nil {
			add(GatewayName(g), g.Running.VNICs)
		}
	}
	return t
}
