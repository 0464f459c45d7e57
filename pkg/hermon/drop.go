package hermon

// A DropReason says why a card let a packet go. A provider may have more of them.
type DropReason string

// The reasons that InfiniBand cards count.
const (
	DropNoReceive DropReason = "no_receive"
	DropPKey      DropReason = "pkey"
	DropQKey      DropReason = "qkey"
	DropMalformed DropReason = "malformed"
	DropDamaged   DropReason = "damaged"
	DropNotSent   DropReason = "not_sent"
)

// Drops returns the card's own counts. A real card keeps them for all programs together,
// and asks its firmware for each.
func (p *Port) Drops() map[DropReason]uint64 {
	p.device.querying.Lock()
	defer p.device.querying.Unlock()
	if p.device.checkOpen() != nil {
		return nil
	}
	return p.device.driver.QueryDrops(p.number)
}
