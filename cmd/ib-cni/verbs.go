package main

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// startPatience is how long ADD waits for an agent that is starting.
const startPatience = 3 * time.Second

func add(args *skel.CmdArgs) (err error) {
	config, err := api.ParseConfig(args.StdinData)
	if err != nil {
		return err
	}
	wishes, err := config.Wishes(args.Args)
	if err != nil {
		return err
	}
	result, err := previousResult(config)
	if err != nil {
		return err
	}
	namespace, err := openNamespace(args.Netns)
	if err != nil {
		return err
	}
	defer namespace.Close()

	var steps undo.Stack
	defer steps.UnwindOnError(&err)
	request := api.Request{Verb: api.Add, Key: keyOf(config, args), Network: &config.Network, Pod: wishes.Pod, MAC: wishes.MAC, Addresses: wishes.Addresses}
	// A repeated ADD fails, and its rollback must spare what the first one made.
	_, unknown := os.Stat(request.Key.ID().File(filepath.Dir(config.Socket), api.RecordSuffix))
	isNew := unknown != nil
	dns := config.DNS
	if config.Delegate != "" {
		ipam, err := findDelegate(config, args)
		if err != nil {
			return err
		}
		if isNew {
			steps.Push(func() error { return ipam.call(api.Del) })
		}
		lease, err := ipam.add()
		if err != nil {
			return err
		}
		request.Addresses, request.Routes = lease.Addresses, lease.Routes
		if dns.IsEmpty() {
			dns = lease.DNS
		}
	}
	response, err := api.Client{Socket: config.Socket, Patience: startPatience, Meanwhile: rehearse}.Call(request, namespace)
	// The agent may die between making the attachment and saying so.
	if err == nil || isNew && errors.Is(err, api.ErrAgentDown) {
		steps.Push(func() error { return api.Client{Socket: config.Socket}.Delete(request.Key) })
	}
	if err != nil {
		return err
	}
	if response.Attachment == nil {
		return api.Errorf(api.CodeProtocol, "ib-agent answered ADD with no attachment")
	}
	extend(result, response.Attachment, args.Netns, dns)
	return types.PrintResult(result, config.CNIVersion)
}

func del(args *skel.CmdArgs) error {
	config, err := api.ParseForRemoval(args.StdinData)
	if err != nil {
		return err
	}
	// The address goes back only once the link that has it is gone or doomed.
	if err := (api.Client{Socket: config.Socket}).Delete(keyOf(config, args)); err != nil {
		return err
	}
	err = forward(api.Del, config, args)
	if err != nil && neverAdded(err, args) {
		return nil
	}
	return err
}

// neverAdded reports whether a delegate's DEL failed for a reason that has failed
// ADD too. Passing that on would leave the pod terminating for ever.
func neverAdded(delegateErr error, args *skel.CmdArgs) bool {
	_, configErr := api.ParseConfig(args.StdinData)
	code := api.Typed(delegateErr, types.ErrInternal).Code
	return configErr != nil || code == types.ErrInvalidNetworkConfig || code == types.ErrIncompatibleCNIVersion
}

func check(args *skel.CmdArgs) error {
	config, err := api.ParseConfig(args.StdinData)
	if err != nil {
		return err
	}
	request := api.Request{Verb: api.Check, Key: keyOf(config, args)}
	if request.Addresses, err = listedAddresses(config, args); err != nil {
		return err
	}
	namespace, err := openNamespace(args.Netns)
	if err != nil {
		return err
	}
	defer namespace.Close()
	if _, err := (api.Client{Socket: config.Socket}).Call(request, namespace); err != nil {
		return err
	}
	if config.Delegate == "whereabouts" { // its CHECK always fails
		return nil
	}
	return forward(api.Check, config, args)
}

func status(args *skel.CmdArgs) error {
	config, err := api.ParseConfig(args.StdinData)
	if err != nil {
		return err
	}
	if _, err := (api.Client{Socket: config.Socket}).Call(api.Request{Verb: api.Status, Network: &config.Network}, nil); err != nil {
		return err
	}
	return forward(api.Status, config, args)
}

func collect(args *skel.CmdArgs) error {
	config, err := api.ParseForRemoval(args.StdinData)
	if err != nil {
		return err
	}
	keep, err := config.ValidAttachments()
	if err != nil {
		return err
	}
	_, err = api.Client{Socket: config.Socket}.Call(api.Request{Verb: api.GC, Key: api.Key{Network: config.Network.Name}, Keep: keep}, nil)
	return errors.Join(err, forward(api.GC, config, args))
}

func keyOf(config *api.Config, args *skel.CmdArgs) api.Key {
	return api.Key{Network: config.Network.Name, ContainerID: args.ContainerID, IfName: args.IfName}
}

// openNamespace opens the pod's namespace here, since the agent may live in a
// container where the path means nothing.
func openNamespace(path string) (*os.File, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, api.Errorf(types.ErrInvalidNetNS, "open CNI_NETNS %q: %v", path, err)
	}
	namespace := os.NewFile(uintptr(fd), path)
	if kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		namespace.Close()
		return nil, api.Errorf(types.ErrInvalidNetNS, "CNI_NETNS %q is not a network namespace", path)
	}
	return namespace, nil
}
