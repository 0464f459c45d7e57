package hermon

import (
	"sync"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// An EventKind is something that happened to a card outside any request.
type EventKind string

// Events of a port.
const (
	EventPortActive  EventKind = "port active"
	EventPortDown    EventKind = "port down"
	EventLIDChanged  EventKind = "LID changed"
	EventGIDChanged  EventKind = "GID changed"
	EventPKeyChanged EventKind = "P_Key table changed"
	EventSMChanged   EventKind = "subnet manager changed"
	EventReregister  EventKind = "subnet manager asks to reregister"
)

// Events of a queue pair.
const (
	EventQPFailed EventKind = "queue pair failed"
	// EventQPDrained says that a queue pair in ERR will take nothing more from
	// its shared receive queue.
	EventQPDrained EventKind = "queue pair drained"
)

// Events of the whole card. After either, [Device.Failed] is true.
const (
	EventQueueFailed EventKind = "completion or shared receive queue failed"
	EventDeviceFatal EventKind = "fatal device error"
)

// An Event names its port or its queue pair, or neither if it concerns the card.
type Event struct {
	Kind EventKind
	Port PortNumber
	QPN  ib.QPN
}

// A Subscription delivers events in order on a goroutine of its own, so a slow
// subscriber delays no other.
type Subscription struct {
	port *Port
	wake chan struct{}
	done chan struct{}

	closing sync.Once

	mu      sync.Mutex
	pending []Event
}

// Subscribe calls handle with the port's events and those of its card and the
// card's queue pairs. On a card that has failed already, it starts with
// [EventDeviceFatal].
func (p *Port) Subscribe(handle func(Event)) *Subscription {
	s := &Subscription{port: p, wake: make(chan struct{}, 1), done: make(chan struct{})}
	p.device.subscribersMu.Lock()
	p.device.subscribers[s] = struct{}{}
	if p.device.Failed() {
		s.enqueue(Event{Kind: EventDeviceFatal})
	}
	p.device.subscribersMu.Unlock()
	go func() {
		defer close(s.done)
		for range s.wake {
			s.mu.Lock()
			events := s.pending
			s.pending = nil
			s.mu.Unlock()
			for _, event := range events {
				handle(event)
			}
		}
	}()
	return s
}

// Close returns once the handler has run for the last time, so the handler must
// not call it.
func (s *Subscription) Close() {
	d := s.port.device
	d.subscribersMu.Lock()
	delete(d.subscribers, s)
	d.subscribersMu.Unlock()
	s.closing.Do(func() { close(s.wake) })
	<-s.done
}

func (d *Device) readEvents() {
	defer close(d.eventsDone)
	for {
		event, err := d.driver.NextEvent()
		if err != nil {
			// Unless we closed it, the card was taken from under us.
			if d.checkOpen() == nil {
				d.publish(Event{Kind: EventDeviceFatal})
			}
			return
		}
		if port, err := d.Port(event.Port); err == nil {
			_, _ = port.Refresh() // a card that cannot answer raises a fatal event next
		}
		d.publish(event)
	}
}

func (d *Device) publish(event Event) {
	if event.Kind == EventDeviceFatal || event.Kind == EventQueueFailed {
		d.failed.Store(true)
	}
	d.subscribersMu.Lock()
	defer d.subscribersMu.Unlock()
	for s := range d.subscribers {
		if event.Port == 0 || event.Port == s.port.number {
			s.enqueue(event)
		}
	}
}

func (s *Subscription) enqueue(event Event) {
	s.mu.Lock()
	s.pending = append(s.pending, event)
	s.mu.Unlock()
	select {
	case s.wake <- struct{}{}:
	default:
	}
}
