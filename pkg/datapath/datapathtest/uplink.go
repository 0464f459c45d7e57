// Package datapathtest lets a test play a partition's bridge, without root.
package datapathtest

import (
	"encoding/binary"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/datapath"
	"github.com/ib-cni/ib-cni/pkg/ether"
)

// Sizes stay under the 8 MiB that a user may lock, and run short easily.
var Sizes = datapath.Sizes{
	Pool:  []datapath.Class{{Size: datapath.SmallBuffer, Count: 32}, {Size: datapath.MaxFrame + 64, Count: 4}},
	Rings: []datapath.Class{{Size: datapath.MessageSize, Count: 16}, {Size: 4096 + 64, Count: 512}},
}

var oneRing = binary.NativeEndian.AppendUint64(nil, 1)

// An Uplink is a [datapath.Uplink] in memory.
type Uplink struct {
	bell    int
	written func(parts [][]byte)

	mu      sync.Mutex
	waiting [][]byte
	next    int
}

// NewUplink returns an uplink that lends each frame for the bridge to written.
func NewUplink(t testing.TB, written func(parts [][]byte)) *Uplink {
	t.Helper()
	bell, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { unix.Close(bell) })
	return &Uplink{bell: bell, written: written}
}

// Put queues frames for the worker.
func (u *Uplink) Put(frames ...[]byte) {
	u.mu.Lock()
	u.waiting = append(u.waiting, frames...)
	u.mu.Unlock()
	_, _ = unix.Write(u.bell, oneRing)
}

// Peek implements [datapath.Uplink].
func (u *Uplink) Peek(lengths []int) int {
	u.mu.Lock()
	defer u.mu.Unlock()
	n := min(len(lengths), len(u.waiting)-u.next)
	for i := range n {
		lengths[i] = len(u.waiting[u.next+i])
	}
	return n
}

// Read implements [datapath.Uplink].
func (u *Uplink) Read(frames [][]byte) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, frame := range frames {
		copy(frame, u.waiting[u.next])
		u.next++
	}
	if u.next == len(u.waiting) {
		u.waiting, u.next = u.waiting[:0], 0
	}
	return nil
}

// Write implements [datapath.Uplink].
func (u *Uplink) Write(frames [][][]byte) int {
	for _, parts := range frames {
		u.written(parts)
	}
	return 0
}

// Attract implements [datapath.Uplink].
func (u *Uplink) Attract(ether.MAC) {}

// FDs implements [datapath.Uplink].
func (u *Uplink) FDs() []int { return []int{u.bell} }

// CountDrops implements [datapath.Uplink].
func (u *Uplink) CountDrops(map[string]uint64) {}
