//go:build system

package partition

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"

	"github.com/ib-cni/ib-cni/pkg/fabric/fabrictest"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/partition/filter"
	"github.com/ib-cni/ib-cni/pkg/partition/netdev"
	"github.com/ib-cni/ib-cni/test/lab"
)

const (
	testPKey   ib.PKey = 0x8010
	everyoneIn         = "Default=0x7fff : ALL=full; test=0x10, ipoib : ALL=full; other=0x20, ipoib : ALL=full;"
)

func TestMain(m *testing.M) {
	lab.Isolate()
	goleak.VerifyTestMain(m)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, try func() error) {
	t.Helper()
	must(t, lab.Eventually(try))
}

// runDir makes a directory on the test's private, shared mount.
func runDir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("/run", "test")
	must(t, err)
	return dir
}

func newNamespace(t *testing.T) *lab.Namespace {
	t.Helper()
	fresh, err := netdev.New()
	must(t, err)
	defer fresh.Close()
	path := filepath.Join(runDir(t), "netns")
	must(t, fresh.LinkSetUp(netdev.ByIndex(1)))
	must(t, fresh.Pin(path))
	t.Cleanup(func() { must(t, netdev.Unpin(path)) })
	return &lab.Namespace{Name: path, Path: path}
}

func run(t *testing.T, in *lab.Namespace, command string) string {
	t.Helper()
	words := strings.Fields(command)
	output, err := in.Run(words[0], words[1:]...)
	must(t, err)
	return output
}

func linkNames(t *testing.T, in *lab.Namespace) (names []string) {
	t.Helper()
	must(t, in.Do(func() error {
		links, err := netdev.Dump(netlink.LinkList)
		for _, link := range links {
			names = append(names, link.Attrs().Name)
		}
		return err
	}))
	slices.Sort(names)
	return names
}

func wantLinks(t *testing.T, in *lab.Namespace, want ...string) {
	t.Helper()
	slices.Sort(want)
	if got := linkNames(t, in); !slices.Equal(got, want) {
		t.Fatalf("the links are %v, want %v", got, want)
	}
}

// A node is a host's namespace, its cards and its manager.
type node struct {
	*lab.Namespace
	*Manager
	t         *testing.T
	provider  hermon.Provider
	key       Key
	runDir    string
	partition *Partition
	vanished  chan Attachment
}

func newNode(t *testing.T, fabric *fabrictest.Fabric, guids ...ib.GUID) *node {
	t.Helper()
	n := &node{
		Namespace: newNamespace(t), t: t, provider: soft.New(fabric.Dir, guids...), runDir: runDir(t),
		key: Key{GUID: guids[0], PKey: testPKey}, vanished: make(chan Attachment, 1000),
	}
	n.start()
	t.Cleanup(n.stop)
	return n
}

// twoNodes returns nodes that have the test's partition open.
func twoNodes(t *testing.T) (_ *fabrictest.Fabric, a, b *node) {
	t.Helper()
	fabric := fabrictest.Start(t, everyoneIn)
	return fabric, newNode(t, fabric, 0xa).open(), newNode(t, fabric, 0xb).open()
}

func (n *node) start() {
	log := logrus.New()
	log.SetOutput(n.t.Output())
	must(n.t, n.Do(func() (err error) {
		n.Manager, err = NewManager(Config{
			RunDir: n.runDir, Registry: hermon.NewRegistry(n.provider), Workers: 1, Log: log,
			OnVanish: func(_ Key, attachment Attachment) { n.vanished <- attachment },
		})
		return err
	}))
}

func (n *node) stop() {
	if m := n.Manager; m != nil {
		n.Manager = nil
		must(n.t, m.Close())
		must(n.t, m.config.Registry.Close())
	}
}

func (n *node) open() *node {
	n.t.Helper()
	eventually(n.t, func() (err error) {
		n.partition, err = n.Open(n.t.Context(), n.key, Options{})
		return err
	})
	eventually(n.t, n.partition.Health)
	return n
}

// adopt starts a new manager, which takes over pods.
func (n *node) adopt(pods ...*testPod) (gone []Attachment) {
	n.t.Helper()
	n.start()
	var attachments []Attachment
	for _, pod := range pods {
		attachments = append(attachments, pod.Attachment)
	}
	var err error
	n.partition, gone, err = n.Adopt(n.key, Options{}, attachments)
	must(n.t, err)
	return gone
}

func (n *node) bridge() *lab.Namespace {
	return &lab.Namespace{Name: "the partition", Path: filepath.Join(n.runDir, "netns", n.key.String())}
}

func (n *node) filtered(reason filter.Reason) uint64 {
	return n.partition.Status().Filtered[string(reason)]
}

// awaitDrop runs send until the filter has dropped something more for a reason.
func (n *node) awaitDrop(t *testing.T, reason filter.Reason, send func()) {
	t.Helper()
	before := n.filtered(reason)
	eventually(t, func() error {
		if send(); n.filtered(reason) == before {
			return fmt.Errorf("nothing was dropped as %s: %v", reason, n.partition.Status().Filtered)
		}
		return nil
	})
}

type testPod struct {
	*lab.Namespace
	Attachment
}

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

func (n *node) pod(addresses ...string) *testPod {
	n.t.Helper()
	return n.podWith(Request{Addresses: prefixes(addresses...)})
}

func (n *node) podWith(request Request) *testPod {
	n.t.Helper()
	pod := &testPod{Namespace: newNamespace(n.t)}
	for _, addr := range addrsOf(request.Addresses) {
		must(n.t, n.partition.Claim(n.t.Context(), addr, 0))
	}
	var err error
	pod.Attachment, err = n.attach(pod.Namespace, request)
	must(n.t, err)
	return pod
}

func (n *node) attach(in *lab.Namespace, request Request) (_ Attachment, err error) {
	if request.IfName == "" {
		request.IfName = "net1"
	}
	if request.Netns, err = os.Open(in.Path); err != nil {
		return Attachment{}, err
	}
	defer request.Netns.Close()
	return n.partition.Attach(n.t.Context(), request)
}

func (n *node) check(pod *testPod) error {
	file, err := os.Open(pod.Path)
	must(n.t, err)
	defer file.Close()
	return n.partition.Check(pod.Attachment, file)
}

func ping(from *lab.Namespace, to netip.Addr) error {
	ctx, cancel := context.WithTimeout(context.Background(), 300*time.Millisecond)
	defer cancel()
	return from.Ping(ctx, to, 56)
}

// reach waits until each of to's addresses answers.
func reach(t *testing.T, from *lab.Namespace, to *testPod) {
	t.Helper()
	for _, addr := range addrsOf(to.Addresses) {
		eventually(t, func() error { return ping(from, addr) })
	}
}

func transfer(t *testing.T, from *lab.Namespace, to *testPod) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for _, addr := range addrsOf(to.Addresses) {
		must(t, from.TransferTCP(ctx, to.Namespace, addr, 32<<20))
	}
}
