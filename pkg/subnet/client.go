package subnet

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/hermon"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

const (
	// A thousand agents may start at once, and all ask the same SA.
	maxInFlight = 16
	maxWaiting  = 4096

	// The first repeat is early because an SM that has just activated a port drops
	// requests until its sweep ends. A late answer to any attempt still counts.
	firstRepeat = 250 * time.Millisecond
	lastRepeat  = time.Second

	maxRedirects = 4
)

// A request is one question to the SA.
type request struct {
	method    ib.Method
	attribute ib.Attribute
	mask      ib.ComponentMask
	record    []byte
	patience  time.Duration
	// instead, if set, takes turns with method for as long as the SA is silent.
	instead ib.Method
	// allowed, if set, is asked before every attempt.
	allowed func() error
	// read, if set, takes a successful answer. After an error the request goes on.
	read func(ib.MAD) error
}

// A client exchanges MADs with the SA.
type client struct {
	port     Port
	channel  hermon.SAChannel
	log      logrus.FieldLogger
	ctx      context.Context
	cancel   context.CancelFunc
	reported func(ib.Notice)

	slots     chan struct{}
	requests  atomic.Int64 // in flight or waiting
	answers   atomic.Uint64
	redirect  atomic.Pointer[hermon.MADAddress]
	receiving sync.WaitGroup
	findByGet atomic.Bool // the last look-up of one group was answered to a Get

	mu        sync.Mutex
	lastTID   uint32
	pending   map[uint32]chan<- ib.MAD
	restarted chan struct{}
	refreshed time.Time
}

func openClient(ctx context.Context, port Port, log logrus.FieldLogger, reported func(ib.Notice)) (*client, error) {
	channel, err := port.OpenSA()
	if err != nil {
		return nil, err
	}
	c := &client{
		port: port, channel: channel, log: log, reported: reported,
		slots:     make(chan struct{}, maxInFlight),
		lastTID:   rand.Uint32(),
		pending:   make(map[uint32]chan<- ib.MAD),
		restarted: make(chan struct{}),
	}
	c.ctx, c.cancel = context.WithCancel(ctx)
	c.receiving.Go(c.receive)
	return c, nil
}

func (c *client) close() error {
	c.cancel()
	for range maxInFlight { // with every slot taken, nobody is using the channel
		c.slots <- struct{}{}
	}
	err := c.channel.Close()
	c.receiving.Wait()
	return err
}

// restart has the requests in flight start over at once, since the port or the
// SA has changed.
func (c *client) restart() {
	c.redirect.Store(nil)
	c.mu.Lock()
	defer c.mu.Unlock()
	close(c.restarted)
	c.restarted = make(chan struct{})
}

// do asks until it has an answer. The SA's refusal is an [ib.MADStatus].
func (c *client) do(ctx context.Context, r request) error {
	defer c.requests.Add(-1)
	if c.requests.Add(1) > maxInFlight+maxWaiting {
		return fmt.Errorf("%w: %d on %s: check its load and its log", ErrOverloaded, maxWaiting, c.port)
	}
	select {
	case c.slots <- struct{}{}:
		defer func() { <-c.slots }()
	case <-ctx.Done():
		return ctx.Err()
	case <-c.ctx.Done():
		return errClosed
	}

	x := exchange{client: c, request: r, replies: make(chan ib.MAD, 4)}
	defer x.forgetTIDs()
	x.start()
	for ctx.Err() == nil && c.ctx.Err() == nil {
		if time.Now().After(x.deadline) {
			return x.giveUp()
		}
		if err := x.send(); err != nil {
			return err
		}
		if done, err := x.await(ctx); done {
			return err
		}
	}
	if c.ctx.Err() != nil {
		return errClosed
	}
	return ctx.Err()
}

// An exchange is a request in flight.
type exchange struct {
	*client
	request
	replies   chan ib.MAD
	tids      []uint32
	stale     <-chan struct{} // closed by restart
	deadline  time.Time
	repeat    time.Duration
	redirects int
	fault     error // of the last attempt that had more than silence to show
}

func (x *exchange) start() {
	x.forgetTIDs()
	for len(x.replies) > 0 {
		<-x.replies
	}
	x.deadline, x.repeat, x.fault = time.Now().Add(x.patience), firstRepeat, nil
	x.mu.Lock()
	defer x.mu.Unlock()
	x.stale = x.restarted
}

