package api

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"
)

// A message is its length in four big-endian bytes and then JSON. A descriptor
// travels with the first byte.
const (
	headerLen   = 4
	maxRequest  = 1 << 20
	maxResponse = 64 << 20 // a report lists every neighbour
)

// ReadRequest returns a client's request and the file sent with it, if any, which
// the caller closes.
func ReadRequest(conn *net.UnixConn) (_ *Request, _ *os.File, err error) {
	defer func() {
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = Errorf(types.ErrTryAgainLater, "no whole request came in time")
		}
	}()
	var header [headerLen]byte
	control := make([]byte, unix.CmsgSpace(4))
	n, controlLen, _, _, err := conn.ReadMsgUnix(header[:], control)
	if err != nil {
		return nil, nil, err
	}
	file := receivedFile(control[:controlLen])
	request := new(Request)
	if _, err = io.ReadFull(conn, header[n:]); err == nil {
		err = readBody(conn, header, maxRequest, request)
	}
	if err != nil {
		file.Close()
		return nil, nil, err
	}
	return request, file, nil
}

// WriteResponse answers a client.
func WriteResponse(conn io.Writer, response Response) error {
	response.Version = Version
	message, err := encode(response, maxResponse)
	if err == nil {
		_, err = conn.Write(message)
	}
	return err
}

func writeRequest(conn *net.UnixConn, request Request, file *os.File) error {
	message, err := encode(request, maxRequest)
	if err != nil {
		return err
	}
	var control []byte
	if file != nil {
		control = unix.UnixRights(int(file.Fd()))
	}
	n, _, err := conn.WriteMsgUnix(message, control, nil)
	if err == nil && n < len(message) {
		_, err = conn.Write(message[n:])
	}
	return err
}

func readResponse(conn io.Reader) (*Response, error) {
	var header [headerLen]byte
	if _, err := io.ReadFull(conn, header[:]); err != nil {
		return nil, err
	}
	response := new(Response)
	return response, readBody(conn, header, maxResponse, response)
}

func encode[M Request | Response](message M, limit int) ([]byte, error) {
	body, err := json.Marshal(message)
	if err != nil {
		return nil, err
	}
	if len(body) > limit {
		return nil, tooLong(int64(len(body)), limit)
	}
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...), nil
}

func readBody[M Request | Response](conn io.Reader, header [headerLen]byte, limit int, message *M) error {
	length := int64(binary.BigEndian.Uint32(header[:]))
	if length > int64(limit) {
		return tooLong(length, limit)
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(conn, body); err != nil {
		return err
	}
	if err := json.Unmarshal(body, message); err != nil {
		return Errorf(CodeProtocol, "unreadable message: %v", err)
	}
	return nil
}

func tooLong(length int64, limit int) error {
	return Errorf(CodeProtocol, "a message of %d bytes is over the limit of %d", length, limit)
}

// receivedFile returns the first descriptor and closes any others.
func receivedFile(control []byte) (file *os.File) {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote it
	for _, message := range messages {
		fds, _ := unix.ParseUnixRights(&message)
		for _, fd := range fds {
			if file == nil {
				file = os.NewFile(uintptr(fd), fmt.Sprint("received descriptor ", fd))
			} else {
				unix.Close(fd)
			}
		}
	}
	return file
}
