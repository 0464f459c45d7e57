//go:build system

package cni

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

var versions = []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}

// addressings returns a config for each source of addresses, in scene.Network's subnets.
func addressings(node *lab.Node) map[string]string {
	return map[string]string{
		"built-in":   scene.Network(node, red),
		"host-local": scene.Config("leased", red, hostLocal(node, "host-local")),
		"static":     scene.Config("fixed", red, `"ipam": {"type": "static", "addresses": [{"address": "10.60.9.9/16"}, {"address": "fd60::9:9/64"}]}`),
	}
}

func TestEveryVersionThroughLibcni(t *testing.T) {
	t.Parallel()
	node, other := scene.TwoNodes(t, scene.Partitions)
	peer := scene.Pod(t, other, "peer", red)
	must(t, node.CNI(func(ctx context.Context, cni *libcni.CNIConfig) error {
		info, err := cni.GetVersionInfo(ctx, "ib-cni")
		if err == nil && !slices.Equal(info.SupportedVersions(), versions) {
			t.Errorf("VERSION lists %v", info.SupportedVersions())
		}
		return err
	}))
	for _, version := range versions {
		for name, config := range addressings(node) {
			t.Run(version+"/"+name, func(t *testing.T) {
				pod, eth0 := prepare(t, node, inVersion(version, config))
				must(t, eth0.Add())
				must(t, node.CNI(func(_ context.Context, cni *libcni.CNIConfig) error {
					result, err := cni.GetNetworkListCachedResult(eth0.Network, eth0.Runtime)
					if err == nil && result.Version() != version {
						t.Errorf("the result is of version %s", result.Version())
					}
					return err
				}))
				link := eth0.Result.Interfaces[0]
				if link.Name != "eth0" || link.Sandbox != pod.Path || len(eth0.Result.IPs) != 2 {
					t.Fatalf("the result is %+v, with %+v", eth0.Result, link)
				}
				wantText(t, scene.IP(t, pod.Namespace, "addr show eth0"), link.Mac, eth0.Result.IPs[0].Address.String(), eth0.Result.IPs[1].Address.String())
				if name == "host-local" {
					wantText(t, scene.IP(t, pod.Namespace, "route"), "10.70.0.0/16 via 10.60.0.1")
				}
				if version >= "0.4.0" {
					must(t, eth0.Check())
				}
				reach(t, pod.Namespace, peer)
				must(t, status(node, eth0.Network))
				must(t, eth0.Del())
				must(t, eth0.Del())
				if left, err := links(pod.Namespace); err != nil || len(left) > 0 {
					t.Errorf("DEL left %v, %v", left, err)
				}
			})
		}
	}
	awaitBare(t, node)
}

func TestEveryVersionThroughCnitool(t *testing.T) {
	t.Parallel()
	node, other := scene.TwoNodes(t, scene.Partitions)
	peer := scene.Pod(t, other, "peer", red)
	for _, version := range versions {
		for name, config := range addressings(node) {
			t.Run(version+"/"+name, func(t *testing.T) {
				pod, eth0 := prepare(t, node, inVersion(version, config))
				dir := t.TempDir()
				must(t, os.WriteFile(filepath.Join(dir, "net.conf"), eth0.Network.Plugins[0].Bytes, 0o600))
				cnitool := func(verb string) string {
					cmd := node.Command(filepath.Join(node.Lab.PluginPath()[1], "cnitool"), verb, eth0.Network.Name, pod.Path)
					cmd.Env = append(cmd.Environ(), "NETCONFPATH="+dir, "CNI_PATH="+strings.Join(node.Lab.PluginPath(), ":"))
					text, err := lab.Output(cmd)
					must(t, err)
					return text
				}
				wantText(t, cnitool("add"), `"cniVersion": "`+version, "10.60.", "fd60::")
				reach(t, pod.Namespace, peer)
				if version >= "0.4.0" {
					cnitool("check")
				}
				cnitool("status")
				cnitool("del")
				if version == "1.1.0" {
					must(t, newCall(pod, api.Add, config).run()) // behind the back of cnitool's cache
					cnitool("gc")
				}
				if pods := scene.Report(t, node).Pods; len(pods) > 0 {
					t.Errorf("the agent still has %+v", pods)
				}
				must(t, newCall(pod, api.Del, config).run()) // host-local has no GC
			})
		}
	}
	awaitBare(t, node)
}

func TestVerbsThatAVersionLacks(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	config := scene.Network(node, red)
	pod, _ := prepare(t, node, config)
	for _, c := range []struct {
		verb    api.Verb
		version string
	}{{api.Add, "0.2.0"}, {api.Add, "2.0.0"}, {api.Check, "0.3.1"}, {api.GC, "1.0.0"}, {api.Status, "1.0.0"}} {
		wantCode(t, newCall(pod, c.verb, inVersion(c.version, config)).run(), types.ErrIncompatibleCNIVersion)
	}
}

