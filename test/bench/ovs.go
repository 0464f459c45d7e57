package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/vishvananda/netlink"

	"github.com/ib-cni/ib-cni/test/lab"
)

// joinByOVS moves each node's links to Open vSwitch's user-space datapath. The nodes
// are joined by a plain link, because that datapath cannot keep TSO through a tunnel.
func joinByOVS(b *bed) error {
	if err := layCable(b.nodes[0], b.nodes[1], cableName, b.mtu); err != nil {
		return err
	}
	return b.onNodes(func(node *lab.Node, number int) error {
		s := vswitch{node: node, dir: filepath.Join(b.lab.Dir, fmt.Sprint("ovs", number))}
		if err := s.start(); err != nil {
			return err
		}
		return s.takeLinks()
	})
}

// A vswitch is one node's Open vSwitch, with all its files in dir.
type vswitch struct {
	node *lab.Node
	dir  string
}

func (s vswitch) command(program string, args ...string) *exec.Cmd {
	cmd := s.node.Command(program, args...)
	cmd.Env = os.Environ()
	for _, variable := range []string{"OVS_RUNDIR", "OVS_DBDIR", "OVS_LOGDIR", "OVS_SYSCONFDIR"} {
		cmd.Env = append(cmd.Env, variable+"="+s.dir)
	}
	return cmd
}

func (s vswitch) control(args ...string) error {
	timeout := fmt.Sprint("--timeout=", lab.Patience.Seconds())
	_, err := lab.Output(s.command("ovs-vsctl", append([]string{timeout, "-vsyslog:off"}, args...)...))
	return err
}

func (s vswitch) start() error {
	if err := os.Mkdir(s.dir, 0o700); err != nil {
		return err
	}
	if _, err := lab.Output(s.command("ovsdb-tool", "create")); err != nil {
		return err
	}
	database, err := s.node.Lab.Start("ovsdb-server", s.command("ovsdb-server", "-vsyslog:off", "--remote=punix:db.sock"))
	if err != nil {
		return err
	}
	err = database.Await(func() error {
		return s.control("--no-wait", "init", "--", "set", "Open_vSwitch", ".", "other_config:userspace-tso-enable=true")
	})
	if err != nil {
		return err
	}
	daemon, err := s.node.Lab.Start("ovs-vswitchd", s.command("ovs-vswitchd", "-vsyslog:off"))
	if err != nil {
		return err
	}
	return daemon.AwaitLog("TCP Segmentation Offloading support enabled")
}

func (s vswitch) takeLinks() error {
	args := []string{"add-br", "switch", "--", "set", "Bridge", "switch", "datapath_type=netdev"}
	err := s.node.Do(func() error {
		links, err := netlink.LinkList()
		for _, link := range links {
			if link.Type() == "veth" {
				args = append(args, "--", "add-port", "switch", link.Attrs().Name)
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	if err := runAll(s.node, []string{"ip", "link", "delete", "dev", bridgeName}); err != nil {
		return err
	}
	return s.control(args...)
}
