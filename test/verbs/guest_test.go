//go:build verbs

package verbs

import (
	"os"
	"path/filepath"
	"testing"
)

// The guest offers what the agent needs beside the cards.
func TestGuest(t *testing.T) {
	for _, dir := range []string{"/tmp", "/run"} {
		check(t, os.WriteFile(filepath.Join(dir, t.Name()), nil, 0o600))
	}
	if _, err := os.Stat("guest_test.go"); err != nil {
		t.Errorf("the checkout is hidden: %v", err)
	}
	check(t, command("ip", "netns", "add", "probe"))
	defer func() { check(t, command("ip", "netns", "delete", "probe")) }()
	check(t, command("ip", "netns", "exec", "probe", "sh", "-ec", `
		ip link add br0 type bridge
		ip link add vx0 type vxlan id 1 dstport 4789
		ip tuntap add tap0 mode tap
		tc qdisc add dev br0 clsact
		tc qdisc add dev br0 root tbf rate 1mbit burst 10k latency 1ms`)) // tbf is loaded on demand
}
