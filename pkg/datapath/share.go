package datapath

import (
	"bytes"
	"os"
	"strconv"
	"time"
)

// A share says how a thread has fared with the scheduler. Unlike a clock, it leaves out
// the hypervisor's time and the card's, and includes the wait after a wake-up.
type share struct{ ran, waited time.Duration }

// A shareMeter reads the share of the thread that opened it. On a kernel that does not
// keep count, every share is zero.
type shareMeter struct {
	file  *os.File
	text  [64]byte
	total share
}

func (m *shareMeter) open()  { m.file, _ = os.Open("/proc/thread-self/schedstat") }
func (m *shareMeter) close() { _ = m.file.Close() }

// take returns the share since the last call.
func (m *shareMeter) take() share {
	n, _ := m.file.ReadAt(m.text[:], 0)
	rest, before := m.text[:n], m.total
	for _, field := range [...]*time.Duration{&m.total.ran, &m.total.waited} {
		var digits []byte
		digits, rest, _ = bytes.Cut(rest, []byte(" "))
		if nanoseconds, err := strconv.ParseInt(string(digits), 10, 64); err == nil {
			*field = time.Duration(nanoseconds)
		}
	}
	return share{m.total.ran - before.ran, m.total.waited - before.waited}
}
