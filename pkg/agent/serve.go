package agent

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"os"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/ib-cni/ib-cni/pkg/api"
	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ipam"
	"github.com/ib-cni/ib-cni/pkg/partition"
)

const (
	// transferTimeout bounds the reading of a request and the writing of a response.
	transferTimeout = 10 * time.Second
	acceptBackoff   = 100 * time.Millisecond
)

func (a *Agent) accept() {
	for {
		leave := a.gate.enter(a.ctx)
		if leave == nil {
			return
		}
		conn, err := a.listener.AcceptUnix()
		if err == nil {
			a.running.Go(func() { a.serve(conn, leave) })
			continue
		}
		if leave(); errors.Is(err, net.ErrClosed) {
			return
		} else if !errors.Is(err, os.ErrDeadlineExceeded) { // which is how a handover gets us out
			a.config.Log.WithError(err).Warn("Cannot accept a call")
			time.Sleep(acceptBackoff)
		}
	}
}

// serve answers the one request of a connection.
func (a *Agent) serve(conn *net.UnixConn, leaveGate func()) {
	defer leaveGate()
	defer conn.Close()
	ctx, cancel := context.WithCancel(a.ctx)
	defer cancel()
	defer context.AfterFunc(a.ctx, func() { _ = conn.CloseRead() })()

	var response api.Response
	var added *attachment
	request, namespace, err := readRequest(conn)
	if err == nil {
		if request.Verb == api.Capture { // it changes nothing, and may last for ever
			leaveGate()
		}
		a.running.Go(func() {
			// A client sends nothing more, so the read ends when it hangs up.
			_, _ = conn.Read(make([]byte, 1))
			cancel()
		})
		added, err = a.timed(ctx, request, namespace, &response)
		// The descriptor would keep the pod's namespace alive.
		namespace.Close()
	}
	if err != nil {
		if a.ctx.Err() != nil {
			return // the plugin treats a hang-up as an agent that is down
		}
		response.Error = api.Typed(err, errorCode(err))
	}
	err = errors.Join(conn.SetWriteDeadline(time.Now().Add(transferTimeout)), api.WriteResponse(conn, response))
	if err != nil && added != nil {
		a.discard(added, "the plugin hung up during ADD")
	}
}

func readRequest(conn *net.UnixConn) (*api.Request, *os.File, error) {
	if err := errors.Join(checkPeer(conn), conn.SetReadDeadline(time.Now().Add(transferTimeout))); err != nil {
		return nil, nil, err
	}
	request, namespace, err := api.ReadRequest(conn)
	_ = conn.SetReadDeadline(time.Time{}) // it worked a moment ago
	return request, namespace, err
}

// handle carries out a request, and returns the attachment if it made one.
func (a *Agent) handle(ctx context.Context, request *api.Request, namespace *os.File, response *api.Response) (added *attachment, err error) {
	if request.Version < api.OldestVersion || request.Version > api.Version {
		return nil, api.Errorf(api.CodeProtocol, "the caller speaks version %d and ib-agent versions %d to %d: install both from the same release",
			request.Version, api.OldestVersion, api.Version)
	}
	switch verb := request.Verb; {
	case verb == api.Add && request.Network != nil && namespace != nil:
		if added, err = a.add(ctx, request, namespace); err != nil {
			a.logFor(request.Key, request.Pod).WithError(err).Warn("ADD failed")
			if a.config.Cluster != nil && !errors.Is(ctx.Err(), context.Canceled) {
				a.config.Cluster.Refused(request, api.Typed(err, errorCode(err)))
			}
			return nil, err
		}
		response.Attachment = added.result()
	case verb == api.Del:
		err = a.del(ctx, request.Key.ID())
	case verb == api.Check && namespace != nil:
		err = a.check(ctx, request, namespace)
	case verb == api.Status && request.Network != nil:
		err = a.status(request.Network)
	case verb == api.GC:
		err = a.collect(ctx, request.Key.Network, request.Keep)
	case verb == api.Report:
		response.Report, err = json.Marshal(a.Report())
	case request.Target != nil && (verb == api.Capture && namespace != nil || verb == api.Probe && request.Target.Peer.IsValid()):
		response.Report, err = a.inspect(ctx, verb, request.Target, namespace)
	default:
		err = api.Errorf(api.CodeProtocol, "the request %.20q is unknown or incomplete: install the plugin and ib-agent from the same release", verb)
	}
	return added, err
}

// errorCode returns the CNI code for an error of the packages below.
func errorCode(err error) uint {
	switch {
	case isConflict(err), errors.Is(err, ipam.ErrTaken):
		return api.CodeAddressInUse
	case errors.Is(err, ipam.ErrExhausted):
		return api.CodeExhausted
	case errors.Is(err, hermon.ErrNoDevice), errors.Is(err, hermon.ErrNoPKey):
		return api.CodeNoPort
	case errors.Is(err, hermon.ErrMemlock), errors.Is(err, hermon.ErrLimit):
		return api.CodeResources
	case errors.Is(err, partition.ErrInvalid):
		return types.ErrInvalidNetworkConfig
	case errors.Is(err, partition.ErrNoNamespace):
		return types.ErrInvalidNetNS
	case errors.Is(err, partition.ErrTryLater), errors.Is(err, context.DeadlineExceeded):
		return types.ErrTryAgainLater
	}
	return types.ErrInternal
}
