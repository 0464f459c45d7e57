//go:build system

package cni

import (
	"fmt"
	"testing"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

func TestAddressAndMACWishes(t *testing.T) {
	t.Parallel()
	node, other := scene.TwoNodes(t, scene.Partitions)
	peer := scene.Pod(t, other, "peer", red)
	const (
		mac          = "02:11:22:33:44:55"
		capabilities = `"capabilities": {"ips": true, "mac": true, "deviceID": true, "infinibandGUID": true}`
		args         = `"args": {"cni": {"ips": ["10.60.7.7", "fd60::7:7"], "mac": "` + mac + `"}}`
	)
	byCapability := map[string]any{"ips": []string{"10.60.7.7/16", "fd60::7:7/64"}, "mac": mac, "deviceID": "0000:3b:00.2"}
	for name, c := range map[string]struct {
		config       string
		capabilities map[string]any
		args         [][2]string
	}{
		"capabilities":            {config: scene.Network(node, red, capabilities), capabilities: byCapability},
		"capabilities, static":    {config: scene.Config("fixed", red, capabilities, `"ipam": {"type": "static"}`), capabilities: byCapability},
		"capabilities, no IPAM":   {config: scene.Config("bare", red, capabilities, `"ipam": {}`), capabilities: byCapability},
		"capabilities, then args": {config: scene.Network(node, red, capabilities, wish("10.60.8.8")), capabilities: byCapability},
		"args, then CNI_ARGS":     {config: scene.Network(node, red, args), args: [][2]string{{"IP", "10.60.8.8"}}},
		"CNI_ARGS":                {config: scene.Network(node, red), args: [][2]string{{"IP", "10.60.7.7,fd60::7:7"}, {"MAC", mac}}},
	} {
		t.Run(name, func(t *testing.T) {
			pod, eth0 := prepare(t, node, c.config)
			eth0.Runtime.CapabilityArgs, eth0.Runtime.Args = c.capabilities, append(eth0.Runtime.Args, c.args...)
			must(t, eth0.Add())
			wantText(t, scene.IP(t, pod.Namespace, "addr show eth0"), "10.60.7.7/16", "fd60::7:7/64", mac)
			wantText(t, fmt.Sprint(eth0.Addrs(), eth0.Result.Interfaces[0].Mac), "[10.60.7.7 fd60::7:7]", mac)
			reach(t, peer.Namespace, pod)
			must(t, eth0.Check())
			must(t, eth0.Del())
		})
	}
	_, eth0 := prepare(t, node, scene.Network(node, red, capabilities))
	eth0.Runtime.CapabilityArgs = map[string]any{"infinibandGUID": "c2:11:22:33:44:55:66:77"}
	wantCode(t, eth0.Add(), types.ErrUnsupportedField, "infinibandGUID")
}

func TestSeveralInterfaces(t *testing.T) {
	t.Parallel()
	node, other := scene.TwoNodes(t, scene.Partitions)
	onBlue := func(subnet, share int) string {
		return scene.Config(fmt.Sprint("blue", subnet), blue, fmt.Sprintf(`"subnets": ["10.%[1]d.0.0/16"], "ranges": ["10.%[1]d.%[2]d.0/24"]`, subnet, share))
	}
	pod, peers := scene.Pod(t, node, "pod", red), []*lab.Pod{scene.Pod(t, other, "peer", red)}
	for _, subnet := range []int{61, 62} {
		_, err := pod.Attach(fmt.Sprint("net", subnet), onBlue(subnet, 1))
		must(t, err)
		peers = append(peers, scene.PodWith(t, other, "peer", onBlue(subnet, 2)))
	}
	for i, peer := range peers {
		must(t, peer.Ping(scene.Patient(t), pod.Attachments[i].Addrs()[0], 56))
		must(t, pod.Attachments[i].Check())
	}

	// Neither a second ADD nor the DEL after a refused one may harm the first.
	wantCode(t, newCall(pod, api.Add, scene.Network(node, red)).run(), api.CodeInterfaceExists, "eth0")
	wantCode(t, newCall(pod, api.Add, onBlue(61, 1)).run(), api.CodeInterfaceExists, "eth0")
	must(t, newCall(pod, api.Del, onBlue(61, 1)).run())
	must(t, pod.Attachments[1].Del())
	for _, attachment := range pod.Attachments {
		must(t, attachment.Check())
	}
	reach(t, pod.Namespace, peers[0])
	reach(t, pod.Namespace, peers[2])
}

func TestOddNamesStayText(t *testing.T) {
	t.Parallel()
	node := oneNode(t)
	const podName = "../$(id) \"ü\"\n\x1b[2J%s"
	for _, keys := range [][]string{nil, {routed}} {
		config := scene.Config("A_b.-..9", red, append(keys, `"ranges": ["10.60.0.0/24", "fd60::/112"]`)...)
		peer := scene.PodWith(t, node, "peer", config)
		for _, ifname := range []string{"-x", "a.b.c", "$(id);`x`", `"'\*{}`, "ü-é", "15-characters-x", "bridge", "7"} {
			pod, err := node.NewPod(podName)
			must(t, err)
			attachment, err := pod.Attach(ifname, config)
			must(t, err)
			reach(t, peer.Namespace, pod)
			must(t, attachment.Check())
			if got := scene.Report(t, node).Pods[0]; got.Name != podName || got.IfName != ifname || got.Network != "A_b.-..9" {
				t.Errorf("status shows %+v", got)
			}
			table, err := lab.Output(node.AgentCommand("status"))
			must(t, err)
			wantText(t, table, `\n\x1b[2J%s`)
			must(t, pod.Delete())
		}
		wantCode(t, newCall(peer, api.Add, config, "CNI_IFNAME=eth%d").run(), types.ErrInvalidNetworkConfig, "eth%d")
		for _, variable := range []string{"CNI_IFNAME=a/b", "CNI_IFNAME=..", "CNI_IFNAME=16-characters-xx", "CNI_CONTAINERID=../x"} {
			wantCode(t, newCall(peer, api.Add, config, variable).run(), types.ErrInvalidEnvironmentVariables)
		}
		wantCode(t, newCall(peer, api.Add, scene.Config("../x", red, `"ipam": {}`)).run(), types.ErrInvalidNetworkConfig, "name")
		must(t, peer.Delete())
	}
	wantText(t, node.Agent.Log(), `\n\x1b[2J%s`)
	awaitBare(t, node)
}
