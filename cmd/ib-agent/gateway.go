package main

import (
	"fmt"
	"strings"

	"github.com/containernetworking/cni/pkg/utils"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

func parseGateways(texts []string) (gateways []partition.Gateway, _ error) {
	for _, text := range texts {
		pkeyText, name, bridges := strings.Cut(text, "=")
		pkey, err := ib.ParsePKey(pkeyText)
		if err != nil {
			return nil, fmt.Errorf("--eoib-gateway: %w", err)
		}
		if bridges && utils.ValidateInterfaceName(name) != nil {
			return nil, fmt.Errorf("--eoib-gateway %q names no interface: write PKEY or PKEY=INTERFACE, such as 0x8010=eth1", text)
		}
		for _, other := range gateways {
			if other.PKey == pkey {
				return nil, fmt.Errorf("--eoib-gateway %s is given twice: a partition has one vHub", pkey)
			}
			if bridges && other.Interface == name {
				return nil, fmt.Errorf("--eoib-gateway: interface %q would join partitions %s and %s: give each a VLAN interface of its own", name, other.PKey, pkey)
			}
		}
		gateways = append(gateways, partition.Gateway{PKey: pkey, Interface: name})
	}
	return gateways, nil
}
