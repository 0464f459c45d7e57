package agent

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	"go.uber.org/goleak"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// smallRange has six addresses.
const smallRange = `"ranges":["10.0.0.0/29"]`

var testKey = partition.Key{GUID: 1, PKey: 0x8010}

// A harness is an agent on a fakeNode, called through its socket.
type harness struct {
	*testing.T
	*fakeNode
	api.Client
	agent   *Agent
	runDir  string
	timing  timing
	cluster Cluster
}

func newHarness(t *testing.T) *harness {
	runDir, err := os.MkdirTemp("", "agent") // t.TempDir is too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	h := &harness{
		T: t, fakeNode: &fakeNode{partitions: map[partition.Key]*fakePartition{}}, runDir: runDir,
		Socket: filepath.Join(runDir, api.SocketName), timing: timing{grace: time.Hour},
	}
	t.Cleanup(func() { h.stop(); os.RemoveAll(runDir) })
	h.restart()
	return h
}

func (h *harness) newAgent() (_ *Agent, err error) {
	log := logrus.New()
	log.SetOutput(io.Discard)
	a := newAgent(Config{RunDir: h.runDir, Log: log, Cluster: h.cluster}, h.timing)
	defer a.held.UnwindOnError(&err)
	return a, a.start(func() (manager, error) { return h.fakeNode, nil })
}

func (h *harness) stop() {
	if h.agent != nil {
		h.must(h.agent.Close())
	}
}

func (h *harness) restart() {
	h.stop()
	var err error
	h.agent, err = h.newAgent()
	h.must(err)
}

func (h *harness) must(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

func (h *harness) wantError(err error, code uint, words string) {
	h.Helper()
	if err == nil || api.Typed(err, 0).Code != code || !strings.Contains(err.Error(), words) {
		h.Fatalf("got %#v, want code %d with %q", err, code, words)
	}
}

func (h *harness) want(got any, want string) {
	h.Helper()
	if text := fmt.Sprint(got); text != want {
		h.Fatalf("got %s, want %s", text, want)
	}
}

// eventually waits for a condition on the node.
func (h *harness) eventually(what string, condition func() bool) {
	h.Helper()
	for deadline, met := time.Now().Add(20*time.Second), false; !met; time.Sleep(time.Millisecond) {
		if h.set(func() { met = condition() }); !met && time.Now().After(deadline) {
			h.Fatalf("gave up waiting until %s", what)
		}
	}
}

func (h *harness) wantNothingLeft() {
	h.Helper()
	h.eventually("no partition or record is left", func() bool {
		files, err := os.ReadDir(api.RecordDir(h.runDir))
		return err == nil && len(files) == 0 && len(h.partitions) == 0
	})
}

func keyOf(pod string) api.Key { return api.Key{Network: "net", ContainerID: pod, IfName: "net1"} }

func (h *harness) request(verb api.Verb, pod, keys string) api.Request {
	config, err := api.ParseConfig([]byte(`{"name":"net","pkey":"0x8010",` + keys + `}`))
	h.must(err)
	wishes, err := config.Wishes("")
	h.must(err)
	key := keyOf(pod)
	key.Network = config.Network.Name
	return api.Request{Version: api.Version, Verb: verb, Key: key, Network: &config.Network, Addresses: wishes.Addresses}
}

// call sends a file that stands for the pod's namespace.
func (h *harness) call(request api.Request) (*api.Response, error) { return h.Call(request, os.Stdin) }

func (h *harness) try(verb api.Verb, pod, keys string) error {
	_, err := h.call(h.request(verb, pod, keys))
	return err
}

// add returns the pod's addresses, as text.
func (h *harness) add(pod, keys string) string {
	h.Helper()
	response, err := h.call(h.request(api.Add, pod, keys))
	h.must(err)
	return commaList(prefixesOf(response.Attachment.Addresses))
}

func (h *harness) podNames() (names []string) {
	report, err := FetchReport(h.runDir)
	h.must(err)
	for _, pod := range report.Pods {
		names = append(names, pod.ContainerID)
	}
	return names
}

func asking(addr, keys string) string { return keys + `,"runtimeConfig":{"ips":["` + addr + `"]}` }
