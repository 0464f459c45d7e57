package uplink

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/offload"
)

// Back-pressure never reaches a pod, so one that floods would fill a plain queue,
// and all would lose frames and wait behind it. Instead the kernel sorts frames as
// they come (sorter.go), by how much their sender has waiting already:
//
//   - little, and nothing in the bulk queue: the express queue, which is read first,
//     if that has room for many times as much;
//   - less than the room that is left in the bulk queue: that one;
//   - more: nowhere.
//
// A sender's frames stay in order, since it goes back to the express queue only
// when its bulk frames are gone.
const (
	express = iota
	bulk
	queuesPerWorker
)

// expressHeadroom keeps many busy senders from filling the express queue between them.
const expressHeadroom = 8

// senders are told apart by the low bits of their IP address.
const senders = 1024

// A layout sizes a worker's queues. Rings are locked memory, so a link's workers split
// its slots, up to four ways. Each queue still takes as many bytes of large frames.
type layout struct{ split int32 }

func layoutFor(workers int) layout { return layout{split: 1 << min(bits.Len(uint(workers-1)), 2)} }

func (l layout) slots(queue int) int {
	return [queuesPerWorker]int{express: 1024, bulk: 4096}[queue] / int(l.split)
}

// frameCost is added to each frame's length, so that a limit in bytes keeps the
// rings from filling too.
func (l layout) frameCost() int32 { return 3 << 10 * l.split }

func (l layout) expressShare() int32 { return 32 << 10 * l.split }

// mostHeadroom lets the largest frame go express, and leave room for small ones.
func (l layout) mostHeadroom() int32 { return l.capacity(express) / 3 }

// capacity is in cost. A few slots are spare for processors that sort at once.
func (l layout) capacity(queue int) int32 { return int32(l.slots(queue)-64) * l.frameCost() }

var (
	// senderAt is where the last two bytes of the sender's address are.
	senderAt = [...]struct {
		etherType uint16
		offset    int32
	}{{unix.ETH_P_IP, 14}, {unix.ETH_P_IPV6, 22}, {unix.ETH_P_ARP, 16}}
)

// A backlog is what the sorter and one worker share. Being kept by the kernel, it
// also tells a process that takes the sockets over where to go on reading.
type backlog struct {
	heads     [queuesPerWorker]atomic.Uint32
	_         [56]byte // the reader's cache line ends here
	refused   atomic.Uint64
	total     [queuesPerWorker]atomic.Int32
	tagged    atomic.Uint64
	abandoned atomic.Uint64 // in the sockets that these have replaced
	_         [32]byte
	sender    [senders][queuesPerWorker]atomic.Int32
}

func senderOf(frame []byte) int {
	const etherTypeAt, payloadAt = offload.HeaderLen + 12, offload.HeaderLen + 14
	for _, at := range senderAt {
		if len(frame) >= payloadAt+int(at.offset)+2 && binary.BigEndian.Uint16(frame[etherTypeAt:]) == at.etherType {
			return int(binary.BigEndian.Uint16(frame[payloadAt+at.offset:])) % senders
		}
	}
	return 0
}

// credit notes that frames have left a queue.
func (b *backlog) credit(queue, sender int, cost int32) {
	for _, count := range [...]*atomic.Int32{&b.sender[sender][queue], &b.total[queue]} {
		if left := count.Add(-cost); left < 0 { // they were counted before a reset
			count.Add(-left)
		}
	}
}

// reset forgets frames that were counted and never arrived. The queues are empty.
func (b *backlog) reset() {
	for queue := range queuesPerWorker {
		b.total[queue].Store(0)
		for sender := range senders {
			b.sender[sender][queue].Store(0)
		}
	}
}

// backlogs is a BPF array with one backlog for each worker, mapped into memory.
type backlogs struct {
	array  *ebpf.Map
	memory []byte
}

func newBacklogs(workers int) (*backlogs, error) {
	array, err := ebpf.NewMap(&ebpf.MapSpec{
		Name: "ib_cni_backlog", Type: ebpf.Array, Flags: unix.BPF_F_MMAPABLE,
		KeySize: 4, ValueSize: uint32(unsafe.Sizeof(backlog{})), MaxEntries: uint32(workers),
	})
	if err != nil {
		return nil, fmt.Errorf("make a BPF map, which takes Linux 5.5 and CAP_SYS_ADMIN: %w", err)
	}
	return mapBacklogs(array)
}

func mapBacklogs(array *ebpf.Map) (*backlogs, error) {
	if array.ValueSize() != uint32(unsafe.Sizeof(backlog{})) {
		return nil, errors.Join(errors.New("the uplink's BPF map has another layout"), array.Close())
	}
	memory, err := unix.Mmap(array.FD(), 0, int(array.ValueSize()*array.MaxEntries()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, errors.Join(err, array.Close())
	}
	return &backlogs{array, memory}, nil
}

func (b *backlogs) of(worker int) *backlog {
	return (*backlog)(unsafe.Pointer(&b.memory[worker*int(unsafe.Sizeof(backlog{}))]))
}

func (b *backlogs) close() error { return errors.Join(unix.Munmap(b.memory), b.array.Close()) }