func (x *exchange) forgetTIDs() {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, tid := range x.tids {
		delete(x.pending, tid)
	}
	x.tids = nil
}

func (x *exchange) send() error {
	to, err := x.destination()
	if err == nil && x.allowed != nil {
		err = x.allowed()
	}
	if err != nil {
		return err
	}
	// Each attempt has its own ID, as the kernel refuses one that is outstanding.
	x.mu.Lock()
	x.lastTID++
	tid := x.lastTID
	x.pending[tid] = x.replies
	x.mu.Unlock()
	x.tids = append(x.tids, tid)

	mad := ib.MAD{Method: x.method, TID: uint64(tid), Attribute: x.attribute, ComponentMask: x.mask, Data: x.record}
	if err := x.channel.Send(to, mad.Marshal(), x.patience); err != nil {
		x.fault = err // as good as lost: the link may be coming up
	}
	return nil
}

// await waits out one attempt, and reports whether it ended the request.
func (x *exchange) await(ctx context.Context) (done bool, err error) {
	timer := time.NewTimer(jitter(x.repeat))
	defer timer.Stop()
	heard := false
	for {
		select {
		case reply := <-x.replies:
			if !x.isAnsweredBy(reply.Method) {
				continue
			}
			if reply.Status == ib.StatusRedirect {
				err := x.follow(reply)
				return err != nil, err
			}
			if reply.Attribute != x.attribute {
				continue
			}
			heard = true
			if x.accept(reply) {
				return true, reply.Status.Err()
			}
			continue
		case <-timer.C:
			x.repeat = min(2*x.repeat, lastRepeat)
			if !heard {
				x.findSM()
				if x.instead != 0 {
					x.method, x.instead = x.instead, x.method
				}
			}
		case <-x.stale:
			x.start()
		case <-ctx.Done():
		case <-x.ctx.Done():
		}
		return false, nil
	}
}

func (r request) isAnsweredBy(method ib.Method) bool {
	return method == r.method.Response() || r.instead != 0 && method == r.instead.Response()
}

// accept reports whether reply is the SA's last word.
func (x *exchange) accept(reply ib.MAD) bool {
	switch {
	case reply.Status&ib.StatusBusy != 0:
		x.fault = errors.New("it says that it is busy")
	case reply.Status == ib.StatusOK && x.read != nil:
		x.fault = x.read(reply)
	default:
		x.fault = nil
	}
	if x.fault == nil {
		x.answers.Add(1)
	}
	if x.instead != 0 && (reply.Status == ib.StatusOK || reply.Status == ib.StatusNoRecords) {
		x.findByGet.Store(reply.Method == ib.MethodGet.Response())
	}
	return x.fault == nil
}

func (x *exchange) follow(reply ib.MAD) error {
	if x.redirects++; x.redirects > maxRedirects {
		x.redirect.Store(nil)
		return fmt.Errorf("the subnet manager redirected one request %d times: check its configuration", x.redirects)
	}
	to, err := redirectAddress(x.port.Info(), reply.Data)
	if err != nil {
		return fmt.Errorf("follow the subnet manager's redirection: %w", err)
	}
	x.redirect.Store(&to)
	return nil
}

func (x *exchange) giveUp() error {
	cause := ""
	if x.fault != nil {
		cause = fmt.Sprintf(" (%v)", x.fault)
	}
	return fmt.Errorf("%w on %s at LID %#x%s: check with `sminfo` that one runs, and read its log", ErrNoAnswer, x.port, x.port.Info().SMLID, cause)
}

func (c *client) destination() (hermon.MADAddress, error) {
	if err := checkActive(c.port); err != nil {
		return hermon.MADAddress{}, err
	}
	if to := c.redirect.Load(); to != nil {
		return *to, nil
	}
	return saAddress(c.port)
}

// findSM follows a timeout, since ConnectX raises no event when the SM moves.
func (c *client) findSM() {
	c.redirect.Store(nil)
	c.mu.Lock()
	recent := time.Since(c.refreshed) < firstRepeat/2
	if !recent {
		c.refreshed = time.Now()
	}
	c.mu.Unlock()
	if !recent {
		_, _ = c.port.Refresh() // a card that cannot answer raises a fatal event
	}
}
