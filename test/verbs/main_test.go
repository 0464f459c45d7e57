//go:build verbs

// Package verbs tests the hardware path on Soft-RoCE. The test binary runs itself
// again in a guest, where it is root on a machine with two RoCE cards, rxe0 and
// rxe1, on the two ends of a veth.
package verbs

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/rdmacore"
	"github.com/ib-cni/ib-cni/test/guest"
)

const patience = 60 * time.Second

func TestMain(m *testing.M) {
	if !guest.Inside() {
		os.Exit(runInGuest())
	}
	// A test may run this binary once more, as a second process.
	if _, err := os.Stat("/sys/class/infiniband/rxe0"); err != nil {
		if err := addCards("rxe0", "rxe1"); err != nil {
			log.Fatal(err)
		}
	}
	os.Exit(m.Run())
}

func runInGuest() int {
	job, err := guest.Self()
	if err != nil {
		log.Fatal(err)
	}
	status, err := guest.Run(context.Background(), job)
	if err != nil {
		log.Fatal(err)
	}
	return status
}

// linkOf names the Ethernet link under a card.
func linkOf(card hermon.DeviceName) string { return string(card) + "-link" }

// addCards makes two cards with a cable between them.
func addCards(a, b hermon.DeviceName) error {
	if err := command("ip", "link", "add", linkOf(a), "mtu", "9000", "type", "veth", "peer", "name", linkOf(b), "mtu", "9000"); err != nil {
		return err
	}
	for _, card := range []hermon.DeviceName{a, b} {
		// A link-local address, and so the GID, is then usable at once.
		if err := os.WriteFile("/proc/sys/net/ipv6/conf/"+linkOf(card)+"/accept_dad", []byte("0"), 0); err != nil {
			return err
		}
		if err := command("ip", "link", "set", linkOf(card), "up"); err != nil {
			return err
		}
	}
	for _, card := range []hermon.DeviceName{a, b} {
		if err := command("rdma", "link", "add", string(card), "type", "rxe", "netdev", linkOf(card)); err != nil {
			return err
		}
	}
	return nil
}

func command(words ...string) error {
	if output, err := exec.Command(words[0], words[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", strings.Join(words, " "), err, output)
	}
	return nil
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

// openPort opens a card until the test ends, and waits for its port to be active.
func openPort(t *testing.T, card hermon.DeviceName) *hermon.Port {
	t.Helper()
	device, err := hermon.Open(rdmacore.New(), card)
	check(t, err)
	t.Cleanup(func() { check(t, device.Close()) })
	port := device.Ports()[0]
	eventually(t, port.String()+" to be active", func() bool { return port.Info().State == hermon.PortActive })
	return port
}
