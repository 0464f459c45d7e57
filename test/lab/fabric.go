package lab

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// A Fabric is a running `ib-fabric run`.
type Fabric struct {
	*Process
	Dir string

	lab *Lab
}

func (l *Lab) startFabric(config Config) (f *Fabric, err error) {
	f = &Fabric{Dir: filepath.Join(l.Dir, "fabric"), lab: l}
	cmd := f.Command("run")
	if config.Partitions != "" {
		if err := f.writePartitions(config.Partitions); err != nil {
			return nil, err
		}
		cmd.Args = append(cmd.Args, "--partitions", f.partitionsPath())
	}
	if config.Capture != "" {
		cmd.Args = append(cmd.Args, "--capture", config.Capture)
	}
	if f.Process, err = l.Start("ib-fabric", cmd); err != nil {
		return nil, err
	}
	return f, f.Await(f.listening)
}

// Command prepares a subcommand of ib-fabric for this fabric, such as restart-sm.
func (f *Fabric) Command(subcommand string, args ...string) *exec.Cmd {
	return exec.Command(f.lab.Binary("ib-fabric"), append([]string{subcommand, "--dir", f.Dir}, args...)...)
}

// SetPartitions replaces Config.Partitions, which must not have been empty. The change
// takes effect shortly after.
func (f *Fabric) SetPartitions(text string) error {
	if err := f.writePartitions(text); err != nil {
		return err
	}
	return f.Signal(unix.SIGHUP)
}

func (f *Fabric) partitionsPath() string { return filepath.Join(f.lab.Dir, "partitions.conf") }

func (f *Fabric) writePartitions(text string) error {
	return os.WriteFile(f.partitionsPath(), []byte(text), 0o600)
}

func (f *Fabric) listening() error {
	entries, err := os.ReadDir(f.Dir)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Type() == fs.ModeSocket }) {
		return errors.New("it has made no socket")
	}
	return nil
}
