package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
)

// A delegate is an IPAM plugin. CNI's own package invoke would run it too, but it
// brings OpenTelemetry and net/http, whose start-up every call would pay for.
type delegate struct {
	path   string
	config []byte
}

// A lease is a delegate's result, which reads the same from version 0.3.0 on.
type lease struct {
	Addresses []api.Address `json:"ips"`
	Routes    []api.Route   `json:"routes"`
	DNS       types.DNS     `json:"dns"`
}

func findDelegate(config *api.Config, args *skel.CmdArgs) (delegate, error) {
	for _, dir := range filepath.SplitList(args.Path) {
		path, err := filepath.Abs(filepath.Join(dir, config.Delegate))
		if info, statErr := os.Stat(path); err == nil && statErr == nil && info.Mode().IsRegular() {
			return delegate{path, args.StdinData}, nil
		}
	}
	return delegate{}, api.Invalid("ipam", config.Delegate, "there is no such plugin in CNI_PATH (%s): install it there", args.Path)
}

// forward passes a verb on to the network's delegate, if it has one.
func forward(verb api.Verb, config *api.Config, args *skel.CmdArgs) error {
	if config.Delegate == "" {
		return nil
	}
	ipam, err := findDelegate(config, args)
	if err != nil {
		return err
	}
	return ipam.call(verb)
}

func (d delegate) add() (lease lease, err error) {
	output, err := d.run(api.Add)
	if err != nil {
		return lease, err
	}
	if err := json.Unmarshal(output, &lease); err != nil {
		return lease, api.Errorf(types.ErrDecodingFailure, "read the result of %s: %v", d.path, err)
	}
	if len(lease.Addresses) == 0 {
		return lease, api.Invalid("ipam", filepath.Base(d.path), `it gave no address: configure one, or write "ipam": {} for none`)
	}
	for _, address := range lease.Addresses {
		if !address.Prefix.IsValid() {
			return lease, api.Errorf(types.ErrDecodingFailure, `the result of %s has an entry without "address"`, d.path)
		}
	}
	return lease, nil
}

func (d delegate) call(verb api.Verb) error {
	_, err := d.run(verb)
	return err
}

func (d delegate) run(verb api.Verb) ([]byte, error) {
	command := exec.Command(d.path)
	command.Env = append(os.Environ(), "CNI_COMMAND="+string(verb))
	command.Stdin, command.Stderr = bytes.NewReader(d.config), os.Stderr
	// An orphan could take an address after the DEL that follows our death.
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := command.Output()
	if err == nil {
		return output, nil
	}
	if refusal := new(types.Error); json.Unmarshal(output, refusal) == nil && refusal.Code != 0 {
		err = refusal
	}
	return nil, fmt.Errorf("%s of the IPAM plugin %s: %w", verb, filepath.Base(d.path), err)
}
