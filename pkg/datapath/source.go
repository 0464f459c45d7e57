package datapath

import (
	"fmt"
	"slices"
)

const (
	readFrames = 64
	// readBytes keeps a batch in the core's cache, and the card busy meanwhile.
	readBytes = 192 << 10
)

type source struct {
	uplink      Uplink
	transmitter Transmitter
}

type readBatch struct {
	lengths [readFrames]int
	frames  [readFrames][]byte
	buffers [readFrames]*Buffer
}

// AddUplink has the worker pass an uplink's frames to a transmitter.
func (w *Worker) AddUplink(uplink Uplink, transmitter Transmitter) error {
	for _, fd := range uplink.FDs() {
		if err := w.waker.watch(fd); err != nil {
			w.RemoveUplink(uplink)
			return fmt.Errorf("watch an uplink: %w", err)
		}
	}
	w.sources = append(w.sources, source{uplink, transmitter})
	return nil
}

// RemoveUplink leaves an uplink's frames to whoever reads it next.
func (w *Worker) RemoveUplink(uplink Uplink) {
	for _, fd := range uplink.FDs() {
		w.waker.forget(fd)
	}
	w.sources = slices.DeleteFunc(w.sources, func(s source) bool { return s.uplink == uplink })
}

// readUplinks gives each uplink one batch, so that no partition starves another.
func (w *Worker) readUplinks() (frames int) {
	for _, s := range w.sources {
		if waiting := s.uplink.Peek(w.reading.lengths[:]); waiting > 0 {
			frames += w.read(s, w.reading.lengths[:waiting])
		}
	}
	return frames
}

// read puts each frame straight into registered memory of the right size.
func (w *Worker) read(s source, lengths []int) int {
	frames, buffers, total := w.reading.frames[:0], w.reading.buffers[:0], 0
	for _, length := range lengths {
		buffer := w.Allocate(length)
		if buffer == nil {
			break
		}
		frames, buffers = append(frames, buffer.Bytes[:length]), append(buffers, buffer)
		if total += length; total >= readBytes || buffer.Scarce() {
			break
		}
	}
	if len(frames) == 0 {
		_ = s.uplink.Read(append(frames, nil)) // lost either way
		s.transmitter.Lost(1)
		return 1
	}
	err := s.uplink.Read(frames)
	if err != nil {
		s.transmitter.Lost(len(frames))
	}
	for i, buffer := range buffers {
		if err == nil {
			s.transmitter.Transmit(frames[i], buffer)
		}
		buffer.Release()
	}
	return len(frames)
}
