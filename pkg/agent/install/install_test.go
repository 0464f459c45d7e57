package install

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func stat(t *testing.T, path string) os.FileInfo {
	info, err := os.Stat(path)
	must(t, err)
	return info
}

func TestAFileIsReplacedWholeAndOnlyIfItDiffers(t *testing.T) {
	source, dirs := t.TempDir(), Dirs{Bin: t.TempDir()}
	installed := filepath.Join(dirs.Bin, pluginName)
	release := func(text string) os.FileInfo {
		must(t, os.WriteFile(filepath.Join(source, pluginName), []byte(text), 0o600))
		must(t, dirs.Plugin(source))
		return stat(t, installed)
	}
	first := release("one")
	if !os.SameFile(first, release("one")) {
		t.Error("an equal file was replaced")
	}
	if second := release("three"); os.SameFile(first, second) || second.Size() != 5 || second.Mode() != 0o755 {
		t.Errorf("the new release was written in place, or has size %d and mode %v", second.Size(), second.Mode())
	}
}

func TestRemovalTakesOnlyOurFiles(t *testing.T) {
	dirs := Dirs{Conf: t.TempDir()}
	must(t, dirs.ConfigList([]byte("{}")))
	for _, name := range []string{"10-other.conflist", "." + configListName + ".123"} {
		must(t, os.WriteFile(filepath.Join(dirs.Conf, name), nil, 0o600))
	}
	must(t, dirs.RemoveConfigList())
	must(t, dirs.RemoveConfigList())
	if left, _ := os.ReadDir(dirs.Conf); len(left) != 1 || left[0].Name() != "10-other.conflist" {
		t.Errorf("left: %v", left)
	}
}

func TestAFailureNamesTheFileAndLeavesNothing(t *testing.T) {
	dirs := Dirs{Conf: t.TempDir()}
	must(t, os.Mkdir(filepath.Join(dirs.Conf, configListName), 0o700))
	if err := dirs.ConfigList(nil); err == nil || !strings.Contains(err.Error(), configListName) {
		t.Errorf("got %v", err)
	}
	if left, _ := os.ReadDir(dirs.Conf); len(left) != 1 {
		t.Errorf("left: %v", left)
	}
}
