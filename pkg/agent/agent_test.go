package agent

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/api"
)

func TestRepeatedCalls(t *testing.T) {
	h := newHarness(t)
	h.add("a", smallRange)
	h.wantError(h.try(api.Add, "a", smallRange), api.CodeInterfaceExists, "DEL first")
	h.must(h.try(api.Check, "a", asking("10.0.0.1/29", smallRange)))
	h.wantError(h.try(api.Check, "a", asking("10.0.0.2/29", smallRange)), api.CodeBroken, "prevResult")
	h.must(h.Delete(keyOf("a")))
	h.must(h.Delete(keyOf("a")))
	h.wantError(h.try(api.Check, "a", smallRange), types.ErrUnknownContainer, "net1")
	h.stop()
	h.wantNothingLeft()
}

func TestAFailedAddLeavesNothing(t *testing.T) {
	h := newHarness(t)
	h.wantError(h.try(api.Add, "a", smallRange+`,"pkey":"0x8099"`), api.CodeNoPort, "not a member")
	h.set(func() { h.attachErr = errors.New("no veth") })
	for range 10 { // more often than there are addresses
		h.wantError(h.try(api.Add, "a", smallRange), types.ErrInternal, "no veth")
		h.wantNothingLeft()
	}
}

func TestAHangUpRollsAddBack(t *testing.T) {
	h := newHarness(t)
	gate := make(chan struct{})
	h.set(func() { h.attachGate = gate })
	conn := h.send(h.request(api.Add, "a", smallRange))
	h.eventually("the link is made", func() bool { return h.links == 1 })
	conn.Close()
	close(gate)
	h.eventually("the link is gone", func() bool { return len(h.partitions[testKey].links) == 0 })
	h.stop()
	h.wantNothingLeft()
}

func (h *harness) send(request api.Request) *net.UnixConn {
	body, err := json.Marshal(request)
	h.must(err)
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: h.Socket})
	h.must(err)
	_, _, err = conn.WriteMsgUnix(append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...), unix.UnixRights(unix.Stdin), nil)
	h.must(err)
	return conn
}

func TestTheSocket(t *testing.T) {
	h := newHarness(t)
	info, err := os.Stat(h.Socket)
	h.must(err)
	h.want(info.Mode().Perm(), "-rw-------")

	conn := h.send(api.Request{Version: api.Version + 1, Verb: api.Report})
	defer conn.Close()
	var answer bytes.Buffer
	_, err = answer.ReadFrom(conn)
	h.must(err)
	h.want(strings.Contains(answer.String(), `"code":104`), "true")

	h.add("a", smallRange)
}

func TestNetworksOnAPartitionMustAgree(t *testing.T) {
	h := newHarness(t)
	const datagram = smallRange + `,"name":"other","mode":"datagram"`
	h.add("a", smallRange)
	h.wantError(h.try(api.Add, "b", datagram), types.ErrInvalidNetworkConfig, `"net"`)
	h.wantError(h.try(api.Status, "", datagram), types.ErrPluginNotAvailable, "must agree")
	h.wantError(h.try(api.Add, "b", smallRange+`,"attach":"routed"`), types.ErrInvalidNetworkConfig, "to itself")
	h.must(h.Delete(keyOf("a")))
	h.add("b", datagram) // within the grace
}

func TestADownPort(t *testing.T) {
	h := newHarness(t)
	h.set(func() { h.portDown = true })
	h.want(h.agent.Report().Ready, "false")
	h.wantError(h.try(api.Status, "", smallRange), types.ErrLimitedConnectivity, "no port is active")
	h.wantError(h.try(api.Add, "a", smallRange), types.ErrTryAgainLater, "down")

	h.timing.port = time.Minute
	h.restart()
	var waiting errgroup.Group
	waiting.Go(func() error { return h.try(api.Add, "a", smallRange) })
	time.Sleep(2 * portPollEvery)
	h.set(func() { h.portDown = false })
	h.must(waiting.Wait())
	h.must(h.try(api.Status, "", smallRange))
}

func TestGCKeepsTheListedAndOtherNetworks(t *testing.T) {
	h := newHarness(t)
	h.add("kept", smallRange)
	h.add("stale", smallRange+`,"promiscuous":true`)
	h.add("other", smallRange+`,"name":"other"`)
	h.eventually("it is promiscuous", func() bool { return h.partitions[testKey].promiscuous })
	_, err := h.Call(api.Request{Verb: api.GC, Key: api.Key{Network: "net"}, Keep: []api.ID{keyOf("kept").ID()}}, nil)
	h.must(err)
	h.want(h.podNames(), "[kept other]")
	h.eventually("it is not promiscuous", func() bool { return !h.partitions[testKey].promiscuous })
}

