package soft

import (
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

type queuePair struct {
	device            *device
	domain            *domain
	kind              hermon.QPType
	number            ib.QPN
	pinned            int
	sendCQ, receiveCQ *completionQueue
	receives          *receiveQueue

	// attr.SendPSN and attr.ReceivePSN move on with the traffic.
	attr         hermon.QPAttr
	sends        sendQueue
	failNextSend bool
	requester
	nakSent bool // nothing more is said until the expected PSN arrives

	inBacklog, inTimers bool
}

func (pd *domain) CreateQP(kind hermon.QPType, depths hermon.Depths, send, receive hermon.CQDriver, srq hermon.SRQDriver) (hermon.QPDriver, hermon.Depths, error) {
	d := pd.device
	if err := d.enter(); err != nil {
		return nil, depths, err
	}
	defer d.mu.Unlock()
	number, err := d.nextQPN()
	if err != nil {
		return nil, depths, err
	}
	q := &queuePair{
		device: d, domain: pd, kind: kind, number: number,
		sendCQ: send.(*completionQueue), receiveCQ: receive.(*completionQueue),
	}
	depths.Send = roundUp(depths.Send)
	q.sends.entries = make([]request, depths.Send)
	if srq != nil {
		q.receives = srq.(*receiveQueue)
	} else {
		depths.Receive = roundUp(depths.Receive)
		q.receives = &receiveQueue{domain: pd, entries: make([]hermon.Receive, depths.Receive)}
	}
	q.pinned = (depths.Send + depths.Receive) * queueEntrySize
	if err := d.pin(q.pinned); err != nil {
		return nil, depths, err
	}
	d.qps[number%maxQueuePairs] = q
	q.receiveCQ.receivers.Add(1)
	q.receiveCQ.listen()
	return q, depths, nil
}

// guessedContexts counts the stations that needed a context before they met a switch.
var guessedContexts atomic.Uint32

// nextQPN counts on from a random start. The low bits index d.qps, and the rest
// are a generation that keeps stale packets from the next owner of the index.
func (d *device) nextQPN() (ib.QPN, error) {
	if d.context == 0 {
		d.context = wire.Context((os.Getpid()+int(guessedContexts.Add(1)))%int(wire.MaxContext)) + 1
	}
	for range maxQueuePairs {
		d.lastSerial = (d.lastSerial + 1) % (1 << wire.SerialBits)
		if d.qps[d.lastSerial%maxQueuePairs] == nil {
			return ib.QPN(d.context)<<wire.SerialBits | d.lastSerial, nil
		}
	}
	return 0, unix.ENOMEM
}

func (q *queuePair) Number() ib.QPN { return q.number }

func (q *queuePair) Query() (hermon.QPAttr, error) {
	if err := q.device.enter(); err != nil {
		return hermon.QPAttr{}, err
	}
	defer q.device.mu.Unlock()
	return q.attr, nil
}

func (q *queuePair) Modify(attr hermon.QPAttr, mask hermon.QPMask) error {
	if err := q.device.enter(); err != nil {
		return err
	}
	defer q.device.mu.Unlock()
	q.device.catchUp()
	switch {
	case attr.State == hermon.StateReset:
		q.reset()
	case attr.State == hermon.StateError:
		q.enterError()
	case q.attr.State == hermon.StateError:
		return unix.EINVAL // it failed since the caller looked
	default:
		q.set(attr, mask)
	}
	return nil
}

func (q *queuePair) set(attr hermon.QPAttr, mask hermon.QPMask) {
	q.attr.State = attr.State
	setIf(mask&hermon.AttrPKeyIndex, &q.attr.PKeyIndex, attr.PKeyIndex)
	setIf(mask&hermon.AttrPort, &q.attr.Port, attr.Port)
	setIf(mask&hermon.AttrQKey, &q.attr.QKey, attr.QKey)
	setIf(mask&hermon.AttrRoute, &q.attr.Route, attr.Route)
	setIf(mask&hermon.AttrPathMTU, &q.attr.PathMTU, attr.PathMTU)
	setIf(mask&hermon.AttrRemoteQPN, &q.attr.RemoteQPN, attr.RemoteQPN)
	setIf(mask&hermon.AttrReceivePSN, &q.attr.ReceivePSN, attr.ReceivePSN)
	setIf(mask&hermon.AttrRNRTimer, &q.attr.RNRTimer, attr.RNRTimer)
	setIf(mask&hermon.AttrSendPSN, &q.attr.SendPSN, attr.SendPSN)
	setIf(mask&hermon.AttrAckTimeout, &q.attr.AckTimeout, attr.AckTimeout)
	setIf(mask&hermon.AttrRetries, &q.attr.Retries, attr.Retries)
	setIf(mask&hermon.AttrRNRRetries, &q.attr.RNRRetries, attr.RNRRetries)
}

func setIf[T any](masked hermon.QPMask, field *T, value T) {
	if masked != 0 {
		*field = value
	}
}

func (q *queuePair) enterError() {
	if q.attr.State == hermon.StateError {
		return
	}
	q.attr.State = hermon.StateError
	q.flushSends()
	if q.receives.shared {
		q.device.raise(hermon.Event{Kind: hermon.EventQPDrained, QPN: q.number})
	} else {
		q.flushReceives()
	}
}

// reset forgets every request and completion.
func (q *queuePair) reset() {
	q.withdraw()
	q.sendCQ.purge(q)
	q.receiveCQ.purge(q)
	for i := q.sends.head; i < q.sends.tail; i++ {
		if q.sends.at(i).signaled {
			q.sendCQ.awaited--
		}
	}
	q.sends = sendQueue{entries: q.sends.entries}
	if rq := q.receives; !rq.shared {
		rq.head, rq.held = rq.tail, 0
	}
	q.attr, q.requester, q.nakSent, q.failNextSend = hermon.QPAttr{}, requester{}, false, false
}

func (q *queuePair) Close() error {
	d := q.device
	d.mu.Lock()
	defer d.mu.Unlock()
	q.reset()
	d.qps[q.number%maxQueuePairs] = nil
	q.receiveCQ.receivers.Add(-1)
	d.unpin(q.pinned)
	return nil
}

type addressHandle struct{ route hermon.Route }

func (pd *domain) CreateAH(route hermon.Route) (hermon.AHDriver, error) {
	if pd.device.failed.Load() {
		return nil, errFailed
	}
	return &addressHandle{route}, nil
}

func (*addressHandle) Close() error { return nil }
