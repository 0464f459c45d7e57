package cluster

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/ib-cni/ib-cni/test/lab"
)

// cgroupsVariable passes the cluster's cgroups, one per hierarchy, to the isolated process.
const cgroupsVariable = "IB_CNI_CLUSTER_CGROUPS"

// janitor removes cgroups once its input ends. Unlike all else that the cluster makes,
// they belong to no namespace, so something must outlive a test that is killed.
const janitor = `cat
for _ in $(seq 600); do
	left=
	for group; do
		[ ! -d "$group" ] || find "$group" -depth -type d -exec rmdir {} + || left=1
	done
	[ "$left" ] || exit 0
	sleep 0.2
done`

// Isolate is lab.Isolate for a program that starts a cluster.
func Isolate() {
	if os.Getenv(cgroupsVariable) == "" && os.Geteuid() == 0 {
		if err := makeCgroups(); err != nil {
			fmt.Fprintln(os.Stderr, "cluster:", err)
			os.Exit(1)
		}
	}
	lab.Isolate()
}

func makeCgroups() error {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	name := fmt.Sprint("ib-cni-cluster-", os.Getpid())
	var groups []string
	for line := range strings.Lines(string(membership)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		hierarchy, parent := strings.TrimPrefix(fields[1], "name="), fields[2]
		if line == string(membership) {
			parent = "" // in version 2, a cgroup that has processes passes no controller on
		} else if hierarchy == "" {
			hierarchy = "unified"
		}
		groups = append(groups, filepath.Join("/sys/fs/cgroup", hierarchy, parent, name))
	}

	// The write end is never closed, and no child inherits it: it ends with this process.
	var pipe [2]int
	if err := syscall.Pipe2(pipe[:], syscall.O_CLOEXEC); err != nil {
		return err
	}
	cmd := exec.Command("sh", append([]string{"-c", janitor, "janitor"}, groups...)...)
	cmd.Stdin, cmd.SysProcAttr = os.NewFile(uintptr(pipe[0]), "lifeline"), &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	err = script(`for group; do
		mkdir "$group"
		if [ -e "$group/cpuset.memory_migrate" ]; then # version 1 starts a cpuset empty
			for file in cpuset.cpus cpuset.mems; do cat "$group/../$file" >"$group/$file"; done
			echo 1 >"$group/cgroup.clone_children"
		elif [ -e "$group/cgroup.controllers" ]; then
			for controller in $(cat "$group/cgroup.controllers"); do echo "+$controller" >"$group/cgroup.subtree_control"; done
		fi
	done`, groups...)
	if err != nil {
		return err
	}
	return os.Setenv(cgroupsVariable, strings.Join(groups, "\n"))
}

// inCgroup has a command start in the cgroup of that name, below the cluster's.
func inCgroup(name string, cmd *exec.Cmd) *exec.Cmd {
	wrapped := exec.Command("bash", append([]string{"-ec", `while read -r group; do
			mkdir -p "$group/$1" && echo $$ >"$group/$1/cgroup.procs"
		done <<<"$0"
		exec "${@:2}"`, os.Getenv(cgroupsVariable), name}, cmd.Args...)...)
	wrapped.Env = cmd.Env
	return wrapped
}
