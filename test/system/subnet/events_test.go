//go:build system

package subnet

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/agent"
	"github.com/ib-cni/ib-cni/pkg/fabric"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const (
	announced = time.Second
	silent    = 5 * time.Second
	// attempts keep a slow machine from failing a promise of time by chance.
	attempts = 3
)

// A trial is traffic of every kind between two nodes. Events befall the left one.
type trial struct {
	*testing.T
	fabric.Controls
	lab         *lab.Lab
	left, right *lab.Node
	remote      []*stream
	local       []*stream
	tcp         *conversation
}

// An event returns at the moment when the fabric is back. It can be repeated.
type event struct {
	name   string
	limit  time.Duration
	happen func(*trial)
}

var events = []event{
	{"link down and up", announced, func(t *trial) {
		t.outage(func() error { return t.SetLink(t.left.GUID, false) })
		must(t, t.SetLink(t.left.GUID, true))
	}},
	{"SM restart", announced, restartSM(fabric.Restart{})},
	{"SM failover", announced, restartSM(fabric.Restart{NewLID: true})},
	{"silent SM restart", silent, restartSM(fabric.Restart{Silent: true})},
	{"silent SM failover", silent, restartSM(fabric.Restart{Silent: true, NewLID: true})},
	{"SM away, then failover", announced, absentSM(fabric.Restart{NewLID: true})},
	{"SM away, then silent failover", silent, absentSM(fabric.Restart{Silent: true, NewLID: true})},
	{"new LID", announced, func(t *trial) { must(t, t.ChangeLID(t.left.GUID)) }},
	{"new GID", announced, func(t *trial) { must(t, t.SetSubnetPrefix(t.port().GID.SubnetPrefix()+1)) }},
	{"new MLID", announced, func(t *trial) {
		broadcast := netip.MustParseAddr("255.255.255.255")
		before := groupOf(scene.Fabric(t, t.lab), broadcast).MLID
		var earlier string
		for i := range before - ib.FirstMulticastLID + 1 {
			earlier += fmt.Sprintf("other%d=%#x, ipoib : ALL=full;\n", i, i+1)
		}
		t.setPartitions(earlier + scene.Partitions)
		must(t, t.RestartSM(fabric.Restart{}))
		if groupOf(scene.Fabric(t, t.lab), broadcast).MLID == before {
			t.Fatal("the broadcast group has kept its MLID")
		}
	}},
	{"P_Key moved", announced, func(t *trial) {
		before, text := slices.Index(t.port().PKeys, red), scene.Partitions
		if before != 0 {
			text = "red=0x8010, ipoib, indx0 : ALL=full;\n"
		}
		if t.setPartitions(text); slices.Index(t.port().PKeys, red) == before {
			t.Fatal("the P_Key has kept its index")
		}
	}},
	{"P_Key removed and given back", announced, func(t *trial) {
		t.outage(func() error {
			t.setPartitions(fmt.Sprintf("red=0x8010, ipoib : %s=full;\n", t.right.GUID))
			return nil
		})
		t.setPartitions(scene.Partitions)
	}},
	{"full to limited", announced, func(t *trial) {
		t.setPartitions(scene.Partitions)
		t.setPartitions(fmt.Sprintf("red=0x8010, ipoib : ALL=full, %s=limited;\n", t.left.GUID))
		if pkeys := t.port().PKeys; !slices.Contains(pkeys, red.Limited()) {
			t.Fatalf("the port has %v", pkeys)
		}
	}},
	{"QPs in SQE", announced, func(t *trial) { must(t, t.FailSends(t.left.GUID)) }},
	{"QPs in ERR", announced, func(t *trial) { must(t, t.FailQPs(t.left.GUID)) }},
	{"fatal device error", announced, func(t *trial) { must(t, t.FailDevice(t.left.GUID)) }},
	{"hot removal and return", announced, func(t *trial) {
		t.outage(func() error { return t.Unplug(t.left.GUID) })
		must(t, t.Replug(t.left.GUID))
	}},
	{"fabric restart", announced, func(t *trial) {
		t.outage(t.lab.Fabric.Kill)
		must(t, t.lab.Fabric.Start())
	}},
	{"agent started on a dead port", announced, func(t *trial) {
		t.outage(func() error {
			must(t, t.SetLink(t.left.GUID, false))
			must(t, t.left.Agent.Stop())
			startUnready(t.T, t.left)
			return nil
		})
		must(t, t.SetLink(t.left.GUID, true))
	}},
}

func restartSM(restart fabric.Restart) func(*trial) {
	return func(t *trial) { must(t, t.RestartSM(restart)) }
}

