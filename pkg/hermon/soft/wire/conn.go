package wire

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A message travels as JSON in chunks, since a socket limits a packet's size.
	// The first byte of each says whether more follow.
	chunkSize  = 8 << 10
	maxMessage = 64 << 20

	offerLimit = 4096
	sendLimit  = offerLimit + 4*MaxStations

	flushTimeout = time.Second
	// AnswerTimeout is how long a switch that has stopped is waited for.
	AnswerTimeout = 10 * time.Second
)

// A Conn is one end of a connection to the switch. Sending never blocks, so
// neither end can hold the other up. One goroutine at a time may receive.
type Conn struct {
	socket  *net.UnixConn
	outbox  Queue[Message]
	flushed chan struct{}
	chunk   [1 + chunkSize]byte
}

// NewConn takes over a socket.
func NewConn(socket *net.UnixConn) *Conn {
	c := &Conn{socket: socket, flushed: make(chan struct{})}
	go c.flush()
	return c
}

// Send queues a message, whose files remain the caller's. Rather than lose one,
// it breaks the connection, and the station starts afresh.
func (c *Conn) Send(m Message) {
	if !c.queue(m, sendLimit) {
		_ = c.socket.Close() // Receive reports it
	}
}

// Offer queues a message that may be lost, unless the other end is far behind.
func (c *Conn) Offer(m Message) bool { return c.queue(m, offerLimit) }

func (c *Conn) queue(m Message, limit int) bool {
	files := m.Files
	m.Files = nil
	for _, fd := range files {
		if own, err := fd.Dup(); err == nil {
			m.Files = append(m.Files, own)
		}
	}
	queued := len(m.Files) == len(files) && c.outbox.Push(m, limit)
	if !queued {
		CloseAll(m.Files)
	}
	return queued
}

func (c *Conn) flush() {
	defer close(c.flushed)
	for m, ok := c.outbox.Pop(); ok; m, ok = c.outbox.Pop() {
		if c.write(&m) != nil {
			// Only for writing: the last words of a peer that has left are still to be read.
			_ = c.socket.CloseWrite()
		}
		CloseAll(m.Files)
	}
}

func (c *Conn) write(m *Message) error {
	text, err := json.Marshal(m)
	var rights []byte
	if len(m.Files) > 0 {
		fds := make([]int, len(m.Files))
		for i, fd := range m.Files {
			fds[i] = int(fd)
		}
		rights = unix.UnixRights(fds...)
	}
	for ; err == nil && len(text) > 0; rights = nil {
		size, more := len(text), byte(0)
		if size > chunkSize {
			size, more = chunkSize, 1
		}
		_, _, err = c.socket.WriteMsgUnix(append([]byte{more}, text[:size]...), rights, nil)
		text = text[size:]
	}
	return err
}

// Receive waits for a message. The caller closes its files.
func (c *Conn) Receive() (m Message, err error) {
	text, files, err := c.read()
	if err == nil {
		m, err = decode(text, files)
	}
	if err != nil {
		CloseAll(files)
		return Message{}, err
	}
	return m, nil
}

func decode(text []byte, files []FD) (Message, error) {
	m := Message{Files: files}
	if err := json.Unmarshal(text, &m); err != nil {
		return m, err
	}
	if !m.isComplete() {
		return m, fmt.Errorf("incomplete %q message", m.Kind)
	}
	return m, nil
}

func (c *Conn) read() (text []byte, files []FD, err error) {
	control := make([]byte, unix.CmsgSpace(4*StationFiles))
	for len(text) <= maxMessage && len(files) <= StationFiles {
		n, controlLen, flags, _, err := c.socket.ReadMsgUnix(c.chunk[:], control)
		if errors.Is(err, unix.ECONNRESET) {
			continue // reported once, ahead of what the peer sent before it left
		}
		if err != nil {
			return nil, files, err
		}
		files = appendRights(files, control[:controlLen])
		if n == 0 {
			return nil, files, io.EOF
		}
		if flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0 {
			return nil, files, errors.New("a message was cut short: is `ulimit -n` too low?")
		}
		if text = append(text, c.chunk[1:n]...); c.chunk[0] == 0 {
			return text, files, nil
		}
	}
	return nil, files, errors.New("a message is too large")
}

func appendRights(files []FD, control []byte) []FD {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote them
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i])
		for _, fd := range fds {
			files = append(files, FD(fd))
		}
	}
	return files
}

// Ask sends the first message of a conversation and waits for the answer.
func (c *Conn) Ask(m Message) (Message, error) {
	c.Send(m)
	giveUp := time.AfterFunc(AnswerTimeout, c.Interrupt)
	defer giveUp.Stop()
	return c.Receive()
}

// Interrupt makes Receive fail, now and from now on.
func (c *Conn) Interrupt() {
	_ = c.socket.SetReadDeadline(time.Now()) // a closed socket fails Receive too
}

// Close hangs up, after a short wait for the other end to take what is queued.
func (c *Conn) Close() {
	c.outbox.Close()
	_ = c.socket.SetWriteDeadline(time.Now().Add(flushTimeout))
	<-c.flushed
	_ = c.socket.Close() // Send may have done so
}
