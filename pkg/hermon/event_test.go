package hermon

import (
	"testing"
	"time"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// watch returns a port's events. The subscriber stalls until each is taken.
func watch(t *testing.T, port *Port) <-chan Event {
	events := make(chan Event)
	t.Cleanup(port.Subscribe(func(event Event) {
		select {
		case events <- event:
		case <-t.Context().Done():
		}
	}).Close)
	return events
}

func wantEvent(t *testing.T, events <-chan Event, want Event) {
	t.Helper()
	select {
	case got := <-events:
		if got != want {
			t.Fatalf("got event %+v, want %+v", got, want)
		}
	case <-time.After(time.Minute):
		t.Fatalf("no event %+v", want)
	}
}

func TestEventsKeepTheirOrderPastASlowSubscriber(t *testing.T) {
	card := newFakeCard()
	port := newRig(t, card).device.Ports()[0]
	slow, quick := watch(t, port), watch(t, port)
	const count = ib.QPN(500)
	for qpn := range count {
		card.events <- Event{Kind: EventQPFailed, QPN: qpn}
	}
	for _, events := range []<-chan Event{quick, slow} {
		for qpn := range count {
			wantEvent(t, events, Event{Kind: EventQPFailed, QPN: qpn})
		}
	}
}

func TestAPortEventFollowsTheNewView(t *testing.T) {
	card := newFakeCard()
	ports := newRig(t, card).device.Ports()
	first, second := watch(t, ports[0]), watch(t, ports[1])
	card.locked(func() { card.port.LID = 99 })
	moved, drained := Event{Kind: EventLIDChanged, Port: 2}, Event{Kind: EventQPDrained, QPN: 5}
	card.events <- moved
	wantEvent(t, second, moved)
	if lid := ports[1].Info().LID; lid != 99 {
		t.Errorf("the subscriber saw LID %d", lid)
	}
	card.events <- drained
	wantEvent(t, first, drained) // and not the other port's event
}

func TestAVanishedCardFailsForEverySubscriber(t *testing.T) {
	card := newFakeCard()
	device := newRig(t, card).device
	early := watch(t, device.Ports()[0])
	close(card.events)
	wantEvent(t, early, Event{Kind: EventDeviceFatal})
	if !device.Failed() {
		t.Error("the card does not count as failed")
	}
	wantEvent(t, watch(t, device.Ports()[1]), Event{Kind: EventDeviceFatal})
}

func TestAClosedSubscriptionHearsNothing(t *testing.T) {
	card := newFakeCard()
	r := newRig(t, card)
	port, event := r.device.Ports()[0], Event{Kind: EventPortDown, Port: 1}
	subscription := port.Subscribe(func(event Event) { t.Errorf("got %+v", event) })
	subscription.Close()
	subscription.Close()
	witness := watch(t, port)
	card.events <- event
	wantEvent(t, witness, event)
	wantError(t, "closing", r.Unwind(), nil)
	if r.device.Failed() {
		t.Error("closing the card counted as its failure")
	}
}
