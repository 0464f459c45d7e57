package hermon

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// A QPType is a transport service. QP0 and QP1 have types of their own, which
// only the kernel may create.
type QPType string

// The transport services.
const (
	UD QPType = "UD" // unreliable datagram
	RC QPType = "RC" // reliable connection
)

// Depths says how many requests a queue pair holds.
type Depths struct {
	Send    int
	Receive int // zero with a shared receive queue
}

// QPConfig describes a queue pair.
type QPConfig struct {
	Type      QPType
	Depths    Depths
	SendCQ    *CQ
	ReceiveCQ *CQ
	SRQ       *SRQ // nil for a queue pair with its own receive queue
}

// A QP is a queue pair.
type QP struct {
	object
	device  *Device
	driver  QPDriver
	granted QPConfig
	state   atomic.Uint32 // the last state that we set; the card may have failed it since

	changing sync.Mutex
	port     *Port
	groups   map[attachment]struct{}
}

// CreateQP makes a queue pair in RESET.
func (pd *PD) CreateQP(config QPConfig) (*QP, error) {
	if err := config.check(pd); err != nil {
		return nil, err
	}
	parents := []*object{&pd.object, &config.SendCQ.object, &config.ReceiveCQ.object}
	var srq SRQDriver
	if config.SRQ != nil {
		parents, srq = append(parents, &config.SRQ.object), config.SRQ.driver
	}
	qp := &QP{device: pd.device, granted: config, port: pd.device.ports[0]}
	err := qp.create("queue pair", func() (err error) {
		qp.driver, qp.granted.Depths, err = pd.driver.CreateQP(config.Type, config.Depths, config.SendCQ.driver, config.ReceiveCQ.driver, srq)
		return explainPinning("create a queue pair", err)
	}, parents...)
	if err != nil {
		return nil, err
	}
	return qp, nil
}

func (c QPConfig) check(pd *PD) error {
	limit := pd.device.info.MaxQueueDepth
	switch {
	case c.Type != UD && c.Type != RC:
		return fmt.Errorf("%w: queue pair type %q is neither UD nor RC", ErrInvalid, c.Type)
	case c.SendCQ == nil || c.ReceiveCQ == nil:
		return fmt.Errorf("%w: a queue pair needs a send CQ and a receive CQ", ErrInvalid)
	case c.SendCQ.device != pd.device || c.ReceiveCQ.device != pd.device || c.SRQ != nil && c.SRQ.device != pd.device:
		return fmt.Errorf("%w: the queues belong to another card", ErrInvalid)
	case c.SRQ != nil && c.Depths.Receive != 0:
		return fmt.Errorf("%w: a queue pair with a shared receive queue has no receive depth", ErrInvalid)
	case c.SRQ == nil:
		if err := checkSize("receive queue", c.Depths.Receive, limit); err != nil {
			return err
		}
	}
	return checkSize("send queue", c.Depths.Send, limit)
}

// OpenQP makes a queue pair and takes it to attr.State. If a step fails, nothing
// is left.
func (pd *PD) OpenQP(config QPConfig, attr QPAttr) (*QP, error) {
	qp, err := pd.CreateQP(config)
	if err != nil {
		return nil, err
	}
	if err := qp.Advance(attr); err != nil {
		_ = qp.Close() // the step's error is the one to report
		return nil, err
	}
	return qp, nil
}

// Number returns the queue pair's number, which it keeps through RESET.
func (qp *QP) Number() ib.QPN { return qp.driver.Number() }

// Granted returns what the card gave: at least the depths asked for.
func (qp *QP) Granted() QPConfig { return qp.granted }

// Query asks the card for the state and the attributes.
func (qp *QP) Query() (QPAttr, error) {
	if err := qp.checkOpen(); err != nil {
		return QPAttr{}, err
	}
	attr, err := qp.driver.Query()
	if err != nil {
		return attr, fmt.Errorf("query queue pair %s: %w", qp.Number(), err)
	}
	return attr, nil
}

// Modify makes one transition, to attr.State, and sets the attributes in mask.
func (qp *QP) Modify(attr QPAttr, mask QPMask) error {
	qp.changing.Lock()
	defer qp.changing.Unlock()
	if err := qp.checkOpen(); err != nil {
		return err
	}
	from := QPState(qp.state.Load())
	if from >= StateRTR { // only a running queue pair fails by itself
		current, err := qp.Query()
		if err != nil {
			return err
		}
		from = current.State
	}
	if err := (transition{qp.granted.Type, from, attr.State}).check(mask); err != nil {
		return err
	}
	port := qp.port
	if mask&AttrPort != 0 {
		var err error
		if port, err = qp.device.Port(attr.Port); err != nil {
			return err
		}
	}
	if err := checkAttributes(port, attr, mask); err != nil {
		return err
	}
	if err := qp.driver.Modify(attr, mask); err != nil {
		return fmt.Errorf("move queue pair %s from %s to %s: %w", qp.Number(), from, attr.State, err)
	}
	qp.port = port
	qp.state.Store(uint32(attr.State))
	return nil
}

// Advance takes the queue pair along RESET, INIT, RTR, RTS as far as attr.State,
// setting at each step the attributes that it requires.
func (qp *QP) Advance(attr QPAttr) error {
	from, goal := QPState(qp.state.Load()), attr.State
	if from > goal || goal > StateRTS {
		return fmt.Errorf("%w: %s does not lead up to %s", ErrInvalid, from, goal)
	}
	for ; from < goal; from++ {
		attr.State = from + 1
		if err := qp.Modify(attr, transitions[transition{qp.granted.Type, from, attr.State}].required); err != nil {
			return err
		}
	}
	return nil
}

// PostSend queues messages and returns how many the queue took.
func (qp *QP) PostSend(batch []Send) (int, error) {
	// ConnectX libraries do not check this, and the card's answer is undefined.
	if state := QPState(qp.state.Load()); state < StateRTS {
		return 0, fmt.Errorf("%w: cannot send in %s", ErrInvalid, state)
	}
	if qp.granted.Type == UD {
		for i := range batch {
			if batch[i].AH == nil {
				return 0, fmt.Errorf("%w: a datagram needs an address handle", ErrInvalid)
			}
		}
	}
	posted, err := qp.driver.PostSend(batch)
	return posted, explainPost(err)
}

// PostReceive offers buffers and returns how many the queue took.
func (qp *QP) PostReceive(batch []Receive) (int, error) {
	if qp.granted.SRQ != nil || QPState(qp.state.Load()) == StateReset {
		return 0, fmt.Errorf("%w: cannot post receives in RESET or beside a shared receive queue", ErrInvalid)
	}
	posted, err := qp.driver.PostReceive(batch)
	return posted, explainPost(err)
}

// Close frees the queue pair, unless it is attached to a group. Its requests are
// forgotten, and its completions that were not polled may be.
func (qp *QP) Close() error {
	err := qp.destroy(qp.driver)
	if !errors.Is(err, ErrBusy) {
		qp.state.Store(uint32(StateReset)) // in which a late post is refused
	}
	return err
}
