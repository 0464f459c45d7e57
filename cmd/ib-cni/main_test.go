package main

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"

	"github.com/ib-cni/ib-cni/pkg/api"
)

// TestMain lets the test binary serve as the plugin.
func TestMain(m *testing.M) {
	if os.Getenv("CNI_COMMAND") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

const (
	ownNamespace = "/proc/self/ns/net"
	delegated    = `"ipam":{"type":"fake"}`
	builtIn      = `"ranges":["10.0.0.0/24"]`
	fakeIPAM     = `#!/bin/sh
echo $CNI_COMMAND >>"$0.log"
if [ $CNI_COMMAND = ADD ]; then
	echo '{"ips":[{"version":"4","address":"10.1.0.5/16","gateway":"10.1.0.1"}],"routes":[{"dst":"0.0.0.0/0"}],"dns":{"domain":"example"}}'
fi
`
)

// A node is a directory with an IPAM plugin and, after serve, an agent's socket.
type node struct {
	*testing.T
	dir string
}

func newNode(t *testing.T) node {
	dir, err := os.MkdirTemp("", "cni") // t.TempDir is too long for a socket
	n := node{t, dir}
	n.must(err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	n.must(os.WriteFile(filepath.Join(dir, "fake"), []byte(fakeIPAM), 0o700))
	return n
}

func (n node) must(err error) {
	n.Helper()
	if err != nil {
		n.Fatal(err)
	}
}

// serve answers every request with refusal, or else grants it as asked.
func (n node) serve(refusal *types.Error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(n.dir, api.SocketName)})
	n.must(err)
	done := make(chan struct{})
	n.Cleanup(func() { listener.Close(); <-done })
	go func() {
		defer close(done)
		for conn, err := listener.AcceptUnix(); err == nil; conn, err = listener.AcceptUnix() {
			request, namespace, err := api.ReadRequest(conn)
			if err == nil {
				if (namespace != nil) != (request.Verb == api.Add || request.Verb == api.Check) {
					n.Errorf("%s came with the namespace %v", request.Verb, namespace)
				}
				made := api.Attachment{Interface: api.Interface{Name: request.Key.IfName}, Addresses: request.Addresses, Routes: request.Routes}
				err = api.WriteResponse(conn, api.Response{Error: refusal, Attachment: &made})
			}
			if err != nil {
				n.Error(err)
			}
			namespace.Close()
			conn.Close()
		}
	}()
}

// run returns the plugin's output, and its error code or zero.
func (n node) run(verb api.Verb, version, namespace, keys string) (output []byte, code uint) {
	command := exec.Command(os.Args[0])
	command.Env = []string{
		"CNI_COMMAND=" + string(verb), "CNI_CONTAINERID=c", "CNI_IFNAME=net1", "CNI_NETNS=" + namespace, "CNI_PATH=" + n.dir,
		"CNI_NETNS_OVERRIDE=1", "GORACE=atexit_sleep_ms=0",
	}
	command.Stdin = strings.NewReader(fmt.Sprintf(`{"cniVersion":%q,"name":"net","type":"ib-cni","pkey":"0x10","socket":%q,%s}`,
		version, filepath.Join(n.dir, api.SocketName), keys))
	output, err := command.Output()
	var refusal types.Error
	if err != nil {
		n.must(json.Unmarshal(output, &refusal))
	}
	return output, refusal.Code
}

func (n node) want(want uint, verb api.Verb, namespace, keys string) {
	n.Helper()
	if output, code := n.run(verb, "1.1.0", namespace, keys); code != want || code == 0 && len(output) > 0 {
		n.Errorf("%s with %s gave %s, want code %d", verb, keys, output, want)
	}
}

func (n node) wantDelegated(verbs string) {
	n.Helper()
	log, _ := os.ReadFile(filepath.Join(n.dir, "fake.log"))
	if got := strings.Join(strings.Fields(string(log)), " "); got != verbs {
		n.Errorf("the IPAM plugin got %q, want %q", got, verbs)
	}
}

