package cluster

import (
	_ "embed"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/test/lab"
)

//go:embed init.sh
var initScript string

// ContainerdSocket is where each node's runtime listens.
const ContainerdSocket = "unix:///run/containerd/containerd.sock"

// A Node is a host with its own processes, files and network.
type Node struct {
	// Namespace is the host's network.
	*lab.Namespace
	IPv4, IPv6 netip.Addr
	PodCIDRs   []netip.Prefix

	cluster *Cluster
	host    *lab.Process
	kubelet *lab.Process
	initPID string
}

func newNode(c *Cluster, number int) *Node {
	return &Node{
		Namespace: &lab.Namespace{Name: fmt.Sprint("node", number)}, cluster: c,
		IPv4: netip.MustParseAddr(fmt.Sprint("172.30.0.", 10+number)), IPv6: netip.MustParseAddr(fmt.Sprint("fd30::", 10+number)),
	}
}

// File returns where the test finds one of the node's files.
func (n *Node) File(path string) string { return filepath.Join("/proc", n.initPID, "root", path) }

// NetworksOf is the node's directory of CNI configs for one of Config.Handlers.
func (n *Node) NetworksOf(handler string) string { return n.File(handlerDir(handler)) }

func handlerDir(handler string) string { return "/etc/cni/" + handler + ".d" }

// Enter prepares a program to run on the node.
func (n *Node) Enter(program string, args ...string) *exec.Cmd {
	cmd := exec.Command("nsenter", append([]string{"--target=" + n.initPID, "--net", "--mount", "--uts", "--ipc", "--pid", "--cgroup", "--", program}, args...)...)
	cmd.Env = n.cluster.environment()
	return cmd
}

// PowerOff ends all of the node at once.
func (n *Node) PowerOff() error { return n.host.Kill() }

// WithoutKubelet calls f while the kubelet is frozen.
func (n *Node) WithoutKubelet(f func() error) error {
	pid, err := childOf(n.kubelet)
	if err != nil {
		return err
	}
	if err := unix.Kill(pid, unix.SIGSTOP); err != nil {
		return err
	}
	// nsenter stops when its child does.
	return errors.Join(f(), unix.Kill(pid, unix.SIGCONT), n.kubelet.Signal(unix.SIGCONT))
}

// InstallPlugins copies reference plugins to the node.
func (n *Node) InstallPlugins(names ...string) error {
	args := append([]string{n.cluster.PluginPath()[1], n.File("/opt/cni/bin")}, names...)
	return script(`cd "$1" && cp "${@:3}" "$2"`, args...)
}

func (n *Node) daemon(program string, args ...string) (*lab.Process, error) {
	group := n.Name
	if _, err := os.Stat(n.File("/sys/fs/cgroup/daemons")); err == nil {
		group += "/daemons"
	}
	return n.cluster.Start(program+" on "+n.Name, inCgroup(group, n.Enter(program, args...)))
}

// boot brings the node as far as it can get without the API server.
func (n *Node) boot() (err error) {
	c := n.cluster
	unshare := exec.Command("unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--cgroup", "--fork", "--kill-child", "--mount-proc",
		"bash", "-c", initScript, "init", n.Name, c.path(n.Name), c.Dir, c.FabricDir)
	unshare.Env = c.environment()
	if n.host, err = c.Start(n.Name, inCgroup(n.Name, unshare)); err != nil {
		return err
	}
	if err := n.host.AwaitLog("node is up"); err != nil {
		return err
	}
	child, err := childOf(n.host)
	if err != nil {
		return err
	}
	n.initPID = fmt.Sprint(child)
	n.Path = filepath.Join("/proc", n.initPID, "ns/net")
	// With no default route, the Services' ranges need their own.
	err = script(`ip link add "$1" master "$2" up type veth peer name eth0 netns "$3"
		nsenter --target="$3" --net sh -ec "ip link set eth0 up
			ip address add $4/24 dev eth0; ip address add $5/64 dev eth0 nodad
			ip route add $6 dev eth0; ip route add $7 dev eth0"`,
		n.Name, hostBridge, n.initPID, n.IPv4.String(), n.IPv6.String(), serviceIPv4, serviceIPv6)
	if err = errors.Join(err, n.InstallPlugins("loopback", "portmap")); err != nil {
		return err
	}
	return n.startContainerd()
}

func (n *Node) startContainerd() error {
	config := fmt.Appendf(nil, `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
restrict_oom_score_adj = true
disable_apparmor = true # it would load a profile into the machine's kernel
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
conf_dir = "/etc/cni/net.d"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
`, pause)
	for _, handler := range n.cluster.config.Handlers {
		config = fmt.Appendf(config, `[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.%s]
runtime_type = "io.containerd.runc.v2"
cni_conf_dir = %q
cni_max_conf_num = 8
`, handler, handlerDir(handler))
	}
	if err := os.WriteFile(n.File("/etc/containerd.toml"), config, 0o600); err != nil {
		return err
	}
	containerd, err := n.daemon("containerd", "--config=/etc/containerd.toml")
	if err != nil {
		return err
	}
	if err := containerd.AwaitLog("containerd successfully booted"); err != nil {
		return err
	}
	for _, path := range append([]string{n.cluster.path("busybox.tar")}, n.cluster.config.Images...) {
		if err := n.importImage(path); err != nil {
			return err
		}
	}
	return nil
}

func (n *Node) importImage(path string) error {
	archive, err := os.Open(path)
	if err != nil {
		return err
	}
	defer archive.Close()
	cmd := n.Enter("ctr", "--namespace=k8s.io", "images", "import", "-")
	cmd.Stdin = archive
	_, err = lab.Output(cmd)
	return err
}

func (n *Node) join() error {
	err := os.WriteFile(n.File("/etc/kubelet.yaml"), []byte(`apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: `+ContainerdSocket+`
cgroupDriver: cgroupfs
failSwapOn: false
oomScoreAdj: 0
nodeStatusUpdateFrequency: 2s
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: "0%", imagefs.available: "0%"}
`), 0o600)
	if err != nil {
		return err
	}
	addresses := fmt.Sprint(n.IPv4, ",", n.IPv6)
	if n.kubelet, err = n.daemon("kubelet", "--config=/etc/kubelet.yaml", "--kubeconfig="+n.cluster.kubeconfig(n.Name), "--node-ip="+addresses); err != nil {
		return err
	}
	// The size of the connection table is machine-wide.
	_, err = n.daemon("kube-proxy", "--kubeconfig="+n.cluster.kubeconfig(admin), "--cluster-cidr="+podCIDRs, "--conntrack-max-per-core=0", "--oom-score-adj=0")
	return err
}

func (n *Node) learnPodCIDRs() error {
	return Eventually(func() error {
		text, err := n.cluster.Kubectl("get", "node", n.Name, "--output=jsonpath={.spec.podCIDRs[*]}")
		if err != nil || text == "" {
			return errors.Join(fmt.Errorf("%s has no pod CIDRs", n.Name), err)
		}
		for field := range strings.FieldsSeq(text) {
			n.PodCIDRs = append(n.PodCIDRs, netip.MustParsePrefix(field))
		}
		return nil
	})
}
