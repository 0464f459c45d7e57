package hermon

import (
	"fmt"
	"time"
)

// A Channel lets a goroutine sleep until one of its CQs has work.
//
// To sleep without missing any: arm each CQ, poll each once more, wait for FD to
// be readable, then Drain.
type Channel struct {
	object
	device *Device
	driver ChannelDriver
}

// CreateChannel makes a completion channel.
func (d *Device) CreateChannel() (*Channel, error) {
	c := &Channel{device: d}
	err := c.create("completion channel", func() (err error) {
		if c.driver, err = d.driver.CreateChannel(); err != nil {
			return fmt.Errorf("create a completion channel: %w", err)
		}
		return nil
	}, &d.object)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// FD returns a descriptor to poll for reading. It may be readable without cause.
func (c *Channel) FD() int { return c.driver.FD() }

// Drain acknowledges the pending signals. It does not block.
func (c *Channel) Drain() error { return c.driver.Drain() }

// Close frees the channel, unless a CQ uses it.
func (c *Channel) Close() error { return c.destroy(c.driver) }

// Moderation delays a CQ's signal until Count completions wait or the first has
// waited for Period. The zero value signals at once.
type Moderation struct {
	Count  int
	Period time.Duration
}

// CQConfig describes a completion queue.
type CQConfig struct {
	// Size must cover every request that can complete before the next poll, since
	// an overrun is fatal.
	Size    int
	Channel *Channel // nil for a CQ that is only polled
	// Moderation is cut down to what the card can do, which may be nothing.
	Moderation Moderation
}

// A CQ is a completion queue.
type CQ struct {
	object
	device  *Device
	driver  CQDriver
	granted CQConfig
}

// CreateCQ makes a completion queue.
func (d *Device) CreateCQ(config CQConfig) (*CQ, error) {
	if err := checkSize("completion queue", config.Size, d.info.MaxCQSize); err != nil {
		return nil, err
	}
	parents := []*object{&d.object}
	var channel ChannelDriver
	if config.Channel != nil {
		if config.Channel.device != d {
			return nil, fmt.Errorf("%w: the completion channel belongs to another card", ErrInvalid)
		}
		parents, channel = append(parents, &config.Channel.object), config.Channel.driver
	}
	cq := &CQ{device: d, granted: CQConfig{Channel: config.Channel}}
	err := cq.create("completion queue", func() (err error) {
		cq.driver, cq.granted.Size, err = d.driver.CreateCQ(config.Size, channel)
		return explainPinning("create a completion queue", err)
	}, parents...)
	if err != nil {
		return nil, err
	}
	limit := d.info.MaxModeration
	wanted := Moderation{Count: min(config.Moderation.Count, limit.Count), Period: min(config.Moderation.Period, limit.Period)}
	// A refusal costs only interrupts: some firmware advertises more than it does.
	if wanted.Count > 0 && wanted.Period > 0 && cq.driver.Moderate(wanted.Count, wanted.Period) == nil {
		cq.granted.Moderation = wanted
	}
	return cq, nil
}

// Granted returns what the card gave: at least the size asked for.
func (cq *CQ) Granted() CQConfig { return cq.granted }

// Poll moves waiting completions into batch and returns their number.
func (cq *CQ) Poll(batch []Completion) (int, error) { return cq.driver.Poll(batch) }

// Arm asks for one signal on the channel, at the next completion. Those already
// waiting give none.
func (cq *CQ) Arm() error {
	if cq.granted.Channel == nil {
		return fmt.Errorf("%w: the completion queue has no channel", ErrInvalid)
	}
	return cq.driver.Arm()
}

// Close frees the queue, unless a queue pair uses it.
func (cq *CQ) Close() error { return cq.destroy(cq.driver) }
