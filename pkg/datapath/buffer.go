package datapath

import "time"

// A Buffer is a piece of a worker's registered memory. It goes back to where it
// came from with its last release.
type Buffer struct {
	Bytes []byte
	home  *stock
	index int
	refs  int
}

// Retain keeps the buffer for one more Release.
func (b *Buffer) Retain() { b.refs++ }

// Release gives up one reference.
func (b *Buffer) Release() {
	if b.refs--; b.refs == 0 {
		b.home.free = append(b.home.free, b)
		b.home.starved = false
	}
}

// Scarce reports whether buffers of this size are running out, so that those who
// hold some already should leave the rest to others.
func (b *Buffer) Scarce() bool { return len(b.home.free) < len(b.home.all)/4 }

// A stock holds the buffers of one class.
type stock struct {
	size int
	all  []Buffer
	free []*Buffer // a stack, so the next one out is the likeliest to be in cache
	// starved is set when waiting for a buffer was in vain, until one comes back.
	starved bool
}

// carve makes a stock from the front of memory and returns what is left.
func carve(class Class, memory []byte) (*stock, []byte) {
	s := &stock{size: class.Size, all: make([]Buffer, class.Count), free: make([]*Buffer, class.Count)}
	for i := range s.all {
		s.all[i] = Buffer{Bytes: memory[:class.Size:class.Size], home: s, index: i}
		s.free[i], memory = &s.all[i], memory[class.Size:]
	}
	return s, memory
}

func (s *stock) take() *Buffer {
	if len(s.free) == 0 {
		return nil
	}
	b := s.free[len(s.free)-1]
	s.free, b.refs = s.free[:len(s.free)-1], 1
	return b
}

// bufferPatience is far longer than a working card takes to send the whole pool.
const bufferPatience = 100 * time.Millisecond

func (w *Worker) stockFor(size int) *stock {
	for _, s := range w.pool {
		if size <= s.size {
			return s
		}
	}
	return nil
}

// HasBuffer reports whether Allocate would return one at once.
func (w *Worker) HasBuffer(size int) bool {
	s := w.stockFor(size)
	return s != nil && len(s.free) > 0
}

// Allocate returns a send buffer of at least size bytes, waiting for sends to
// complete if need be. It returns nil if none is so large or none comes back.
func (w *Worker) Allocate(size int) *Buffer {
	s := w.stockFor(size)
	if s == nil {
		return nil
	}
	if len(s.free) == 0 && !s.starved {
		s.starved = !w.await(bufferPatience, func() bool { return len(s.free) > 0 })
	}
	return s.take()
}
