//go:build system

package operator

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func TestCaptureToAFile(t *testing.T) {
	t.Parallel()
	p := newPair(t, scene.Partitions)
	path := filepath.Join(p.left.Lab.Dir, "red.pcap")
	scene.Must(t, os.WriteFile(path, []byte("earlier"), 0o644))
	capture, err := p.left.Lab.Start("capture", p.left.AgentCommand("capture", "--pkey", "0x10", "-w", path))
	scene.Must(t, errors.Join(err, capture.AwaitLog("Capturing soft0:1/0x8010")))

	refused := filepath.Join(p.left.Lab.Dir, "refused.pcap")
	wantRefusal(t, p.left.AgentCommand("capture", "--pkey", "0x8010", "-w", refused), "captured already")
	wantRefusal(t, p.left.AgentCommand("capture", "--pkey", "0x8020", "-w", refused), "has no pod", "soft0:1/0x8010")
	if _, err := os.Stat(refused); err == nil {
		t.Error("a refused capture left a file")
	}

	for _, addr := range scene.Addrs(p.far) {
		scene.AwaitReach(t, p.near, scene.Red, addr, ipoib.ReachConnected)
		scene.Must(t, p.near.Ping(scene.Patient(t), addr, 5000))
		_, err := p.left.Lab.Iperf(p.near.Namespace, p.far.Namespace, addr, time.Second, "--bitrate", "20M", "--length", "200K", "--repeating-payload")
		scene.Must(t, err)
	}
	scene.Must(t, capture.Stop())
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the file is %v, %v", info, err)
	}
	wantAll(t, output(t, exec.Command("tshark", "-n", "-r", path, "-T", "fields", "-e", "frame.protocols")),
		"ipoib:arp", "ipoib:ip:icmp", "ipoib:ipv6:icmpv6", "ipoib:ip:tcp", "ipoib:ipv6:tcp")
	// A random port must not have the payload taken for some protocol's.
	if malformed := output(t, exec.Command("tshark", "-n", "-r", path, "-d", "tcp.port==1-65535,echo", "-Y", "_ws.malformed || _ws.expert.severity == error")); malformed != "" {
		t.Errorf("tshark objects to:\n%s", malformed)
	}
}

func TestStalledCaptureHoldsUpNothing(t *testing.T) {
	t.Parallel()
	p := newPair(t, scene.Partitions)
	wantRefusal(t, p.left.AgentCommand("capture", "--pkey", "0x8010", "-w", "/dev/full"), "no space left")

	capture := p.left.AgentCommand("capture", "--pkey", "0x8010", "-w", "-")
	stream, err := capture.StdoutPipe()
	scene.Must(t, errors.Join(err, capture.Start()))
	magic := make([]byte, 4)
	if _, err := io.ReadFull(stream, magic); err != nil || string(magic) != "\x4d\x3c\xb2\xa1" {
		t.Errorf("the stream begins with %x, %v", magic, err)
	}
	// It is more than the capture's queue holds.
	scene.Must(t, p.near.TransferTCP(scene.Patient(t), p.far.Namespace, p.far.IPv4(), 32<<20))
	scene.Must(t, p.left.Agent.Stop())
	_, _ = io.Copy(io.Discard, stream)
	if capture.Wait() == nil {
		t.Error("a capture that was cut short says nothing of it")
	}
}
