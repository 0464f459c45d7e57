package guest

import (
	"context"
	_ "embed" // for init.sh
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed init.sh
var initScript string

// modules are loaded at boot. The kernel loads any other when it needs it, more
// slowly, from the unpacked package.
var modules = []string{
	"virtio_pci", "9pnet_virtio", "9p",
	"crc32_generic", "rdma_rxe", "rdma_ucm", "ib_umad",
	"veth", "bridge", "tun", "vxlan", "nf_tables", "nft_meta_bridge", "sch_ingress", "cls_bpf",
}

// A kernel is an unpacked kernel package.
type kernel struct{ dir, release string }

func (k kernel) image() string { return filepath.Join(k.dir, "boot", "vmlinuz-"+k.release) }

func fetchKernel(ctx context.Context, checkout string) (kernel, error) {
	fetch := exec.CommandContext(ctx, filepath.Join(checkout, "scripts", "guest-kernel"))
	fetch.Stdout = os.Stderr
	if err := run(fetch); err != nil {
		return kernel{}, err
	}
	dir := filepath.Join(checkout, ".cache", "guest", "kernel")
	releases, err := os.ReadDir(filepath.Join(dir, "lib", "modules"))
	if err != nil || len(releases) != 1 {
		return kernel{}, fmt.Errorf("%s does not hold exactly one kernel: delete it", dir)
	}
	return kernel{dir: dir, release: releases[0].Name()}, nil
}

// packScript runs in the staging directory, with the kernel's directory and
// release and then the modules as arguments. Numbers keep the modules in order.
const packScript = `
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
mkdir bin modules
cp "$(command -v busybox)" bin/
n=100
modprobe --dirname "$1" --set-version "$2" --config /dev/null --show-depends --all "${@:3}" |
	sed -n 's/^insmod \(.*[^ ]\) *$/\1/p' | awk '!seen[$0]++' |
	while read -r file; do
		n=$((n + 1))
		xz --decompress --stdout --force "$file" >"modules/$n.ko"
	done
find . | cpio --quiet --create --format newc >../initramfs
`

func buildInitramfs(ctx context.Context, work string, kernel kernel, job Job) error {
	current, err := os.Getwd()
	if err != nil {
		return err
	}
	var visible []string
	for _, dir := range job.Visible {
		// A link would be followed outside the guest's future root.
		resolved, err := filepath.EvalSymlinks(dir)
		if err != nil {
			return err
		}
		visible = append(visible, resolved)
	}
	if current, err = filepath.EvalSymlinks(current); err != nil {
		return err
	}
	kernelDir, err := filepath.EvalSymlinks(kernel.dir)
	if err != nil {
		return err
	}
	environment := append([]string{"env", "-i", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/tmp", insideVariable + "=1"}, job.Env...)
	stage := filepath.Join(work, "stage")
	if err := os.Mkdir(stage, 0o755); err != nil {
		return err
	}
	for name, script := range map[string]string{
		"init":     initScript,
		"visible":  "set -- " + quote(append(visible, kernelDir)...),
		"modprobe": "#!/bin/sh\nexec /sbin/modprobe --config /dev/null --dirname " + quote(kernelDir) + ` "$@"`,
		"job":      "cd " + quote(current) + " && exec " + quote(slices.Concat(environment, []string{job.Path}, job.Args)...),
	} {
		if err := os.WriteFile(filepath.Join(stage, name), []byte(script+"\n"), 0o755); err != nil {
			return err
		}
	}
	pack := exec.CommandContext(ctx, "bash", append([]string{"-c", packScript, "pack", kernel.dir, kernel.release}, modules...)...)
	pack.Dir = stage
	return run(pack)
}

// quote makes each word one word to a shell, whatever it holds.
func quote(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return strings.Join(quoted, " ")
}
