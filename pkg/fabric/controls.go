package fabric

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/ib-cni/ib-cni/pkg/hermon/soft/wire"
	"github.com/ib-cni/ib-cni/pkg/ib"
)

// Controls look at a fabric and break it, from the switch's process or another.
// A call returns once the switch has changed; cards hear of it a moment later.
type Controls struct {
	execute func(command) (Status, error)
}

type verb string

const (
	verbStatus         verb = "status"
	verbLinkUp         verb = "link up"
	verbLinkDown       verb = "link down"
	verbRestartSM      verb = "restart the subnet manager"
	verbChangeLID      verb = "change the LID"
	verbSetPrefix      verb = "set the subnet prefix"
	verbFailSend       verb = "fail the next sends"
	verbFailQueuePairs verb = "fail the queue pairs"
	verbFailDevice     verb = "fail the device"
	verbFillGroups     verb = "fill the multicast table"
	verbUnplug         verb = "unplug"
	verbReplug         verb = "replug"
	verbImpair         verb = "set loss and delay"
)

type command struct {
	Verb    verb
	GUID    ib.GUID
	Restart Restart
	Prefix  uint64
	Loss    float64
	Delay   time.Duration
}

// A Restart says how the subnet manager comes back.
type Restart struct {
	// Silent leaves out ClientReregister, so nobody is told that memberships are gone.
	Silent bool
	// NewLID makes it a failover: the manager's LID changes, with no event.
	NewLID bool
	// Away is how long MADs go unanswered first. Forwarding goes on meanwhile.
	Away time.Duration
}

// NewClient returns the controls of the switch in dir. Each call connects anew.
func NewClient(dir string) Controls {
	return Controls{func(c command) (status Status, err error) {
		body, err := json.Marshal(c)
		if err != nil {
			return status, fmt.Errorf("%s: %w", c.Verb, err)
		}
		conn, err := wire.Dial(dir)
		if err != nil {
			return status, fmt.Errorf("no switch answers in %s (%w): start one with `ib-fabric run`", dir, errors.Unwrap(err))
		}
		defer conn.Close()
		answer, err := conn.Ask(wire.Message{Kind: wire.KindCommand, Body: body})
		if err != nil {
			return status, fmt.Errorf("the switch in %s gave no answer: %w", dir, err)
		}
		wire.CloseAll(answer.Files)
		if answer.Kind != wire.KindCommand {
			return status, errors.New(answer.Error)
		}
		err = json.Unmarshal(answer.Body, &status)
		return status, err
	}}
}

func (c Controls) do(what command) error {
	_, err := c.execute(what)
	return err
}

// Status describes the fabric.
func (c Controls) Status() (Status, error) { return c.execute(command{Verb: verbStatus}) }

// SetLink plugs or pulls a port's cable. A port that goes down loses its memberships.
func (c Controls) SetLink(guid ib.GUID, up bool) error {
	if up {
		return c.do(command{Verb: verbLinkUp, GUID: guid})
	}
	return c.do(command{Verb: verbLinkDown, GUID: guid})
}

// RestartSM replaces the subnet manager with one that knows no memberships.
func (c Controls) RestartSM(restart Restart) error {
	return c.do(command{Verb: verbRestartSM, Restart: restart})
}

// ChangeLID gives a port a LID that no port has had. Only that port gets an event.
func (c Controls) ChangeLID(guid ib.GUID) error {
	return c.do(command{Verb: verbChangeLID, GUID: guid})
}

// SetSubnetPrefix changes the upper half of every port's GID.
func (c Controls) SetSubnetPrefix(prefix uint64) error {
	return c.do(command{Verb: verbSetPrefix, Prefix: prefix})
}

// FailSends fails the next send of each datagram queue pair on a port, which puts it in SQE.
func (c Controls) FailSends(guid ib.GUID) error {
	return c.do(command{Verb: verbFailSend, GUID: guid})
}

// FailQPs puts every queue pair on a port in ERR, with an event for each.
//
//nolint:revive // queue pairs, not queries per second
func (c Controls) FailQPs(guid ib.GUID) error {
	return c.do(command{Verb: verbFailQueuePairs, GUID: guid})
}

// FailDevice gives a card a fatal error, whose reset costs the port its
// memberships. The card fails all calls until closed, and can be opened again.
func (c Controls) FailDevice(guid ib.GUID) error {
	return c.do(command{Verb: verbFailDevice, GUID: guid})
}

// FillGroups takes the free entries of a card's multicast table, as its other users
// might, until the card is opened again.
func (c Controls) FillGroups(guid ib.GUID) error {
	return c.do(command{Verb: verbFillGroups, GUID: guid})
}

// Unplug takes a card out of its machine: it fails, and its provider stops listing it.
func (c Controls) Unplug(guid ib.GUID) error { return c.do(command{Verb: verbUnplug, GUID: guid}) }

// Replug undoes Unplug.
func (c Controls) Replug(guid ib.GUID) error { return c.do(command{Verb: verbReplug, GUID: guid}) }

// Impair loses a share, from 0 to 1, of all packets, acknowledgements and MADs,
// and delays packets and MADs. Zeros mend the fabric.
func (c Controls) Impair(loss float64, delay time.Duration) error {
	return c.do(command{Verb: verbImpair, Loss: loss, Delay: delay})
}
