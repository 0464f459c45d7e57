//go:build system

package eoib

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"math/bits"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const experimental = 0x88b5

// A wire sends whole frames on an eth0, and receives those of the experimental type.
type wire struct {
	*os.File
	mac net.HardwareAddr
}

func openWire(t *testing.T, in *lab.Namespace) (w wire) {
	must(t, in.Do(func() error {
		eth0, err := net.InterfaceByName("eth0")
		if err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		w = wire{os.NewFile(uintptr(fd), "eth0"), eth0.HardwareAddr}
		return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: bits.ReverseBytes16(experimental), Ifindex: eth0.Index})
	}))
	t.Cleanup(func() { w.Close() })
	return w
}

func (w wire) frameTo(to net.HardwareAddr, tag ...byte) []byte {
	return slices.Concat(to, w.mac, tag, []byte{experimental >> 8, experimental & 0xff}, []byte(rand.Text()+rand.Text()))
}

// heard returns the frames that arrive until there is a pause.
func (w wire) heard() (frames [][]byte) {
	for len(frames) < 1000 {
		frame := make([]byte, 2048)
		_ = w.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
		n, err := w.Read(frame)
		if err != nil {
			break
		}
		frames = append(frames, frame[:n])
	}
	return frames
}

// delivers sends new frames until one arrives, checks that it came once, and returns all that came.
func (w wire) delivers(t *testing.T, other wire, to net.HardwareAddr) (all [][]byte) {
	t.Helper()
	must(t, lab.Eventually(func() error {
		frame := w.frameTo(to)
		_, err := w.Write(frame)
		must(t, err)
		all = append(all, other.heard()...)
		first := slices.IndexFunc(all, func(got []byte) bool { return bytes.Equal(got, frame) })
		if first < 0 {
			return fmt.Errorf("no frame from %s reaches %s", w.mac, to)
		}
		if slices.ContainsFunc(all[first+1:], func(got []byte) bool { return bytes.Equal(got, frame) }) {
			t.Fatalf("a frame from %s to %s came twice", w.mac, to)
		}
		return nil
	}))
	return all
}

var broadcast = net.HardwareAddr{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}

func TestPodsExchangeFrames(t *testing.T) {
	t.Parallel()
	capture := filepath.Join(t.TempDir(), "fabric.pcap")
	l := scene.Lab(t, lab.Config{Partitions: partitions, Capture: capture})
	left := scene.Node(t, l, "left", lab.NodeConfig{Args: []string{"--eoib-gateway", red.String()}})
	right := scene.Node(t, l, "right", lab.NodeConfig{Args: []string{"--workers", "3"}})
	awaitReport(t, left, "the gateway is active", isActive)
	client, server := scene.Pod(t, left, "client", red, link), scene.Pod(t, right, "server", red, link)
	scene.Talk(t, client, server)
	must(t, scene.Multicast(scene.Patient(t), client, server, scene.Groups[0], 100))
	must(t, client.Attachments[0].Check())
	from, to := openWire(t, client.Namespace), openWire(t, server.Namespace)
	from.delivers(t, to, to.mac)
	to.delivers(t, from, broadcast)
	if mtu := scene.Report(t, left).Pods[0].MTU; mtu != 2048-18 {
		t.Errorf("the default MTU is %d", mtu)
	}

	forged := wire{from.File, to.mac}
	awaitFiltered(t, left, "spoofed_mac", func() { _, _ = from.Write(forged.frameTo(broadcast)) })
	awaitFiltered(t, left, "other_protocol", func() { _, _ = from.Write(from.frameTo(broadcast, 0x81, 0, 0, 5)) })
	awaitFiltered(t, left, "other_protocol", func() {
		_, _ = from.Write(from.frameTo(broadcast, 0, 60, 0xaa, 0xaa, 0x03, 0, 0, 0, 0x08, 0x00)) // IPv4 in SNAP
	})
	awaitFiltered(t, left, "malformed", func() {
		// The first fragment of a DHCP request, which ends before the client's MAC.
		ip := []byte{0x45, 0, 0, 28, 0, 1, 0x20, 0, 64, unix.IPPROTO_UDP, 0, 0, 0, 0, 0, 0, 255, 255, 255, 255}
		_, _ = from.Write(slices.Concat(broadcast, from.mac, []byte{0x08, 0x00}, ip, []byte{0, 68, 0, 67, 1, 52, 0, 0}))
	})
	if _, err := right.AddPod("mixed", scene.Network(right, red)); err == nil || !strings.Contains(err.Error(), `link "eoib"`) {
		t.Errorf("IPoIB beside EoIB gave %v", err)
	}

	text, err := lab.Output(left.AgentCommand("status"))
	must(t, err)
	for _, want := range []string{"gateway/0x8010", "active", left.GUID.String(), "in use", from.mac.String(), to.mac.String(), "logged in"} {
		if !strings.Contains(text, want) {
			t.Errorf("status lacks %q:\n%s", want, text)
		}
	}
	must(t, server.Delete())
	awaitReport(t, left, "the pod has logged out", func(r agent.Report) bool {
		return !strings.Contains(fmt.Sprint(r.Gateways[0].Running.VNICs), to.mac.String())
	})

	must(t, left.Agent.Stop())
	must(t, l.Fabric.Stop())
	text, err = lab.Output(exec.Command("tshark", "-n", "-r", capture, "-Y", "infiniband.deth.q_key == 0x80020003", "-T", "fields", "-e", "frame.protocols", "-e", "eth.type",
		"-d", "tcp.port==1-65535,data", "-d", "udp.port==1-65535,data"))
	must(t, err)
	for line := range strings.Lines(text) {
		if !strings.Contains(line, "infiniband.eoib:eth") || strings.Contains(line, "malformed") {
			t.Fatalf("tshark reads a data frame as %s", line)
		}
	}
	for _, want := range []string{":arp", ":ip:tcp", ":ipv6:tcp", "0x88b5"} {
		if !strings.Contains(text, want) {
			t.Errorf("tshark finds no %s", want)
		}
	}
}

func TestAddNamesTheMissingGateway(t *testing.T) {
	t.Parallel()
	node := scene.Node(t, scene.Lab(t, lab.Config{Partitions: partitions}), "node", lab.NodeConfig{})
	if _, err := node.AddPod("pod", scene.Network(node, red, link)); err == nil || !strings.Contains(err.Error(), "--eoib-gateway 0x8010") {
		t.Errorf("got %v", err)
	}
	if left := scene.Report(t, node).Partitions; len(left) > 0 {
		t.Errorf("left %+v", left)
	}
}
