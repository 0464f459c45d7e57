package soft

import (
	"errors"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
)

const (
	// An LKey is a serial number, so that a stale one is refused, above an index.
	keyIndexBits = 16
	// queueEntrySize is what a card pins for each entry of a queue.
	queueEntrySize = 64
)

// memory keeps the books on what a station has pinned.
type memory struct {
	pinned  int
	regions []*region // by the index in their key, with holes
	carved  []*region // by offset
	lastKey hermon.LKey
}

func wholePages(size int) int { return (size + os.Getpagesize() - 1) &^ (os.Getpagesize() - 1) }

func (m *memory) pin(size int) error {
	if limit, limited := hermon.MemlockLimit(); limited && uint64(m.pinned+wholePages(size)) > limit {
		return unix.ENOMEM
	}
	m.pinned += wholePages(size)
	return nil
}

func (m *memory) unpin(size int) { m.pinned -= wholePages(size) }

type domain struct{ device *device }

func (d *device) AllocPD() (hermon.PDDriver, error) {
	if d.failed.Load() {
		return nil, errFailed
	}
	return &domain{d}, nil
}

func (*domain) Close() error { return nil }

// A region is a piece of the station's shared memory. It has a mapping of its
// own, so that use after Close faults as it does on a card.
type region struct {
	domain       *domain
	key          hermon.LKey
	offset, size int
	bytes        []byte
}

func (pd *domain) AllocMR(size int) (hermon.MRDriver, error) {
	d, r := pd.device, &region{domain: pd, size: size}
	if err := d.enter(); err != nil {
		return nil, err
	}
	err := d.carve(r)
	d.mu.Unlock()
	if err != nil {
		return nil, err
	}
	// Without the lock: filling a large region would hold up every packet.
	bytes, err := unix.Mmap(int(d.files[wire.MemoryFile]), int64(r.offset), size, int(wire.ReadWrite), unix.MAP_SHARED|unix.MAP_POPULATE)
	d.mu.Lock()
	defer d.mu.Unlock()
	if err != nil {
		d.uncarve(r)
		return nil, err
	}
	r.bytes = bytes
	return r, nil
}

// carve gives a region the first gap that fits it, and a key.
func (m *memory) carve(r *region) error {
	place := 0
	for ; place < len(m.carved) && m.carved[place].offset < r.offset+r.size; place++ {
		r.offset = m.carved[place].offset + wholePages(m.carved[place].size)
	}
	if !slices.Contains(m.regions, nil) {
		m.regions = append(m.regions, nil)
	}
	index := slices.Index(m.regions, nil)
	if r.offset+r.size > len(wire.Memory{}) || index >= 1<<keyIndexBits {
		return unix.ENOMEM
	}
	if err := m.pin(r.size); err != nil {
		return err
	}
	m.lastKey += 1 << keyIndexBits
	r.key = m.lastKey | hermon.LKey(index)
	m.regions[index], m.carved = r, slices.Insert(m.carved, place, r)
	return nil
}

func (m *memory) uncarve(r *region) {
	m.regions[r.key%(1<<keyIndexBits)] = nil
	m.carved = without(m.carved, r)
	m.unpin(r.size)
}

func (r *region) Bytes() []byte { return r.bytes }

func (r *region) LKey() hermon.LKey { return r.key }

func (r *region) Close() error {
	d := r.domain.device
	d.mu.Lock()
	bytes := r.bytes
	r.bytes = nil
	d.mu.Unlock()
	// The hole frees the pages, and is what makes the next region here zero.
	err := errors.Join(unix.Madvise(bytes, unix.MADV_REMOVE), unix.Munmap(bytes))
	d.mu.Lock()
	defer d.mu.Unlock()
	d.uncarve(r)
	return err
}

// resolve returns the memory of a span and its offset in the station's, if it
// is all within a region of the domain. Like a card, it lets any empty span pass.
func (pd *domain) resolve(span hermon.Span) (bytes []byte, offset int, ok bool) {
	if span.Length == 0 {
		return nil, 0, true
	}
	regions, index := pd.device.regions, int(span.LKey%(1<<keyIndexBits))
	if index >= len(regions) {
		return nil, 0, false
	}
	r := regions[index]
	if r == nil || r.key != span.LKey || r.domain != pd {
		return nil, 0, false
	}
	start, size := span.Addr-uint64(uintptr(unsafe.Pointer(unsafe.SliceData(r.bytes)))), uint64(len(r.bytes))
	if start > size || uint64(span.Length) > size-start {
		return nil, 0, false
	}
	return r.bytes[start:][:span.Length], r.offset + int(start), true
}

// without removes an item from a list, in place.
func without[T comparable](list []T, item T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == item })
}
