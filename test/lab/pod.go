package lab

import (
	"context"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/libcni"
	current "github.com/containernetworking/cni/pkg/types/100"
)

// A Pod is a namespace on a node.
type Pod struct {
	*Namespace
	Node *Node
	// Attachments are those added and not deleted, in order.
	Attachments []*Attachment
}

// An Attachment is one interface of a pod.
type Attachment struct {
	Network *libcni.NetworkConfigList
	// Runtime may be given arguments and capabilities before Add.
	Runtime *libcni.RuntimeConf
	// Result is that of the last Add, in the newest version.
	Result *current.Result

	pod *Pod
}

// NewPod makes a pod with no network.
func (n *Node) NewPod(name string) (*Pod, error) {
	namespace, err := n.Lab.NewNamespace(name)
	if err != nil {
		return nil, err
	}
	return &Pod{Namespace: namespace, Node: n}, nil
}

// AddPod makes a pod and attaches its eth0 to the network with that JSON config.
func (n *Node) AddPod(name, config string) (*Pod, error) {
	p, err := n.NewPod(name)
	if err != nil {
		return nil, err
	}
	_, err = p.Attach("eth0", config)
	return p, err
}

// Attach is Prepare followed by Add.
func (p *Pod) Attach(ifname, config string) (*Attachment, error) {
	a, err := p.Prepare(ifname, config)
	if err != nil {
		return nil, err
	}
	return a, a.Add()
}

// Prepare describes an attachment without calling any plugin.
func (p *Pod) Prepare(ifname, config string) (*Attachment, error) {
	network, err := p.Node.Network(config)
	if err != nil {
		return nil, err
	}
	runtime := &libcni.RuntimeConf{
		ContainerID: filepath.Base(p.Path),
		NetNS:       p.Path,
		IfName:      ifname,
		Args:        [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", "lab"}, {"K8S_POD_NAME", p.Name}},
	}
	return &Attachment{Network: network, Runtime: runtime, pod: p}, nil
}

// Delete runs DEL for every attachment and removes the namespace.
func (p *Pod) Delete() error {
	for _, a := range slices.Clone(p.Attachments) {
		if err := a.Del(); err != nil {
			return err
		}
	}
	return p.Remove()
}

// IPv4 returns the pod's first IPv4 address, or the zero Addr.
func (p *Pod) IPv4() netip.Addr { return p.firstAddr(netip.Addr.Is4) }

// IPv6 returns the pod's first IPv6 address, or the zero Addr.
func (p *Pod) IPv6() netip.Addr { return p.firstAddr(netip.Addr.Is6) }

func (p *Pod) firstAddr(wanted func(netip.Addr) bool) netip.Addr {
	for _, a := range p.Attachments {
		for _, addr := range a.Addrs() {
			if wanted(addr) {
				return addr
			}
		}
	}
	return netip.Addr{}
}

// Addrs returns the addresses in the result.
func (a *Attachment) Addrs() (addrs []netip.Addr) {
	for _, ip := range a.Result.IPs {
		addr, _ := netip.AddrFromSlice(ip.Address.IP)
		addrs = append(addrs, addr.Unmap())
	}
	return addrs
}

// Add runs ADD.
func (a *Attachment) Add() error {
	return a.call("ADD", func(ctx context.Context, cni *libcni.CNIConfig) error {
		result, err := cni.AddNetworkList(ctx, a.Network, a.Runtime)
		if err != nil {
			return err
		}
		if a.Result, err = current.GetResult(result); err != nil {
			return err
		}
		a.pod.Attachments = append(a.pod.Attachments, a)
		return nil
	})
}

// Check runs CHECK.
func (a *Attachment) Check() error {
	return a.call("CHECK", func(ctx context.Context, cni *libcni.CNIConfig) error {
		return cni.CheckNetworkList(ctx, a.Network, a.Runtime)
	})
}

// Del runs DEL.
func (a *Attachment) Del() error {
	return a.call("DEL", func(ctx context.Context, cni *libcni.CNIConfig) error {
		if err := cni.DelNetworkList(ctx, a.Network, a.Runtime); err != nil {
			return err
		}
		a.pod.Attachments = slices.DeleteFunc(a.pod.Attachments, func(b *Attachment) bool { return a == b })
		return nil
	})
}

func (a *Attachment) call(verb string, f func(context.Context, *libcni.CNIConfig) error) error {
	if err := a.pod.Node.CNI(f); err != nil {
		return fmt.Errorf("%s %s of %s: %w", verb, a.Runtime.IfName, a.pod.Name, err)
	}
	return nil
}
