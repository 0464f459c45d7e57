package soft

import (
	"testing"
	"unsafe"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
	"github.com/ib-cni/ib-cni/pkg/undo"
)

// FuzzLink gives a card a link entry that its peer has scribbled on.
func FuzzLink(f *testing.F) {
	const lid, room = 0x11, 128
	entryBytes := func(entry *wire.Entry) []byte {
		return unsafe.Slice((*byte)(unsafe.Pointer(entry)), unsafe.Sizeof(*entry))
	}
	for _, flags := range []wire.Flags{0, wire.Reliable, wire.Global} {
		for _, part := range []wire.Extent{{Length: 10}, {Length: room + 1}, {Offset: 1<<32 - 1, Length: 2}} {
			f.Add(uint32(1), entryBytes(&wire.Entry{Packet: wire.Packet{DLID: lid, PKey: ib.DefaultPKey, Flags: flags, Parts: [2]wire.Extent{part}}}))
		}
	}
	f.Add(uint32(wire.RingSize+1), []byte{byte(wire.Spilled)})
	f.Fuzz(func(t *testing.T, produced uint32, scribble []byte) {
		var teardown undo.Stack
		defer func() { _ = teardown.Unwind() }()
		keep := func(object interface{ Close() error }, err error) {
			if err != nil {
				t.Fatal(err)
			}
			teardown.Push(object.Close)
		}
		driver, err := open(t.TempDir(), 1)
		keep(driver, err)
		d := driver.(*device)
		pd := &domain{d}
		mr, err := pd.AllocMR(2 * room)
		keep(mr, err)
		cq, _, err := d.CreateCQ(4, nil)
		keep(cq, err)
		link, file, err := wire.Create[wire.Link]()
		keep(file, err)
		defer wire.Unmap(link)

		entry := link.Entry(0)
		copy(entryBytes(entry), scribble)
		kind := map[bool]hermon.QPType{false: hermon.UD, true: hermon.RC}[entry.Packet.Flags&wire.Reliable != 0]
		qp, _, err := pd.CreateQP(kind, hermon.Depths{Send: 1, Receive: 1}, cq, cq, nil)
		keep(qp, err)
		qp.(*queuePair).attr = hermon.QPAttr{State: hermon.StateRTS, PathMTU: ib.MTU256}
		buffer := hermon.Span{Addr: uint64(uintptr(unsafe.Pointer(&mr.Bytes()[0]))), Length: room, LKey: mr.LKey()}
		if _, err := qp.PostReceive([]hermon.Receive{{Buffer: buffer}}); err != nil {
			t.Fatal(err)
		}
		entry.Packet.DestQPN ^= qp.Number()
		link.Produce(wire.Sequence(produced))

		d.mu.Lock()
		d.port.State, d.port.LID = hermon.PortActive, lid
		everything := unlimited
		more := d.consume(&peer{station: d.self, in: link}, &everything)
		d.mu.Unlock()
		var c [1]hermon.Completion
		if _, err := cq.Poll(c[:]); err != nil || more || c[0].Length > room {
			t.Errorf("packets left: %t; completion %+v; error %v", more, c[0], err)
		}
	})
}
