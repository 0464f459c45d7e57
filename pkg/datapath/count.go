package datapath

// A Count is a number of packets, and their bytes past the link's header.
type Count struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

// Add counts one packet.
func (c *Count) Add(bytes int) { c.Merge(Count{1, uint64(bytes)}) }

// Merge adds another count.
func (c *Count) Merge(other Count) {
	c.Packets += other.Packets
	c.Bytes += other.Bytes
}
