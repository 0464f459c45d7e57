package hermon

// An SRQ holds receive buffers for many queue pairs. Completions go to the CQ of
// the queue pair that took the buffer.
type SRQ struct {
	object
	device *Device
	driver SRQDriver
	depth  int
}

// CreateSRQ makes a shared receive queue.
func (pd *PD) CreateSRQ(depth int) (*SRQ, error) {
	if err := checkSize("shared receive queue", depth, pd.device.info.MaxSRQDepth); err != nil {
		return nil, err
	}
	srq := &SRQ{device: pd.device}
	err := srq.create("shared receive queue", func() (err error) {
		srq.driver, srq.depth, err = pd.driver.CreateSRQ(depth)
		return explainPinning("create a shared receive queue", err)
	}, &pd.object)
	if err != nil {
		return nil, err
	}
	return srq, nil
}

// Depth returns what the card granted: at least the depth asked for.
func (srq *SRQ) Depth() int { return srq.depth }

// PostReceive offers buffers and returns how many the queue took.
func (srq *SRQ) PostReceive(batch []Receive) (int, error) {
	posted, err := srq.driver.PostReceive(batch)
	return posted, explainPost(err)
}

// Close frees the queue, unless a queue pair uses it.
func (srq *SRQ) Close() error { return srq.destroy(srq.driver) }
