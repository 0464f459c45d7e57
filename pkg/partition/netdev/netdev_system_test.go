//go:build system

package netdev

import (
	"fmt"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const loopback = 1

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func emptyNamespace(t *testing.T) *Namespace {
	n, err := New()
	must(t, err)
	t.Cleanup(func() { must(t, n.Close()) })
	return n
}

func TestANewWatcherTakesNoChangeForARemoval(t *testing.T) {
	n := emptyNamespace(t)
	must(t, n.Raise(loopback)) // a link that is down changes in silence
	var (
		changes errgroup.Group
		enough  atomic.Bool
	)
	changes.Go(func() (err error) {
		for i := 0; !enough.Load() && err == nil; i++ {
			err = n.change(unix.RTM_SETLINK, 0, linkHeader(unix.AF_UNSPEC, loopback), number(unix.IFLA_MTU, 2000+i%2))
		}
		return err
	})
	defer func() { enough.Store(true); must(t, changes.Wait()) }()
	for range 300 {
		watcher, err := n.WatchRemovals(func(link Sighting) { t.Errorf("link %d is said to be gone", link.Index) }, func() {})
		must(t, err)
		time.Sleep(time.Millisecond) // for it to read what it has
		must(t, watcher.Close())
	}
}

func TestOnlyTheKernelAnswers(t *testing.T) {
	n := emptyNamespace(t)
	must(t, n.Raise(loopback)) // which gives the socket its address
	address, err := unix.Getsockname(n.fd)
	must(t, err)
	var stranger *requester
	must(t, n.Do(func() (err error) { stranger, err = newRequester(); return err }))
	defer stranger.close()
	for _, message := range [][]byte{{0}, nl.NewNetlinkRequest(unix.NLMSG_ERROR, 0).Serialize()} {
		must(t, unix.Sendto(stranger.fd, message, 0, address))
	}
	if link, err := n.sight(loopback); err != nil || link.Index != loopback {
		t.Errorf("got %+v, %v", link, err)
	}
}

func TestALinkWithManyNamesIsSighted(t *testing.T) {
	n := emptyNamespace(t)
	var batch strings.Builder
	for i := range 200 {
		fmt.Fprintf(&batch, "link property add dev lo altname %0120d\n", i)
	}
	command := exec.CommandContext(t.Context(), "ip", "-batch", "-")
	command.Stdin = strings.NewReader(batch.String())
	must(t, n.Do(command.Run))
	if link, err := n.sight(loopback); err != nil || link.Index != loopback {
		t.Errorf("got %+v, %v", link, err)
	}
}
