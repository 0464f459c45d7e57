//go:build system

package uplink

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/bits"
	"runtime"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/offload"
)

// A wire is a veth pair in a namespace of its own: a group at one end, and a plain
// packet socket at the other. Frames cross it within the call that sends them.
type wire struct {
	*Group
	t             testing.TB
	far, farIndex int
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newWire(t testing.TB, workers int) *wire {
	runtime.LockOSThread() // for good: the thread ends with the test
	must(t, unix.Unshare(unix.CLONE_NEWNET))
	must(t, netlink.LinkAdd(&netlink.Veth{Name: "near", MTU: 65520, PeerName: "far"}))
	index := make(map[string]int)
	for _, name := range []string{"near", "far"} {
		link, err := netlink.LinkByName(name)
		must(t, err)
		must(t, netlink.LinkSetIP6AddrGenMode(link, 1)) // none, so the kernel says nothing
		must(t, errors.Join(netlink.LinkSetGSOMaxSize(link, 480<<10), netlink.LinkSetGSOIPv4MaxSize(link, 480<<10), netlink.LinkSetUp(link)))
		index[name] = link.Attrs().Index
	}
	group, err := Open(index["near"], workers)
	must(t, err)
	t.Cleanup(func() { must(t, group.Close()) })
	far, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	t.Cleanup(func() { unix.Close(far) })
	must(t, unix.Bind(far, &unix.SockaddrLinklayer{Protocol: bits.ReverseBytes16(unix.ETH_P_IP), Ifindex: index["far"]}))
	return &wire{group, t, far, index["far"]}
}

// A datagram is what the tests tell UDP frames apart by.
type datagram struct {
	sender byte
	port   uint16
	number uint32
	size   int
}

func (d datagram) frame() []byte {
	frame := make([]byte, d.size)
	copy(frame, []byte{2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 8, 0, 0x45, 23: unix.IPPROTO_UDP, 26: 10, 29: d.sender, 30: 10, 33: 200})
	binary.BigEndian.PutUint16(frame[34:], d.port)
	binary.BigEndian.PutUint32(frame[d.size-4:], d.number)
	return frame
}

func (w *wire) send(d datagram) {
	_, err := unix.Write(w.far, d.frame())
	must(w.t, err)
}

// receive reads up to limit frames.
func (w *wire) receive(s *Socket, limit int) (got []datagram) {
	for lengths := make([]int, 64); len(got) < limit; {
		frames := make([][]byte, s.Peek(lengths[:min(64, limit-len(got))]))
		if len(frames) == 0 {
			break
		}
		for i := range frames {
			frames[i] = make([]byte, lengths[i])
		}
		must(w.t, s.Read(frames))
		for _, frame := range frames {
			frame = frame[offload.HeaderLen:]
			d := datagram{frame[29], binary.BigEndian.Uint16(frame[34:]), binary.BigEndian.Uint32(frame[len(frame)-4:]), len(frame)}
			if !bytes.Equal(frame, d.frame()) {
				w.t.Fatalf("%+v has changed", d)
			}
			got = append(got, d)
		}
	}
	return got
}

const all = 1 << 20

func dropsOf(g *Group) map[string]uint64 {
	drops := make(map[string]uint64)
	for _, s := range g.Sockets {
		s.CountDrops(drops)
	}
	return drops
}

func TestSmallAndLargeFramesStayInOrder(t *testing.T) {
	w := newWire(t, 1)
	var sent, received uint32
	for round := range 3000 {
		for range round % 23 {
			w.send(datagram{sender: 1, number: sent, size: []int{60, 179, 180, 181, 1500, 40000}[sent%6]})
			sent++
		}
		for _, d := range w.receive(w.Sockets[0], 3+round%19) {
			if d.number != received {
				t.Fatalf("got frame %d, want %d", d.number, received)
			}
			received++
		}
	}
	received += uint32(len(w.receive(w.Sockets[0], all)))
	if b := w.Sockets[0].backlog; received != sent || b.total[express].Load()|b.total[bulk].Load() != 0 {
		t.Errorf("received %d of %d, and the backlog is %d and %d", received, sent, b.total[express].Load(), b.total[bulk].Load())
	}
}

func TestQuietSenderLosesNothingAndGoesFirst(t *testing.T) {
	w := newWire(t, 1)
	const flood, quiet = 20000, 200
	for number := range uint32(flood) {
		w.send(datagram{sender: byte(1 + number%3), number: number, size: 100 + 1300*int(number%2)})
	}
	for number := range uint32(quiet) {
		w.send(datagram{sender: 9, number: number, size: 100})
	}
	got, fromQuiet := w.receive(w.Sockets[0], all), 0
	for position, d := range got {
		if d.sender == 9 {
			if fromQuiet++; fromQuiet == 1 && position > 50 {
				t.Errorf("its first frame waited behind %d others", position)
			}
		}
	}
	if lost := dropsOf(w.Group)["uplink_overflow"]; fromQuiet != quiet || lost == 0 || int(lost)+len(got) != flood+quiet {
		t.Errorf("%d of the quiet sender's %d arrived; in all %d arrived and %d are counted as lost", fromQuiet, quiet, len(got), lost)
	}
}

func TestManySendersLeaveRoomForAQuietOne(t *testing.T) {
	const senders, quiet = 250, 255
	for _, workers := range []int{1, 4} {
		for _, size := range []int{100, 4000, 65000} {
			w := newWire(t, workers)
			for number := range uint32(40 * senders) {
				w.send(datagram{sender: byte(number % senders), number: number, size: size})
			}
			w.send(datagram{sender: quiet, size: 100})
			arrived := slices.ContainsFunc(w.Sockets, func(s *Socket) bool {
				return slices.ContainsFunc(w.receive(s, layoutFor(workers).slots(express)), func(d datagram) bool { return d.sender == quiet })
			})
			if !arrived {
				t.Errorf("with %d workers, its frame was lost or put behind those of %d bytes", workers, size)
			}
		}
	}
}

func TestFlowsSpreadOverWorkers(t *testing.T) {
	w := newWire(t, 4)
	for number := range uint32(800) {
		w.send(datagram{sender: 1, port: uint16(40000 + 2*(number%100)), number: number, size: 100})
	}
	workerOf := make(map[uint16]int)
	for worker, s := range w.Sockets {
		got := w.receive(s, all)
		if len(got) < 80 {
			t.Errorf("worker %d got %d of 800 frames", worker, len(got))
		}
		for _, d := range got {
			if other, seen := workerOf[d.port]; seen && other != worker {
				t.Fatalf("flow %d is on workers %d and %d", d.port, other, worker)
			}
			workerOf[d.port] = worker
		}
	}
}

func TestHeirGoesOnWhereTheOwnerStopped(t *testing.T) {
	w := newWire(t, 1)
	for number := range uint32(100) {
		w.send(datagram{sender: 1, number: number, size: 1000})
	}
	var copies []int
	for _, fd := range w.FDs() {
		duplicate, err := unix.Dup(fd)
		must(t, err)
		copies = append(copies, duplicate)
	}
	heir, err := Inherit(copies)
	must(t, err)
	defer heir.Close()
	w.receive(w.Sockets[0], 40)
	if got := w.receive(heir.Sockets[0], all); len(got) != 60 || got[0].number != 40 {
		t.Errorf("the heir got %v", got)
	}
}

func TestFrameOfAnyLengthIsReadOrCounted(t *testing.T) {
	for _, workers := range []int{1, 4} {
		w := newWire(t, workers)
		sent := 0
		for _, start := range [][]byte{
			{0x08, 0x00, 0x4f, 11: unix.IPPROTO_TCP}, {0x08, 0x06},
			{0x86, 0xdd, 0x60, 8: unix.IPPROTO_UDP}, {0x86, 0xdd, 0x60, 42: unix.IPPROTO_TCP},
		} {
			for length := 14; length < 90; length++ {
				frame := make([]byte, 90)
				copy(frame[12:], start)
				_, err := unix.Write(w.far, frame[:length])
				must(t, err)
				sent++
			}
		}
		_, err := unix.Write(w.far, []byte{12: 0x81, 15: 5, 16: 0x08, 59: 0})
		must(t, err)
		waiting := 0
		for _, s := range w.Sockets {
			waiting += s.Peek(make([]int, 2*sent))
		}
		if drops := dropsOf(w.Group); waiting != sent || drops["vlan_tagged"] != 1 {
			t.Errorf("with %d workers, %d of %d frames wait, and the drops are %v", workers, waiting, sent, drops)
		}
	}
}

func TestSupersededFramesAreCounted(t *testing.T) {
	w := newWire(t, 1)
	const sent, read = 20000, 40
	for number := range uint32(sent) {
		w.send(datagram{sender: 1, number: number, size: 1000})
	}
	w.receive(w.Sockets[0], read)
	near, err := netlink.LinkByName("near")
	must(t, err)
	fresh, err := Open(near.Attrs().Index, 1)
	must(t, err)
	defer fresh.Close()
	fresh.Supersede(w.Group)
	if drops := dropsOf(fresh); drops["upgrade_failed"] == 0 || drops["upgrade_failed"]+drops["uplink_overflow"] != sent-read {
		t.Errorf("%d frames were not read, and the drops are %v", sent-read, drops)
	}
}

func TestWriteGoesOnPastARefusedFrame(t *testing.T) {
	w := newWire(t, 1)
	header, frame := make([]byte, offload.HeaderLen), datagram{size: 3000, number: 7}.frame()
	if refused := w.Sockets[0].Write([][][]byte{{header[:3]}, {header, frame[:100], frame[100:]}}); refused != 1 {
		t.Errorf("%d frames were refused", refused)
	}
	got := make([]byte, 4000)
	n, _, err := unix.Recvfrom(w.far, got, unix.MSG_DONTWAIT)
	if err != nil || !bytes.Equal(got[:n], frame) || len(w.receive(w.Sockets[0], all)) > 0 {
		t.Errorf("got %d bytes, %v; or the frame came back", n, err)
	}
}

// The pages of this frame come to 18 pieces, one more than kernels hold by default.
func TestFrameThatTheKernelCannotHoldGoesInPieces(t *testing.T) {
	w := newWire(t, 1)
	must(t, unix.SetsockoptInt(w.far, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20))
	const payloadLen, headersLen = 15*32<<10 + 28<<10, 54
	frame := tcpFrame(headersLen + payloadLen)
	if refused := w.Sockets[0].Write([][][]byte{{frame}}); refused != 0 {
		t.Fatal("the frame was refused")
	}
	arrived := 0
	for piece := make([]byte, len(frame)); arrived < payloadLen; {
		n, _, err := unix.Recvfrom(w.far, piece, unix.MSG_DONTWAIT)
		must(t, err)
		if sequence := binary.BigEndian.Uint32(piece[38:]); int(sequence) != arrived {
			t.Fatalf("got byte %d after %d others", sequence, arrived)
		}
		arrived += n - headersLen
	}
}

// tcpFrame returns a GSO frame with its offload header.
func tcpFrame(size int) []byte {
	frame := datagram{sender: 1, size: size}.frame()
	frame[23], frame[46] = unix.IPPROTO_TCP, 5<<4
	header := make([]byte, offload.HeaderLen)
	offload.Header{NeedsChecksum: true, GSO: offload.GSOTCPv4, HeaderLen: 40, SegmentSize: 2004, ChecksumStart: 20, ChecksumOffset: 16}.Encode(header, 14)
	return append(header, frame...)
}
