package api

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"
)

const (
	// WorkTimeout is how long the agent works on a request before it gives up.
	WorkTimeout = 30 * time.Second
	// callTimeout leaves the agent time to say why it gave up.
	callTimeout = WorkTimeout + 10*time.Second
	redialEvery = 10 * time.Millisecond
)

// ErrAgentDown says that no agent took the request, or that it ended before it
// answered.
var ErrAgentDown = errors.New("ib-agent is not running")

// A Client calls an agent, with one connection per call.
type Client struct {
	Socket string
	// Patience is how long to wait for an agent that is starting.
	Patience time.Duration
	// Meanwhile, if set, runs while the agent works on a Call.
	Meanwhile func()
}

// Call sends a request, with a pod's network namespace unless that is nil. The
// agent's refusals are returned as errors.
func (c Client) Call(request Request, namespace *os.File) (*Response, error) {
	conn, err := c.dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return c.exchange(conn, request, namespace, c.Meanwhile)
}

// exchange calls sent between the request and the response.
func (c Client) exchange(conn *net.UnixConn, request Request, file *os.File, sent func()) (*Response, error) {
	if err := conn.SetDeadline(time.Now().Add(callTimeout)); err != nil {
		return nil, err
	}
	request.Version = Version
	// An agent that refuses a caller may answer and hang up before it is written to.
	if err := writeRequest(conn, request, file); err != nil && !errors.Is(err, unix.EPIPE) {
		return nil, c.explain(err)
	}
	if sent != nil {
		sent()
	}
	response, err := readResponse(conn)
	if err != nil {
		return nil, c.explain(err)
	}
	if response.Error != nil {
		return nil, response.Error
	}
	return response, nil
}

// Delete removes an attachment, or leaves that to the next agent if none runs.
func (c Client) Delete(key Key) error {
	request := Request{Verb: Del, Key: key}
	if _, err := c.Call(request, nil); !errors.Is(err, ErrAgentDown) {
		return err
	}
	runDir, id := filepath.Dir(c.Socket), key.ID()
	err := os.Rename(id.File(runDir, RecordSuffix), id.File(runDir, TombstoneSuffix))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return Errorf(types.ErrIOFailure, "leave the deletion to the next ib-agent: %v", err)
	}
	// An agent listens before it reads its records. So one that has just started and
	// missed the tombstone gets this call.
	if _, err := c.Call(request, nil); !errors.Is(err, ErrAgentDown) {
		return err
	}
	return nil
}

func (c Client) dial() (*net.UnixConn, error) {
	for start := time.Now(); ; time.Sleep(redialEvery) {
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: c.Socket})
		switch {
		case err == nil:
			return conn, nil
		case errors.Is(err, fs.ErrPermission):
			return nil, Errorf(CodeDenied, "only root may use ib-agent's socket %s: run as root", c.Socket)
		case errors.Is(err, unix.EAGAIN): // the backlog is full
			if time.Since(start) >= callTimeout {
				return nil, c.explain(os.ErrDeadlineExceeded)
			}
		case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.ENOTDIR):
			if time.Since(start) >= c.Patience {
				return nil, fmt.Errorf("%w: nothing listens on %s: start it with `ib-agent run`, or check its pod or service on this node", ErrAgentDown, c.Socket)
			}
		default:
			return nil, Errorf(types.ErrIOFailure, "reach ib-agent: %v", err)
		}
	}
}

func (c Client) explain(err error) error {
	if _, typed := errors.AsType[*types.Error](err); typed {
		return err
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return Errorf(types.ErrTryAgainLater, "ib-agent did not answer on %s within %v: see its log", c.Socket, callTimeout)
	}
	return fmt.Errorf("%w: it ended before it answered on %s (%w): see its log", ErrAgentDown, c.Socket, err)
}
