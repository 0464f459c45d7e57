package soft

import (
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	ackTimeoutUnit = 4096 * time.Nanosecond
	// patience is the shortest ack timeout while the receiver has yet to look at a
	// packet. A card answers however busy its host is; a process may have to wait
	// for a processor.
	patience = 250 * time.Millisecond
)

// rnrWaits holds the wait for each RNR timer code, in units of 10 µs.
var rnrWaits = [32]time.Duration{
	65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192,
	256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
}

// A requester is a queue pair's account of what it has sent.
type requester struct {
	inFlight int // packets on links that point at its buffers
	furthest int // the most that sends.next has been

	retries, rnrRetries uint8 // used since the last progress
	resumeAt            time.Duration
	waitingSince        time.Duration // zero until a tick sees it wait
}

// packetCount returns how many PSNs a message uses up.
func packetCount(length int, mtu ib.MTU) int { return max(1, (length+mtu.Bytes()-1)/mtu.Bytes()) }

func psnDistance(from, to ib.PSN) ib.PSN { return (to - from) & ib.MaxPSN }

// respond is the receiving end of a connection.
func (d *device) respond(a *arrival) (settled bool) {
	q := d.addressee(a, hermon.RC)
	if q == nil || !q.admits(a) {
		return true
	}
	answer := wire.State{Expected: q.attr.ReceivePSN, RNRTimer: q.attr.RNRTimer}
	var refusal wire.Drop
	switch ahead := psnDistance(answer.Expected, a.PSN); {
	case ahead > ib.MaxPSN/2:
		answer.Stage, refusal = wire.Accepted, wire.DropDuplicate
	case ahead > 0 && q.nakSent:
		d.drop(wire.DropSequence)
		return true
	case ahead > 0:
		answer.Stage, refusal = wire.OutOfSequence, wire.DropSequence
	case a.PathMTU != q.attr.PathMTU && a.Length() > min(a.PathMTU, q.attr.PathMTU).Bytes():
		answer.Stage, refusal = wire.InvalidRequest, wire.DropMalformed
	case q.receives.isEmpty():
		answer.Stage, refusal = wire.NotReady, wire.DropNoReceive
	default:
		return q.acceptMessage(a)
	}
	if !a.claim(answer) {
		return false
	}
	d.drop(refusal)
	q.nakSent = q.nakSent || answer.Stage != wire.Accepted
	if answer.Stage == wire.InvalidRequest {
		d.raise(hermon.Event{Kind: hermon.EventQPFailed, QPN: q.number})
		q.enterError()
	}
	return true
}

func (q *queuePair) acceptMessage(a *arrival) (settled bool) {
	l := q.land(a)
	answer := wire.State{Stage: wire.OperationFailed, Expected: q.attr.ReceivePSN}
	switch l.status {
	case hermon.StatusSuccess:
		answer.Stage = wire.Accepted
		answer.Expected = (answer.Expected + ib.PSN(packetCount(a.Length(), q.attr.PathMTU))) & ib.MaxPSN
	case hermon.StatusLocalLength:
		answer.Stage = wire.InvalidRequest
	}
	if !a.claim(answer) {
		q.receives.putBack()
		return false
	}
	q.attr.ReceivePSN, q.nakSent = answer.Expected, false
	l.complete(a)
	return true
}

// hear is the sending end: it takes in the answer to one packet.
func (q *queuePair) hear(answer wire.State) {
	sq := &q.sends
	if answer.Stage < wire.Accepted || sq.head >= q.furthest {
		return
	}
	oldest := sq.at(sq.head).psn
	acked := psnDistance(oldest, answer.Expected)
	if acked > psnDistance(oldest, sq.at(q.furthest-1).end) {
		return // it speaks of packets that we never sent
	}
	for sq.head < q.furthest && psnDistance(oldest, sq.at(sq.head).end) <= acked {
		q.completeSend(hermon.StatusSuccess)
		q.retries, q.rnrRetries, q.waitingSince = 0, 0, 0
	}
	if sq.head == q.furthest {
		return
	}
	switch answer.Stage {
	case wire.NotReady:
		if q.attr.RNRRetries != hermon.RetryForever && q.rnrRetries >= q.attr.RNRRetries {
			q.failSend(hermon.StatusRNRRetryExceeded)
			return
		}
		q.rnrRetries++
		q.retries, q.resumeAt = 0, now()+rnrWaits[answer.RNRTimer%32]*10*time.Microsecond
		q.goBack()
	case wire.OutOfSequence:
		q.retry()
	case wire.InvalidRequest:
		q.failSend(hermon.StatusRemoteInvalid)
	case wire.OperationFailed:
		q.failSend(hermon.StatusRemoteOperation)
	}
}

func (q *queuePair) retry() {
	if q.retries >= q.attr.Retries {
		q.failSend(hermon.StatusRetryExceeded)
		return
	}
	q.retries++
	q.goBack()
}

// goBack sends everything again from the oldest unacknowledged message.
func (q *queuePair) goBack() {
	q.withdraw()
	q.sends.next, q.waitingSince = q.sends.head, 0
	q.device.schedule(q)
}

// checkAckTimer is called at each tick while a connection has sends outstanding.
func (q *queuePair) checkAckTimer(now time.Duration) {
	timeout := ackTimeoutUnit << q.attr.AckTimeout
	if q.inFlight > 0 || q.sends.next == q.sends.head {
		timeout = max(timeout, patience)
	}
	if q.waitingSince == 0 {
		q.waitingSince = max(now, q.resumeAt, q.sends.at(q.sends.head).due)
	} else if q.attr.AckTimeout != 0 && now-q.waitingSince >= timeout {
		q.retry()
	}
}
