// Package guest runs a program of the host in a QEMU machine whose kernel has
// Soft-RoCE.
//
// The guest has no network card. It sees the host's files, read-only, under an
// empty /tmp and /run of its own, so programs built on the host run unchanged.
package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

const (
	insideVariable = "IB_CNI_GUEST"
	packages       = "qemu-system-x86 busybox-static cpio kmod xz-utils iproute2 ibverbs-providers"
)

// A Job is a program to run as root in a fresh guest, in the current directory.
type Job struct {
	Path string // absolute
	Args []string
	Env  []string // NAME=value; nothing is inherited
	// Visible names directories to show even if they are under /tmp or /run, as
	// the checkout and the program's own always are.
	Visible []string
	Output  io.Writer // standard output and standard error
}

// Inside reports whether this process runs in a guest.
func Inside() bool { return os.Getenv(insideVariable) != "" }

// Self returns the job that repeats this test binary, with its flags.
func Self() (Job, error) {
	path, err := os.Executable()
	// The go command wants this log on the host, to cache the result by.
	args := slices.DeleteFunc(slices.Clone(os.Args[1:]), func(arg string) bool { return strings.HasPrefix(arg, "-test.testlogfile=") })
	return Job{Path: path, Args: args, Output: os.Stdout}, err
}

// Run boots a guest, runs the job and returns its exit status. The first call in
// a checkout fetches the kernel.
func Run(ctx context.Context, job Job) (status int, err error) {
	checkout, err := findCheckout()
	if err != nil {
		return 0, err
	}
	kernel, err := fetchKernel(ctx, checkout)
	if err != nil {
		return 0, err
	}
	work, err := os.MkdirTemp("", "ib-cni-guest-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(work)
	job.Visible = slices.Concat([]string{checkout, filepath.Dir(job.Path)}, job.Visible)
	if err := buildInitramfs(ctx, work, kernel, job); err != nil {
		return 0, err
	}
	bootErr := boot(ctx, work, kernel, job.Output)
	console, _ := os.ReadFile(filepath.Join(work, "console")) // absent if QEMU did not start
	report := regexp.MustCompile(`job exited with (\d+);`).FindSubmatch(console)
	if bootErr != nil || report == nil {
		return 0, errors.Join(bootErr, fmt.Errorf("the guest stopped before its job did; its console said:\n%s", console))
	}
	return strconv.Atoi(string(report[1]))
}

func findCheckout() (string, error) {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
	}
	return "", errors.Join(err, errors.New("no go.mod above the current directory: run from within the checkout"))
}

func boot(ctx context.Context, work string, kernel kernel, output io.Writer) error {
	qemu := exec.CommandContext(ctx, "qemu-system-x86_64",
		// Emulation works everywhere, inside other virtual machines too. With a thread for
		// each CPU, one can run stale code while the kernel patches itself, and panic.
		"-accel", "tcg,thread=single",
		"-cpu", "max", // some modules refuse to load on the default
		"-smp", "2", "-m", "2G", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot",
		"-serial", "file:console", "-serial", "stdio",
		"-kernel", kernel.image(), "-initrd", "initramfs",
		"-append", "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check",
		"-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
	qemu.Dir, qemu.Stdout = work, output
	// The guest must not outlive us, and the signal follows the starting thread.
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return run(qemu)
}

// run runs a tool of the host, and puts its complaints in the error.
func run(command *exec.Cmd) error {
	var complaints strings.Builder
	command.Stderr = &complaints
	if err := command.Run(); err != nil {
		return fmt.Errorf("%s: %w (the guest needs the Debian packages %s)\n%s", command.Args[0], err, packages, &complaints)
	}
	return nil
}
