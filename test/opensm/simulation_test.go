//go:build opensm

// Package opensm holds the software fabric and the SA client to account before
// the real OpenSM, on a subnet that ibsim simulates. That carries MADs, no data.
package opensm

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
)

const (
	insideVariable = "IB_CNI_IN_SIMULATION"
	preloadPattern = "/usr/lib/*/umad2sim/libumad2sim.so"
)

// A host is a card of testdata/subnet.net. ibsim chooses the GUIDs.
type host struct {
	name string
	guid ib.GUID
}

var (
	manager = host{"h1", 0x100001}
	self    = host{"h2", 0x100003} // the test's own process
	peer    = host{"h3", 0x100005}
	other   = host{"h4", 0x100007} // where a standby manager runs
	hosts   = []host{manager, self, peer, other}
)

func (h host) gid() ib.GID { return ib.NewGID(ib.DefaultSubnetPrefix, h.guid) }

// A simulation is a subnet that one test has to itself.
type simulation struct {
	t        *testing.T
	dir      string
	testdata string

	managerFlags []string
}

// simulate runs the calling test again in a process that is host self to
// libibumad, and calls body there. The process has its own network namespace,
// for ibsim's sockets, and heads a PID namespace, so nothing outlives it.
func simulate(t *testing.T, body func(*simulation)) {
	t.Helper()
	if testdata := os.Getenv(insideVariable); testdata != "" {
		dir, err := os.Getwd()
		check(t, err)
		s := &simulation{t: t, dir: dir, testdata: testdata}
		s.startSwitch()
		body(s)
		return
	}
	t.Parallel()
	preloads, _ := filepath.Glob(preloadPattern)
	if len(preloads) == 0 {
		t.Fatalf("no %s: run `make test-opensm`, which installs it", preloadPattern)
	}
	testdata, err := filepath.Abs("testdata")
	check(t, err)
	only := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run="+only, "-test.v", "-test.timeout=3m")
	cmd.Dir = t.TempDir() // the preload writes its sysfs there
	cmd.Env = append(os.Environ(), insideVariable+"="+testdata, "LD_PRELOAD="+preloads[0], "SIM_HOST="+self.name,
		"PATH="+os.Getenv("PATH")+":/usr/sbin")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET | syscall.CLONE_NEWPID,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
		Pdeathsig:   syscall.SIGKILL,
	}
	output, err := cmd.CombinedOutput()
	if err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()+" ") {
		t.Fatalf("in the simulation (%v):\n%s", err, output)
	}
}

// testdataDir works on both sides of simulate.
func testdataDir() string {
	if dir := os.Getenv(insideVariable); dir != "" {
		return dir
	}
	return "testdata"
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s *simulation) eventually(try func() error) {
	s.t.Helper()
	check(s.t, lab.Eventually(try))
}

// command prepares a program to run on a host.
func (s *simulation) command(on host, name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	for _, variable := range os.Environ() {
		if !strings.HasPrefix(variable, "SIM_") {
			cmd.Env = append(cmd.Env, variable)
		}
	}
	cmd.Env = append(cmd.Env, "SIM_HOST="+on.name)
	return cmd
}

func (s *simulation) start(cmd *exec.Cmd) {
	s.t.Helper()
	check(s.t, cmd.Start())
	s.t.Cleanup(func() { kill(cmd) })
}

func kill(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

func (s *simulation) startSwitch() {
	cmd := exec.Command("ibsim", "-s", "-n", filepath.Join(s.testdata, "subnet.net"))
	cmd.Env = []string{} // no preload
	s.start(cmd)
	s.eventually(func() error {
		sockets, err := os.ReadFile("/proc/net/unix")
		if err == nil && !strings.Contains(string(sockets), "sim:ctl") {
			err = fmt.Errorf("ibsim does not listen:\n%s", sockets)
		}
		return err
	})
}

// writePartitions sets the file that a manager reads at its start and on SIGHUP.
func (s *simulation) writePartitions(conf string) {
	s.t.Helper()
	// OpenSM rereads it in every sweep, and must never see half of it.
	check(s.t, os.WriteFile("partitions.new", []byte(conf), 0o600))
	check(s.t, os.Rename("partitions.new", "partitions.conf"))
}

// startManager starts OpenSM. Managers share a cache, so ports keep their LIDs.
func (s *simulation) startManager(on host) *exec.Cmd {
	s.t.Helper()
	log := filepath.Join(s.t.TempDir(), "opensm.log")
	cmd := s.command(on, "opensm", "--config", filepath.Join(s.testdata, "opensm.conf"),
		"--Pconfig", "partitions.conf", "--log_file", log, "--dump_files_dir", s.dir)
	cmd.Args = append(cmd.Args, s.managerFlags...)
	cmd.Env = append(cmd.Env, "OSM_TMP_DIR="+s.dir, "OSM_CACHE_DIR="+s.dir)
	s.t.Cleanup(func() {
		if text, err := os.ReadFile(log); err == nil && s.t.Failed() {
			s.t.Logf("the end of OpenSM's log on %s:\n%s", on.name, text[max(0, len(text)-4096):])
		}
	})
	s.start(cmd)
	return cmd
}

// bringUp starts the first manager and waits until its SA answers.
func (s *simulation) bringUp(partitionsConf string) *exec.Cmd {
	s.t.Helper()
	s.writePartitions(partitionsConf)
	cmd := s.startManager(manager)
	s.eventually(func() error {
		if info, err := s.portInfo(peer); err != nil || info.SMLID == 0 {
			return errors.Join(errors.New("no manager has configured the port"), err)
		}
		_, err := lab.Output(s.command(peer, "saquery", "--timeout", "100", "ClassPortInfo"))
		return err
	})
	return cmd
}

// reread has a manager take up another partitions file.
func (s *simulation) reread(opensm *exec.Cmd, partitionsConf string) {
	s.t.Helper()
	s.writePartitions(partitionsConf)
	check(s.t, opensm.Process.Signal(syscall.SIGHUP))
}
