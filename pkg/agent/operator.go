package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/ipoib"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

// lastWrite is how long an ending capture waits for its reader to take a whole packet.
const lastWrite = time.Second

// An inspector is the part of a partition that operators' requests use.
type inspector interface {
	Capture(context.Context, io.Writer, int) (missed uint64, _ error)
	ProbePeer(context.Context, netip.Addr) (ipoib.LinkAddr, error)
}

// inspect answers CAPTURE and PROBE. Neither keeps the partition open.
func (a *Agent) inspect(ctx context.Context, verb api.Verb, target *api.Target, file *os.File) (json.RawMessage, error) {
	site, _ := a.site(partition.Key{GUID: target.GUID, PKey: target.PKey.Full()})
	if site == nil {
		return nil, api.Errorf(api.CodeNoPort, "partition %s has no pod on port %s: see `ib-agent status`", target.PKey, target.GUID)
	}
	if verb == api.Capture {
		missed, err := capture(ctx, site.plumbing, file, target.SnapLen)
		switch {
		case a.ctx.Err() != nil:
			return nil, a.ctx.Err() // the caller must not take it for the end that it asked for
		case errors.Is(err, os.ErrDeadlineExceeded):
			return nil, errors.New("the capture's reader was slow, so the last packet is cut short")
		case err != nil:
			return nil, err
		}
		return json.Marshal(missed)
	}
	holder, err := site.plumbing.ProbePeer(ctx, target.Peer)
	if err != nil {
		return nil, err
	}
	return json.Marshal(holder)
}

// capture writes through Go's poller, so that a reader who has stopped cannot keep
// the agent from closing.
func capture(ctx context.Context, from inspector, file *os.File, snapLen int) (missed uint64, err error) {
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return 0, errors.Join(err, unix.Close(fd))
	}
	out := os.NewFile(uintptr(fd), "the capture")
	defer out.Close()
	defer context.AfterFunc(ctx, func() { _ = out.SetWriteDeadline(time.Now().Add(lastWrite)) })()
	return from.Capture(ctx, out, snapLen)
}

// Capture has the agent of a run directory capture a partition into out until ctx
// ends. It returns how many packets were missed because out was slow.
func Capture(ctx context.Context, runDir string, key partition.Key, snapLen int, out io.Writer) (missed uint64, err error) {
	// The agent gets a pipe, so that neither a slow disk nor the page cache is its burden.
	from, to, err := os.Pipe()
	if err != nil {
		return 0, err
	}
	copied := make(chan error, 1)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		_, err := io.Copy(out, from)
		cancel()
		copied <- errors.Join(err, from.Close())
	}()
	request := api.Request{Verb: api.Capture, Target: &api.Target{GUID: key.GUID, PKey: key.PKey, SnapLen: snapLen}}
	response, err := clientOf(runDir).Hold(ctx, request, to)
	to.Close()
	if err := <-copied; err != nil {
		return 0, fmt.Errorf("write the capture: %w", err)
	}
	if errors.Is(err, api.ErrAgentDown) {
		return 0, errors.New("the capture has ended early, because the agent stopped or handed over: start it again")
	} else if err != nil {
		return 0, err
	}
	err = json.Unmarshal(response.Report, &missed)
	return missed, err
}

// ProbePeer has the agent of a run directory send a datagram of the full MTU to a host.
func ProbePeer(runDir string, key partition.Key, peer netip.Addr) (holder ipoib.LinkAddr, err error) {
	response, err := clientOf(runDir).Call(api.Request{Verb: api.Probe, Target: &api.Target{GUID: key.GUID, PKey: key.PKey, Peer: peer}}, nil)
	if err != nil {
		return holder, err
	}
	err = json.Unmarshal(response.Report, &holder)
	return holder, err
}

// SelectorOf returns the keys of a network that choose its port.
func SelectorOf(network *api.Network) partition.Selector { return choiceOf(network).selector }

// timed is handle with a limit on how long it may take, and a word to Config.OnRequest.
func (a *Agent) timed(ctx context.Context, request *api.Request, file *os.File, response *api.Response) (*attachment, error) {
	if request.Verb != api.Capture {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, api.WorkTimeout)
		defer cancel()
	}
	start := time.Now()
	added, err := a.handle(ctx, request, file, response)
	if a.config.OnRequest != nil {
		a.config.OnRequest(request.Verb, time.Since(start), err)
	}
	return added, err
}