// absentSM checks that no datagram is lost while the subnet manager is away.
func absentSM(restart fabric.Restart) func(*trial) {
	return func(t *trial) {
		before := len(t.left.Agent.Log())
		wantUnbroken(t.T, t.remote, func() {
			must(t, t.RestartSM(fabric.Restart{Away: time.Hour}))
			await(t.T, func() error { return wantText(t.left.Agent.Log()[before:], "The subnet manager is away") })
			t.tcp.awaitProgress(t.T)
		})
		must(t, t.RestartSM(restart))
	}
}

func (t *trial) port() fabric.PortStatus { return scene.Fabric(t, t.lab).Port(t.left.GUID) }

// setPartitions returns once the subnet manager has applied them.
func (t *trial) setPartitions(text string) {
	before := len(t.lab.Fabric.Log())
	must(t, t.lab.Fabric.SetPartitions(text))
	await(t.T, func() error { return wantText(t.lab.Fabric.Log()[before:], "reread") })
}

// outage cuts the left node off, which must not disturb its pods' traffic with each other.
func (t *trial) outage(cut func() error) {
	wantUnbroken(t.T, t.local, func() {
		must(t, cut())
		awaitCutOff(t.T, t.left)
	})
}

// startUnready starts an agent whose port is down.
func startUnready(t *testing.T, node *lab.Node) {
	t.Helper()
	var err error
	node.Agent, err = node.Lab.Start("ib-agent on "+node.Name, node.AgentCommand("run"))
	must(t, err)
	must(t, node.Agent.Await(func() error {
		report, err := agent.FetchReport(node.RunDir)
		if err != nil {
			return err
		}
		return wantText(report.Problem, "no port is active")
	}))
}

func TestRecovery(t *testing.T) {
	t.Parallel()
	for _, e := range events {
		for _, mode := range []scene.Mode{scene.Connected, scene.Datagram} {
			t.Run(e.name+"/"+string(mode.Reach), func(t *testing.T) {
				t.Parallel()
				testRecovery(t, e, mode)
			})
		}
	}
}

func testRecovery(t *testing.T, e event, mode scene.Mode) {
	l, a, b := twoPods(t, mode.Key)
	near := scene.Pod(t, a.Node, "near", red, mode.Key)
	run := &trial{
		T: t, Controls: controls(l), lab: l, left: a.Node, right: b.Node, tcp: converse(t, a, b),
		remote: []*stream{
			echoStream(t, a, b, b.IPv4()), echoStream(t, b, a, a.IPv6()),
			groupStream(t, b, a, scene.Groups[0]), groupStream(t, a, b, scene.Groups[1]),
		},
		local: []*stream{echoStream(t, a, near, near.IPv4())},
	}
	scene.AwaitReach(t, a, red, b.IPv4(), mode.Reach)
	awaitSteady(t, time.Now(), run.remote...)

	for attempt := 1; ; attempt++ {
		e.happen(run)
		delay, last := awaitSteady(t, time.Now(), run.remote...)
		t.Logf("traffic is back after %s (last: %s)", delay.Round(time.Millisecond), last)
		run.tcp.awaitProgress(t)
		if delay <= e.limit {
			break
		}
		if attempt == attempts {
			t.Fatalf("traffic was never back within %s", e.limit)
		}
	}

	scene.AwaitReach(t, a, red, b.IPv4(), mode.Reach)
	// New neighbours on both sides, and a path that nobody has asked for before.
	newcomer := scene.Pod(t, a.Node, "newcomer", red, mode.Key)
	stranger := scene.Pod(t, scene.Node(t, l, "third", lab.NodeConfig{}), "stranger", red, mode.Key)
	must(t, a.Ping(scene.Patient(t), stranger.IPv4(), 56))
	must(t, stranger.Ping(scene.Patient(t), newcomer.IPv6(), 56))
	must(t, a.Attachments[0].Check())
}

func TestAgentWaitsForItsFirstFabric(t *testing.T) {
	t.Parallel()
	l := scene.Lab(t, lab.Config{Partitions: scene.Partitions})
	must(t, l.Fabric.Stop())
	early := scene.Node(t, l, "early", lab.NodeConfig{NoAgent: true})
	startUnready(t, early)
	_, err := early.AddPod("refused", scene.Network(early, red))
	wantRefusal(t, err, "check its cable")

	must(t, l.Fabric.Start())
	late := scene.Node(t, l, "late", lab.NodeConfig{})
	await(t, func() error { return early.Status(new(agent.Report)) })
	scene.Talk(t, scene.Pod(t, early, "a", red), scene.Pod(t, late, "b", red))
}
