package main

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const asCommand = "IB_FABRIC_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func execute(args ...string) (string, error) {
	var out bytes.Buffer
	root := newRootCommand()
	root.SetArgs(args)
	root.SetOut(&out)
	err := root.Execute()
	return out.String(), err
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(start) > 30*time.Second {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// startSwitch runs `ib-fabric run` as a process, and returns it with a way to read its log.
func startSwitch(t *testing.T, dir string, flags ...string) (*exec.Cmd, func() string) {
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	check(t, err)
	defer log.Close()
	process := exec.Command(os.Args[0], append([]string{"run", "--dir", dir}, flags...)...)
	process.Env, process.Stderr = append(os.Environ(), asCommand+"=1"), log
	check(t, process.Start())
	t.Cleanup(func() { _, _ = process.Process.Kill(), process.Wait() }) // it may have ended
	logged := func() string {
		text, _ := os.ReadFile(log.Name())
		return string(text)
	}
	eventually(t, "the switch runs", func() bool { return strings.Contains(logged(), "Switch running") })
	return process, logged
}

func TestRun(t *testing.T) {
	dir, files := filepath.Join(t.TempDir(), "fabric"), t.TempDir()
	conf, capture := filepath.Join(files, "partitions.conf"), filepath.Join(files, "fabric.pcap")
	check(t, os.WriteFile(conf, []byte("a=0x10: ALL=full;"), 0o600))
	killed, _ := startSwitch(t, dir, "--partitions", conf)
	port := fabrictest.OpenPort(t, dir, 0x100001)
	has := func(pkey ib.PKey) bool {
		return port.Info().State == hermon.PortActive && slices.Contains(port.Info().PKeys, pkey)
	}
	_, _ = killed.Process.Kill(), killed.Wait()
	eventually(t, "the port is down", func() bool { return !has(0x8010) })

	process, logged := startSwitch(t, dir, "--partitions", conf, "--capture", capture)
	eventually(t, "the port is back", func() bool { return has(0x8010) })
	if _, err := execute("run", "--dir", dir, "--capture", capture); err == nil || !strings.Contains(err.Error(), "already runs") {
		t.Errorf("a second switch: %v", err)
	}
	if info, err := os.Stat(capture); err != nil || info.Mode() != 0o600 || info.Size() == 0 {
		t.Errorf("the capture: %v, %v", info, err)
	}

	check(t, os.WriteFile(conf, []byte("a=0x10: nonsense;"), 0o600))
	check(t, process.Process.Signal(unix.SIGHUP))
	eventually(t, "the bad file is reported", func() bool { return strings.Contains(logged(), "nonsense") })
	if !has(0x8010) {
		t.Error("a bad file cost the port its partition")
	}
	check(t, os.WriteFile(conf, []byte("b=0x20: ALL=full;"), 0o600))
	check(t, process.Process.Signal(unix.SIGHUP))
	eventually(t, "the port has the new table", func() bool { return has(0x8020) && !has(0x8010) })

	check(t, fabric.NewClient(dir).Unplug(0x100001))
	check(t, process.Process.Signal(unix.SIGTERM))
	check(t, process.Wait())
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v, %v", left, err)
	}
}

func TestCommands(t *testing.T) {
	f := fabrictest.Start(t, "")
	f.Port(t, 0x100001)
	for _, test := range []struct{ command, shows string }{
		{"status", "0x0000000000100001 active 0x11 fe80::10:1 1 0xffff"},
		{"status", "ff12:401b:ffff::ffff:ffff 0xc000 0xffff 0x00000b1b 2048"},
		{"link --guid 0x100001 down", "down 0x11"},
		{"link --guid 0x100001 up", "active 0x11"},
		{"fault new-lid --guid 0x100001", "active 0x12"},
		{"fault prefix 0xfec0000000000001", "fec0::1:0:0:10:1"},
		{"fault impair --loss 0.5 --delay 3ms", "loss 0.5, delay 3ms"},
		{"fault impair", "loss 0, delay 0s"},
		{"fault sqe --guid 0x100001", "active"},
		{"fault qp-error --guid 0x100001", "active"},
		{"fault fatal --guid 0x100001", "active"},
		{"fault unplug --guid 0x100001", "unplugged"},
		{"fault replug --guid 0x100001", "active"},
		{"restart-sm --silent --new-lid", "manager at LID 0x2"},
		{"restart-sm --away 1h", "manager away"},
	} {
		_, err := execute(append(strings.Fields(test.command), "--dir", f.Dir)...)
		check(t, err)
		out, err := execute("status", "--dir", f.Dir)
		if err != nil || !strings.Contains(strings.Join(strings.Fields(out), " "), test.shows) {
			t.Errorf("after %q, the status lacks %q: %v\n%s", test.command, test.shows, err, out)
		}
	}
	out, err := execute("status", "--dir", f.Dir, "--json")
	check(t, err)
	var status fabric.Status
	if check(t, json.Unmarshal([]byte(out), &status)); status.Port(0x100001).LID != 0x12 || !status.SMAway {
		t.Errorf("the status is %s", out)
	}
}

func TestBadInput(t *testing.T) {
	f := fabrictest.Start(t, "")
	f.Port(t, 0x100001)
	unused := filepath.Join(t.TempDir(), "unused")
	for command, want := range map[string]string{
		"status --dir=":                        "--dir is required",
		"status --dir UNUSED":                  "start one with `ib-fabric run`",
		"run --dir UNUSED --partitions UNUSED": "read the partitions",
		"link down":                            `"guid" not set`,
		"link --guid 1 down":                   "is not a GUID",
		"link --guid 0x100001 sideways":        "say up or down",
		"link --guid 0x7 down":                 "never plugged in; the fabric has 1: [0x0000000000100001]",
		"restart-sm --away -1s":                "cannot be away",
		"fault":                                "name a fault",
		"fault flood":                          "unknown command",
		"fault impair --loss 5":                "a share from 0 to 1",
		"fault prefix fe80::":                  "is not a subnet prefix",
		"fault prefix 0xff12000000000000":      "multicast",
	} {
		args := []string{"--dir", f.Dir}
		for arg := range strings.FieldsSeq(command) {
			args = append(args, strings.ReplaceAll(arg, "UNUSED", unused))
		}
		if _, err := execute(args...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", command, err, want)
		}
	}
	if _, err := os.Stat(unused); err == nil {
		t.Error("a refused command made its directory")
	}
}
