package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/ib-cni/ib-cni/test/lab"
)

// PodNetwork returns the network namespace of a running pod, by a name that no other has.
func PodNetwork(name string) (*lab.Namespace, error) {
	pid, err := findProcess("HOSTNAME=" + name)
	return &lab.Namespace{Name: name, Path: fmt.Sprintf("/proc/%d/ns/net", pid)}, err
}

// KillContainer kills the first process of the node's container that has a variable,
// such as NAME=value, in its environment.
func (n *Node) KillContainer(variable string) error {
	pid, err := findProcess("HOSTNAME="+n.Name, variable)
	if err != nil {
		return err
	}
	process, err := os.FindProcess(pid)
	if err != nil {
		return err
	}
	return process.Kill()
}

// findProcess returns the oldest process with all of the variables. The test's /proc
// shows those of its cluster and no others.
func findProcess(variables ...string) (oldest int, err error) {
	files, err := filepath.Glob("/proc/[0-9]*/environ")
	for _, file := range files {
		text, _ := os.ReadFile(file) // it may have ended
		environment := strings.Split(string(text), "\x00")
		pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(file)))
		lacks := func(variable string) bool { return !slices.Contains(environment, variable) }
		if !slices.ContainsFunc(variables, lacks) && (oldest == 0 || pid < oldest) {
			oldest = pid
		}
	}
	if err == nil && oldest == 0 {
		err = fmt.Errorf("no process has %v", variables)
	}
	return oldest, err
}

// childOf returns the program that nsenter or unshare has forked.
func childOf(parent *lab.Process) (int, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", parent.PID()))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}
