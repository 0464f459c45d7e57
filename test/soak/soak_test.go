//go:build system

// Package soak does to three nodes, at random, all that they are meant to survive, and
// checks every byte that their pods exchange meanwhile.
package soak

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

var (
	duration = flag.Duration("for", 10*time.Second, "how long the faults go on")
	seed     = flag.Uint64("seed", 0, "repeat the faults and the churn of an earlier run (default: a new seed)")
)

// Both partitions have the same subnets, and their first pods the same addresses.
var modes = map[ib.PKey]scene.Mode{scene.Red: scene.Connected, scene.Blue: scene.Datagram}

var partitions = []ib.PKey{scene.Red, scene.Blue}

func TestMain(m *testing.M) {
	lab.Isolate()
	os.Exit(m.Run())
}

func TestSoak(t *testing.T) {
	for *seed == 0 {
		*seed = rand.Uint64()
	}
	fmt.Printf("soak: -seed=%d -for=%v\n", *seed, *duration) // at once, in case of a time-out
	l := scene.Lab(t, lab.Config{Partitions: scene.Partitions})
	// The first node's agent is never replaced, so that whatever it leaks adds up.
	nodes := []*node{addNode(t, l, "steady", "1"), addNode(t, l, "left", "2"), addNode(t, l, "right", "1")}
	steady := nodes[0]
	for _, pkey := range partitions {
		scene.Must(t, scene.PodWith(t, steady.Node, "first", steady.network(pkey)).Delete())
	}
	awaitEmpty(t, steady)
	idle := steady.usage(t)

	residents := settle(t, nodes)
	traffic := startTraffic(t, residents)
	ctx, cancel := context.WithTimeout(t.Context(), *duration)
	defer cancel()
	var churning errgroup.Group
	for i, n := range nodes {
		churning.Go(func() error { return churn(ctx, t, n, residents, rand.New(rand.NewPCG(*seed, uint64(i+1)))) })
	}
	injectFaults(ctx, t, nodes, rand.New(rand.NewPCG(*seed, 0)))
	scene.Must(t, churning.Wait())
	traffic.finish(t)

	fillRange(t, steady)
	for _, r := range residents {
		scene.Must(t, r.Attachments[0].Check())
		checkNoBadChecksum(t, r.Pod)
		scene.Must(t, r.Delete())
	}
	checkNothingIsLeft(t, nodes, idle)
	for _, n := range nodes {
		scene.Must(t, n.Agent.Stop())
	}
	for _, alarm := range []string{"DATA RACE", "panic:", "fatal error:"} {
		if strings.Contains(l.Logs(), alarm) {
			t.Errorf("a log has %q", alarm)
		}
	}
}

// A resident is a pod that stays throughout.
type resident struct {
	*lab.Pod
	pkey ib.PKey
}

func settle(t *testing.T, nodes []*node) (residents []resident) {
	for _, n := range nodes {
		for _, pkey := range partitions {
			pod, err := n.NewPod(fmt.Sprint(n.Name, "-", pkey))
			scene.Must(t, err)
			attachment, err := pod.Prepare("eth0", n.network(pkey))
			scene.Must(t, err)
			attachment.Runtime.Args = append(attachment.Runtime.Args, [2]string{"IP", fmt.Sprintf("10.60.%[1]d.1,fd60::%[1]d:1", n.number())})
			scene.Must(t, attachment.Add())
			residents = append(residents, resident{pod, pkey})
		}
	}
	return residents
}

// churn adds and deletes pods as a runtime does: any call may fail during a fault, and
// DEL is then repeated.
func churn(ctx context.Context, t *testing.T, n *node, residents []resident, random *rand.Rand) error {
	var added, refused int
	defer func() { t.Logf("%s: %d pods added, %d refused during faults", n.Name, added, refused) }()
	for ctx.Err() == nil {
		peer := residents[random.IntN(len(residents))]
		addr, vanishes := scene.Addrs(peer.Pod)[random.IntN(2)], random.IntN(4) == 0
		pod, err := n.NewPod("passing")
		if err != nil {
			return err
		}
		attachment, err := pod.Prepare("eth0", n.network(peer.pkey))
		if err != nil {
			return err
		}
		if attachment.Add() != nil {
			refused++
		} else {
			added++
			brief, cancel := context.WithTimeout(ctx, time.Second)
			err := pod.TransferTCP(brief, peer.Namespace, addr, 1<<20)
			if cancel(); errors.Is(err, lab.ErrCorrupt) {
				return err
			}
		}
		if vanishes {
			err = pod.Remove()
		}
		if err := errors.Join(err, lab.Eventually(attachment.Del), pod.Remove()); err != nil {
			return err
		}
		time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond)
	}
	return nil
}