func TestARoutedNetworkAndItsAdoption(t *testing.T) {
	h := newHarness(t)
	const routed = `"attach":"routed","ipMasq":true,"subnets":["10.244.0.0/16"],"ranges":["10.244.1.0/24"],
		"routes":[{"dst":"10.244.1.0/24","gw":"10.244.1.1"},{"dst":"10.244.2.0/24","gw":"10.244.2.1"}]`
	response, err := h.call(h.request(api.Add, "a", routed))
	h.must(err)
	made := response.Attachment
	h.want([]any{made.Host.Name, made.Addresses, made.Routes[0].Dst, made.Routes[0].Gateway}, "[link1 [{10.244.1.2/16 10.244.1.1}] 0.0.0.0/0 10.244.1.1]")
	h.restart()
	var p fakePartition
	h.set(func() { p = *h.partitions[testKey] })
	h.want([]any{p.router.Addresses, p.router.Masquerade, len(p.routes), p.routes[0].Via}, "[[10.244.1.1/16] true 1 10.244.2.1]")
	h.want(h.add("b", routed), "10.244.1.3/16")
}

func TestAdoption(t *testing.T) {
	h := newHarness(t)
	for _, pod := range []string{"deleted", "vanished", "rebooted", "corrupt", "kept"} {
		h.add(pod, smallRange)
	}
	h.stop()
	h.must(h.Delete(keyOf("deleted")))
	h.must(h.Delete(keyOf("never added")))
	delete(h.partitions[testKey].links, "link2")
	h.editRecord("rebooted", `"bootID":"`, `"bootID":"0`)
	h.editRecord("corrupt", `{`, ``)
	h.probeGate = make(chan struct{})

	h.restart()
	h.want(h.podNames(), "[kept]")
	h.set(func() {
		h.want([]any{len(h.partitions[testKey].links), h.partitions[testKey].claims}, "[1 map[10.0.0.5:true]]")
	})
	h.wantError(h.try(api.Add, "b", asking("10.0.0.5", smallRange)), api.CodeAddressInUse, `"kept"`)

	h.stop()
	h.editRecord("kept", `"format":1`, `"format":2`)
	_, err := h.newAgent()
	h.wantError(err, 0, "a newer ib-agent")
	h.must(h.Delete(keyOf("kept")))
	h.restart()
	h.wantNothingLeft()
}

func (h *harness) editRecord(pod, old, replacement string) {
	path := keyOf(pod).ID().File(h.runDir, api.RecordSuffix)
	text, err := os.ReadFile(path)
	h.must(err)
	h.must(os.WriteFile(path, bytes.Replace(text, []byte(old), []byte(replacement), 1), 0o600))
}

func TestALaterConflictShowsInCheckAndStatus(t *testing.T) {
	h := newHarness(t)
	request := h.request(api.Add, "a", smallRange)
	request.Pod = api.Pod{Namespace: "ns", Name: "evil\x1b[2J\tname"}
	response, err := h.call(request)
	h.must(err)
	h.set(func() { h.foreign = netip.MustParsePrefix("10.0.0.1/32") })
	_, err = h.call(api.Request{Verb: api.Check, Key: request.Key, Addresses: response.Attachment.Addresses})
	h.wantError(err, api.CodeBroken, "in use")

	var tables strings.Builder
	h.must(h.agent.Report().WriteTables(&tables, nil))
	for _, words := range []string{`"ns/evil\x1b[2J\tname"  10.0.0.1 is in use`, "card:1/0x8010", "10.0.0.1/29"} {
		if !strings.Contains(tables.String(), words) {
			t.Errorf("no %q in\n%s", words, &tables)
		}
	}
}

func FuzzRecord(f *testing.F) {
	f.Add([]byte(`{"format":1,"bootID":"b","network":{},"partition":{"pkey":"0x8010"},"link":{"link":"l","addresses":["10.0.0.1/8"]}}`))
	f.Add([]byte(`{"format":2,"bootID":"b","network":7}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if record, err := (&records{bootID: "b"}).parse(text); err == nil && (record.Network == nil || record.BootID != "b") {
			t.Fatalf("accepted %+v", record)
		}
	})
}