func TestAddExtendsTheChainInEveryVersion(t *testing.T) {
	n := newNode(t)
	n.serve(nil)
	for _, version := range []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"} {
		const previous = `,"prevResult":{"interfaces":[{"name":"eth0","sandbox":"x"}],"ips":[{"version":"4","address":"192.0.2.1/24","interface":0}]}`
		output, _ := n.run(api.Add, version, ownNamespace, delegated+previous)
		versioned, err := create.Create(version, output)
		n.must(err)
		result, err := current.GetResult(versioned)
		n.must(err)
		ip := result.IPs[1]
		got := fmt.Sprintln(versioned.Version(), result.Interfaces[*ip.Interface].Name, &ip.Address, ip.Gateway, &result.Routes[0].Dst, result.DNS.Domain)
		if want := version + " net1 10.1.0.5/16 10.1.0.1 0.0.0.0/0 example\n"; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestVerbsReachTheDelegate(t *testing.T) {
	n := newNode(t)
	n.serve(nil)
	result, _ := n.run(api.Add, "1.1.0", ownNamespace, delegated)
	n.want(0, api.Check, ownNamespace, delegated+`,"prevResult":`+string(result))
	n.want(types.ErrInvalidNetworkConfig, api.Check, ownNamespace, delegated)
	n.want(0, api.Status, "", delegated)
	n.want(0, api.GC, "", delegated)
	n.want(0, api.Del, "", delegated)
	n.wantDelegated("ADD CHECK STATUS GC DEL")
}

func TestARefusedAddGivesTheAddressBack(t *testing.T) {
	n := newNode(t)
	n.serve(types.NewError(api.CodeAddressInUse, "in use", ""))
	n.want(api.CodeAddressInUse, api.Add, ownNamespace, delegated)
	n.wantDelegated("ADD DEL")

	n.writeRecord() // the attachment exists, so the address is in use
	n.want(api.CodeAddressInUse, api.Add, ownNamespace, delegated)
	n.wantDelegated("ADD DEL ADD")
}

func (n node) writeRecord() api.ID {
	id := api.Key{Network: "net", ContainerID: "c", IfName: "net1"}.ID()
	n.must(os.Mkdir(api.RecordDir(n.dir), 0o700))
	n.must(os.WriteFile(id.File(n.dir, api.RecordSuffix), nil, 0o600))
	return id
}

func TestWithoutAnAgent(t *testing.T) {
	n := newNode(t)
	n.want(types.ErrTryAgainLater, api.Add, ownNamespace, delegated)
	n.want(types.ErrLimitedConnectivity, api.Status, "", builtIn)
	n.want(0, api.Del, "", builtIn)
	id := n.writeRecord()
	n.want(0, api.Del, "", delegated)
	n.wantDelegated("ADD DEL DEL")
	_, err := os.Stat(id.File(n.dir, api.TombstoneSuffix))
	n.must(err)
}

func TestDelTakesWhatAddRefuses(t *testing.T) {
	n := newNode(t)
	n.serve(nil)
	for _, keys := range []string{builtIn + `,"mtu":"big"`, `"ipam":{"type":"dhcp"}`, `"ipam":{"type":"absent"}`, `"ipam":7`} {
		n.want(types.ErrInvalidNetworkConfig, api.Add, ownNamespace, keys)
		n.want(0, api.Del, "", keys)
	}
	for _, namespace := range []string{filepath.Join(n.dir, "missing"), filepath.Join(n.dir, "fake")} {
		n.want(types.ErrInvalidNetNS, api.Add, namespace, builtIn)
		n.want(0, api.Del, namespace, builtIn)
	}
}

func TestNoGatewayIsLeftOut(t *testing.T) {
	result := new(current.Result)
	extend(result, &api.Attachment{Addresses: []api.Address{{Prefix: netip.MustParsePrefix("fd00::1/64")}}}, "", types.DNS{})
	if text, err := json.Marshal(result.IPs); err != nil || string(text) != `[{"interface":0,"address":"fd00::1/64"}]` {
		t.Fatalf("got %s, %v", text, err)
	}
}

func TestNothingSlowToStartIsImported(t *testing.T) {
	imports, err := exec.Command("go", "list", "-deps", ".").Output()
	if err != nil {
		t.Fatal(err)
	}
	for _, heavy := range []string{"cobra", "logrus", "netlink", "net/http", "opentelemetry", "pkg/hermon"} {
		if strings.Contains(string(imports), heavy) {
			t.Errorf("the plugin imports %s", heavy)
		}
	}
}
