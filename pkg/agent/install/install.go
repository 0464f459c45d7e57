// Package install puts files where a container runtime looks for them, such that it
// never sees half of one.
package install

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	pluginName = "ib-cni"
	// Runtimes take the first list by name. This one comes after Multus's, which
	// wraps it, and before those of most other networks.
	configListName = "05-ib-cni.conflist"
)

// Dirs are a node's CNI directories.
type Dirs struct{ Bin, Conf string }

// Plugin installs the plugin that lies in sourceDir.
func (d Dirs) Plugin(sourceDir string) error {
	program, err := os.ReadFile(filepath.Join(sourceDir, pluginName))
	if err != nil {
		return fmt.Errorf("find the plugin to install: %w", err)
	}
	return File(filepath.Join(d.Bin, pluginName), program, 0o755)
}

// ConfigList installs the primary network's config.
func (d Dirs) ConfigList(text []byte) error {
	return File(filepath.Join(d.Conf, configListName), text, 0o600)
}

// RemovePlugin succeeds if the plugin is not there afterwards.
func (d Dirs) RemovePlugin() error { return remove(filepath.Join(d.Bin, pluginName)) }

// RemoveConfigList succeeds if the list is not there afterwards.
func (d Dirs) RemoveConfigList() error { return remove(filepath.Join(d.Conf, configListName)) }

// File replaces a file in one step, even a program that is running. One that is
// right already is left alone, since runtimes reload at every change.
func File(path string, content []byte, mode fs.FileMode) error {
	if info, err := os.Stat(path); err == nil && info.Mode() == mode {
		if present, err := os.ReadFile(path); err == nil && bytes.Equal(present, content) {
			return nil
		}
	}
	// The name ends in digits, so no runtime takes it for a config.
	partial, err := os.CreateTemp(filepath.Dir(path), partialPattern(path))
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	_, err = partial.Write(content)
	if err = errors.Join(err, partial.Chmod(mode), partial.Sync(), partial.Close()); err == nil {
		err = os.Rename(partial.Name(), path)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("write %s: %w", path, err), os.Remove(partial.Name()))
	}
	return nil
}

func partialPattern(path string) string { return "." + filepath.Base(path) + ".*" }

// remove also takes what a killed File left.
func remove(path string) error {
	dir := filepath.Dir(path)
	names, err := fs.Glob(os.DirFS(dir), partialPattern(path))
	faults := []error{err}
	for _, name := range append(names, filepath.Base(path)) {
		if err := os.Remove(filepath.Join(dir, name)); !errors.Is(err, fs.ErrNotExist) {
			faults = append(faults, err)
		}
	}
	return errors.Join(faults...)
}
