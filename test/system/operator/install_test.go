//go:build system

package operator

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func built(t *testing.T, pattern string) string {
	t.Helper()
	paths, _ := filepath.Glob(checkout + pattern)
	if len(paths) != 1 {
		t.Fatalf("%s is %v: run `make test-system`, which builds it", pattern, paths)
	}
	path, err := filepath.Abs(paths[0])
	scene.Must(t, err)
	return path
}

// twoPodsTalk uses no program but those in a directory.
func twoPodsTalk(t *testing.T, programs, config string) {
	l := scene.Lab(t, lab.Config{Partitions: scene.Partitions, Programs: programs})
	left, right := scene.Node(t, l, "left", lab.NodeConfig{}), scene.Node(t, l, "right", lab.NodeConfig{})
	scene.Talk(t, scene.PodWith(t, left, "near", config), scene.PodWith(t, right, "far", strings.Replace(config, "10.60.1.0", "10.60.2.0", 1)))
}

func TestDeb(t *testing.T) {
	t.Parallel()
	root, programs := t.TempDir(), t.TempDir()
	for _, dir := range []string{"var/lib/dpkg", "opt/cni/bin"} {
		scene.Must(t, os.MkdirAll(filepath.Join(root, dir), 0o755))
	}
	// The root has its own database, which knows of no library.
	dpkg := func(args ...string) {
		output(t, exec.Command("dpkg", append([]string{"--root", root, "--log", os.DevNull, "--force-depends", "--force-script-chrootless"}, args...)...))
	}
	dpkg("--install", built(t, "dist/*.deb"))
	link := filepath.Join(root, "opt/cni/bin/ib-cni")
	plugin, err := os.Readlink(link)
	scene.Must(t, err)
	for _, path := range []string{plugin, "usr/bin/ib-agent", "usr/bin/ib-fabric"} {
		scene.Must(t, os.Symlink(filepath.Join(root, path), filepath.Join(programs, filepath.Base(path))))
	}
	example, err := os.ReadFile(filepath.Join(root, "usr/share/ib-cni/storage.conflist"))
	scene.Must(t, err)
	twoPodsTalk(t, programs, string(example))

	text, err := os.ReadFile(filepath.Join(root, "usr/lib/systemd/system/ib-agent.service"))
	unit := filepath.Join(programs, "ib-agent.service")
	scene.Must(t, errors.Join(err, os.WriteFile(unit, []byte(strings.ReplaceAll(string(text), "/usr/bin", programs)), 0o644)))
	if complaints, err := exec.Command("systemd-analyze", "verify", unit).CombinedOutput(); err != nil || strings.Contains(string(complaints), "ib-agent") {
		t.Errorf("systemd-analyze: %v: %s", err, complaints)
	}

	dpkg("--purge", "ib-cni")
	for _, path := range []string{link, filepath.Join(root, "usr"), filepath.Join(root, "etc")} {
		if _, err := os.Lstat(path); err == nil {
			t.Errorf("%s is left after removal", path)
		}
	}
}

func TestRPM(t *testing.T) {
	t.Parallel()
	wantAll(t, output(t, exec.Command("rpm", "--dbpath", t.TempDir(), "--query", "--list", "--requires", "--scripts", "--package", built(t, "dist/*.rpm"))),
		"/usr/bin/ib-agent", "/usr/lib/cni/ib-cni", "ib-agent.service", "completions/ib-agent", "librdmacm", "glibc >= 2.", "try-restart")
}

func TestPluginForArm64(t *testing.T) {
	t.Parallel()
	wantAll(t, output(t, exec.Command("readelf", "--file-header", "--dynamic", built(t, "dist/ib-cni-linux-arm64"))), "AArch64", "no dynamic section")
}

func TestBuildFromAClone(t *testing.T) {
	t.Parallel()
	programs := built(t, ".cache/clone/bin")
	wantAll(t, output(t, exec.Command(filepath.Join(programs, "ib-agent"), "--version")), "ib-agent version 1.2.3~rc1")
	twoPodsTalk(t, programs, scene.Config("red", scene.Red, `"subnets": ["10.60.0.0/16"]`, `"ranges": ["10.60.1.0/24"]`))
}

func TestVersionOfASourceArchive(t *testing.T) {
	t.Parallel()
	unpacked := t.TempDir()
	archive := filepath.Join(unpacked, "source.tar")
	output(t, exec.Command("git", "--git-dir", built(t, ".cache/origin.git"), "archive", "--output", archive, "HEAD"))
	output(t, exec.Command("tar", "-C", unpacked, "-xf", archive))
	if version := output(t, exec.Command(filepath.Join(unpacked, "scripts/version"))); version != "1.2.3~rc1\n" {
		t.Errorf("the version is %q", version)
	}
}
