package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestParseGateways(t *testing.T) {
	for flags, want := range map[string]string{
		"0x10=eth1 0x8020 0x30": "[{0x8010 eth1} {0x8020 } {0x8030 }]",
		"16":                    "hex or decimal",
		"0x10=":                 "names no interface",
		"0x10=a/b":              "names no interface",
		"0x10 0x8010=eth1":      "given twice",
		"0x10=eth1 0x20=eth1":   "would join partitions",
	} {
		if got := fmt.Sprint(parseGateways(strings.Fields(flags))); !strings.Contains(got, want) {
			t.Errorf("%s gives %s, want %s", flags, got, want)
		}
	}
}
