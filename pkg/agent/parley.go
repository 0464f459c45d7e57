package agent

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/partition"
)

// Two agents on one run directory talk on its handover socket:
//
//	old                         new
//	greeting ─────────────────▶ hangs up if it is the older
//	holds calls, drains  ◀───── request
//	legacy, for each partition ▶
//	held (or busy) ───────────▶ adopts, opens queue pairs, joins, finds paths
//	stops reading        ◀───── pause    ⎫ for each
//	paused ───────────────────▶ reads    ⎭ partition
//	lets go for good     ◀───── done
//	yours ────────────────────▶ serves
//
// Whoever gives up hangs up. Until "yours" is sent, the old agent then carries on.
type step string

const (
	stepGreeting step = "greeting"
	stepRequest  step = "request" // with a pidfd; see fence.go
	stepLegacy   step = "legacy"  // with the uplink's sockets
	stepHeld     step = "held"
	stepBusy     step = "busy"
	stepPause    step = "pause"
	stepPaused   step = "paused"
	stepDone     step = "done"
	stepYours    step = "yours" // with both listening sockets
)

// Unknown fields are ignored, so adding one needs no new version. A release that
// changes the steps or the uplink's shared memory raises parleyVersion, and goes on
// speaking the one before, in both roles. The greeting never changes.
const (
	parleyVersion       = 1
	oldestParleyVersion = 1
)

const (
	handoverSocketName = "next.sock" // no longer than the plugin's, whose path is checked
	maxRemark          = 64 << 20
	maxDescriptors     = 253 // SCM_MAX_FD
)

// A remark is one message: its length in four big-endian bytes, which bring the
// descriptors, and then JSON.
type remark struct {
	Step step `json:"step"`

	// The greeting gives a range of versions, and the request picks one.
	Version       int    `json:"version,omitempty"`
	OldestVersion int    `json:"oldestVersion,omitempty"`
	Generation    uint64 `json:"generation,omitempty"`
	Release       string `json:"release,omitempty"`

	Legacy    *partition.Legacy `json:"legacy,omitempty"`
	Books     []bookLegacy      `json:"books,omitempty"`
	Partition partition.Key     `json:"partition,omitzero"`

	fds []int
}

// errInterrupted marks a handover that the other agent did not see through.
var errInterrupted = errors.New("the other agent broke off the handover")

// A parley is one end of a connection between two agents.
type parley struct{ *net.UnixConn }

func dialAgent(runDir string) (parley, error) {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: filepath.Join(runDir, handoverSocketName)})
	return parley{conn}, err
}

func (p parley) say(r remark) error {
	body, err := json.Marshal(r)
	if err != nil {
		return err
	}
	var control []byte
	if len(r.fds) > 0 {
		control = unix.UnixRights(r.fds...)
	}
	err = p.SetWriteDeadline(time.Now().Add(transferTimeout))
	if err == nil {
		_, _, err = p.WriteMsgUnix(binary.BigEndian.AppendUint32(nil, uint32(len(body))), control, nil)
	}
	if err == nil {
		_, err = p.Write(body)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", errInterrupted, err)
	}
	return nil
}

// hasSpoken reports whether there is a remark to hear, or a hang-up.
func (p parley) hasSpoken() bool {
	fds, err := rawFDs(p)
	if err != nil {
		return true
	}
	ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fds[0]), Events: unix.POLLIN}}, 0)
	return ready > 0
}

// hear returns the next remark, whose descriptors are the caller's.
func (p parley) hear(patience time.Duration) (remark, error) {
	if err := p.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return remark{}, err
	}
	var header [4]byte
	control := make([]byte, unix.CmsgSpace(4*maxDescriptors))
	n, controlLen, flags, _, err := p.ReadMsgUnix(header[:], control)
	if err != nil {
		return remark{}, fmt.Errorf("%w: %w", errInterrupted, err)
	}
	fds := receivedFDs(control[:controlLen])
	var r remark
	if flags&unix.MSG_CTRUNC != 0 {
		err = errors.New("no room for the other agent's descriptors: raise the limit of open files")
	} else {
		r, err = readRemark(header[:n], p)
	}
	if err != nil {
		closeFDs(fds)
		return remark{}, err
	}
	r.fds = fds
	return r, nil
}

// readRemark is given as much of the length as has been read.
func readRemark(start []byte, rest io.Reader) (r remark, err error) {
	var header [4]byte
	if _, err := io.ReadFull(rest, header[copy(header[:], start):]); err != nil {
		return r, fmt.Errorf("%w: %w", errInterrupted, err)
	}
	length := int64(binary.BigEndian.Uint32(header[:]))
	if length > maxRemark {
		return r, fmt.Errorf("the other agent's message of %d bytes is over the limit of %d", length, maxRemark)
	}
	body, err := io.ReadAll(io.LimitReader(rest, length))
	if err != nil || int64(len(body)) < length {
		return r, fmt.Errorf("%w: %w", errInterrupted, errors.Join(io.ErrUnexpectedEOF, err))
	}
	if err := json.Unmarshal(body, &r); err != nil {
		return r, fmt.Errorf("read the other agent's message: %w", err)
	}
	return r, nil
}

// expect is hear for a remark of one step with a number of descriptors.
func (p parley) expect(want step, fds int, patience time.Duration) (remark, error) {
	r, err := p.hear(patience)
	if err == nil && (r.Step != want || len(r.fds) != fds) {
		return remark{}, r.outOfTurn()
	}
	return r, err
}

func (r remark) outOfTurn() error {
	closeFDs(r.fds)
	return fmt.Errorf("the other agent said %.20q out of turn: stop it before starting this release", r.Step)
}

func receivedFDs(control []byte) (fds []int) {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote it
	for _, message := range messages {
		some, _ := unix.ParseUnixRights(&message)
		fds = append(fds, some...)
	}
	return fds
}

func closeFDs(fds []int) {
	for _, fd := range fds {
		unix.Close(fd)
	}
}

// rawFDs returns descriptors that stay their owners'. File.Fd would make a socket
// block, in both processes.
func rawFDs(owners ...syscall.Conn) (fds []int, err error) {
	for _, owner := range owners {
		raw, err := owner.SyscallConn()
		if err == nil {
			err = raw.Control(func(fd uintptr) { fds = append(fds, int(fd)) })
		}
		if err != nil {
			return nil, err
		}
	}
	return fds, nil
}