func TestTheFirstDatagramArrives(t *testing.T) {
	t.Parallel()
	node, other := scene.TwoNodes(t, scene.Partitions)
	peer := scene.Pod(t, other, "peer", red)
	for _, address := range scene.Addrs(peer) {
		listener, err := peer.ListenUDP(netip.AddrPortFrom(address, 0))
		must(t, err)
		defer listener.Close()
		conn, err := scene.Pod(t, node, "new", red).Dial(t.Context(), "udp", listener.LocalAddr().String())
		must(t, err)
		defer conn.Close()
		_, err = conn.Write([]byte("once"))
		must(t, err)
		must(t, listener.SetReadDeadline(time.Now().Add(lab.Patience)))
		_, from, err := listener.ReadFrom(make([]byte, 8))
		must(t, err)
		wantText(t, from.String(), address.String()[:5]) // and not a link-local stand-in
	}
}

func TestDelWithoutANamespace(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	file := filepath.Join(t.TempDir(), "plain")
	must(t, os.WriteFile(file, nil, 0o600))
	var pods []*lab.Pod
	for _, config := range addressings(node) {
		for _, path := range []string{"", file + "-missing", file} {
			pod := scene.PodWith(t, node, "pod", config)
			for range 2 {
				must(t, newCall(pod, api.Del, config, "CNI_NETNS="+path).run())
			}
			pods = append(pods, pod)
		}
	}
	awaitBare(t, node, pods...)
}

func TestCheckFindsFaults(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	for damage, want := range map[string]string{
		"-4 addr flush eth0":     "lacks address",
		"route del 10.70.0.0/16": "lacks its route",
		"link set eth0 down":     "is down",
	} {
		pod := scene.Pod(t, node, "pod", red, `"routes": [{"dst": "10.70.0.0/16"}]`)
		scene.IP(t, pod.Namespace, "%s", damage)
		wantCode(t, pod.Attachments[0].Check(), api.CodeBroken, want)
	}
	pod := scene.Pod(t, node, "pod", red)
	scene.IP(t, pod.Namespace, "link del eth0")
	holds(t, "CHECK knows no such container", func() bool {
		err := pod.Attachments[0].Check()
		return err != nil && api.Typed(err, 0).Code == types.ErrUnknownContainer
	})
}

func TestStatusAndCheckFollowTheNode(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	config := inVersion("1.1.0", scene.Config("pair", red, `"ranges": ["10.60.0.0/30"]`))
	eth0 := scene.PodWith(t, node, "first", config).Attachments[0]
	must(t, status(node, eth0.Network))

	last := scene.PodWith(t, node, "last", config)
	wantCode(t, status(node, eth0.Network), types.ErrPluginNotAvailable, "no free address", "10.60.0.0/30")
	wantCode(t, newCall(last, api.Add, config, "CNI_IFNAME=net1").run(), api.CodeExhausted, "10.60.0.0/30")
	must(t, last.Delete())
	must(t, status(node, eth0.Network))
	wantCode(t, newCall(last, api.Status, strings.Replace(config, red.String(), "0x8099", 1)).run(), types.ErrPluginNotAvailable, "0x8099")

	must(t, node.SetLink(false))
	holds(t, "STATUS fails", func() bool { return status(node, eth0.Network) != nil })
	wantCode(t, status(node, eth0.Network), types.ErrLimitedConnectivity)
	wantCode(t, eth0.Check(), api.CodeBroken)
	must(t, node.SetLink(true))
	holds(t, "STATUS and CHECK pass", func() bool { return status(node, eth0.Network) == nil && eth0.Check() == nil })

	must(t, node.Agent.Kill())
	wantCode(t, status(node, eth0.Network), types.ErrLimitedConnectivity, "not running")
	wantCode(t, eth0.Check(), types.ErrTryAgainLater, "not running")
}

func TestGCSparesTheListedAndOtherNetworks(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	config := inVersion("1.1.0", scene.Network(node, red))
	kept, bystander := scene.PodWith(t, node, "kept", config), scene.Pod(t, node, "bystander", blue)
	eth0 := kept.Attachments[0]
	valid := []types.GCAttachment{{ContainerID: eth0.Runtime.ContainerID, IfName: "eth0"}}
	list, err := json.Marshal(valid)
	must(t, err)
	for name, collect := range map[string]func() error{
		"libcni": func() error {
			return node.CNI(func(ctx context.Context, cni *libcni.CNIConfig) error {
				return cni.GCNetworkList(ctx, eth0.Network, &libcni.GCArgs{ValidAttachments: valid})
			})
		},
		"the older key": func() error {
			gc := newCall(kept, api.GC, inVersion("1.1.0", scene.Network(node, red, `"cni.dev/attachments": `+string(list))))
			if err := gc.run(); err != nil || gc.output.Len() > 0 {
				return fmt.Errorf("GC printed %s", &gc.output)
			}
			return nil
		},
	} {
		must(t, newCall(kept, api.Add, config, "CNI_IFNAME=stale").run())
		must(t, collect())
		if left, err := links(kept.Namespace); err != nil || !slices.Equal(left, []string{"eth0"}) {
			t.Errorf("with %s, GC left %v, %v", name, left, err)
		}
		must(t, eth0.Check())
		must(t, bystander.Attachments[0].Check())
	}
}
