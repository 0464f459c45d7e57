package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	isolatedVariable = "IB_CNI_LAB_ISOLATED"
	// scratchDir is covered by a private file system, so it vanishes with the process.
	scratchDir = "/run"
	// hostNetworkPath pins the network namespace that the process was started in.
	hostNetworkPath = scratchDir + "/host-network"
)

// Isolate runs the program again as the first process of its own mount, network and
// PID namespaces, and returns only there. However that process ends, the kernel takes
// away all that it made or started. Call it first thing in main or TestMain.
func Isolate() {
	if isolated() {
		exitOn(furnish())
		return
	}
	err := runIsolated()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		os.Exit(exit.ExitCode())
	}
	exitOn(err)
	os.Exit(0)
}

func isolated() bool { return os.Getenv(isolatedVariable) != "" && os.Getpid() == 1 }

func exitOn(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

func runIsolated() error {
	if os.Geteuid() != 0 {
		return errors.New("making namespaces takes root: run this with sudo")
	}
	// The parent-death signal follows the thread that forked, not the process.
	runtime.LockOSThread()
	cmd := exec.Command("/proc/self/exe")
	cmd.Args = os.Args
	cmd.Env = append(os.Environ(), isolatedVariable+"=1")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	host, err := os.Open("/proc/self/ns/net")
	if err != nil {
		return err
	}
	defer host.Close()
	cmd.ExtraFiles = []*os.File{host}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:   unix.CLONE_NEWPID | unix.CLONE_NEWNET,
		Unshareflags: unix.CLONE_NEWNS, // which also makes every mount private
		Pdeathsig:    unix.SIGKILL,
	}
	return cmd.Run()
}

// furnish sets up the new namespaces from the inside.
func furnish() error {
	const hostNetwork = 3 // the first of ExtraFiles
	defer unix.Close(hostNetwork)
	if err := unix.Mount("proc", "/proc", "proc", 0, ""); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	if err := unix.Mount("lab", scratchDir, "tmpfs", 0, "mode=0755"); err != nil {
		return fmt.Errorf("mount a private %s: %w", scratchDir, err)
	}
	return errors.Join(
		// As on a real node, where pinned namespaces must outlive the agent.
		unix.Mount("", scratchDir, "", unix.MS_SHARED, ""),
		os.WriteFile(hostNetworkPath, nil, 0o600),
		unix.Mount(fmt.Sprint("/proc/self/fd/", hostNetwork), hostNetworkPath, "", unix.MS_BIND, ""),
		raiseLoopback(),
	)
}

func raiseLoopback() error {
	return netlink.LinkSetUp(&netlink.Device{Name: "lo"})
}
