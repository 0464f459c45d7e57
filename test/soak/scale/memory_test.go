//go:build soak

package scale

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/ib-cni/ib-cni/test/lab"
	"github.com/ib-cni/ib-cni/test/lab/scene"
)

const mebibyte = 1 << 20

// A footprint is an agent's memory, in bytes.
type footprint struct {
	process    int // resident heap, stacks, program and BPF maps
	registered int // what a card would pin
	rings      int // of the packet sockets
	queued     int // frames that wait in them
	// model is the software fabric's rings and peers' buffers, which the agent has mapped
	// where a card would have a wire. It is not part of the total.
	model int
}

func (f footprint) total() int { return f.process + f.registered + f.rings + f.queued }

// raiseTo takes the peak of each part, even if they come at different times.
func (f *footprint) raiseTo(g footprint) {
	*f = footprint{max(f.process, g.process), max(f.registered, g.registered), max(f.rings, g.rings), max(f.queued, g.queued), max(f.model, g.model)}
}

func (f footprint) String() string {
	return fmt.Sprintf("%d MiB: process %d, registered %d, socket rings %d, socket queues %d (and the model's wire, %d)",
		f.total()/mebibyte, f.process/mebibyte, f.registered/mebibyte, f.rings/mebibyte, f.queued/mebibyte, f.model/mebibyte)
}

func measure(t *testing.T, node *lab.Node) (f footprint) {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", node.Agent.PID()))
	scene.Must(t, err)
	var part *int
	var field string
	for line := range strings.Lines(string(text)) {
		words := strings.Fields(line)
		switch {
		case words[0] == field:
			*part += number(t, words[1]) << 10
		case strings.HasSuffix(words[0], ":"):
		case strings.Contains(line, "wire.Memory") && words[1] == "rw-s":
			part, field = &f.registered, "Rss:"
		case strings.Contains(line, "memfd:ib-fabric"):
			part, field = &f.model, "Rss:"
		case strings.Contains(line, "socket:["):
			part, field = &f.rings, "Size:"
		default:
			part, field = &f.process, "Rss:"
		}
	}
	pins, err := filepath.Glob(filepath.Join(node.RunDir, "netns", "*"))
	scene.Must(t, err)
	for _, pin := range pins {
		scene.Must(t, (&lab.Namespace{Path: pin}).Do(func() (err error) {
			text, err = os.ReadFile("/proc/thread-self/net/packet")
			return err
		}))
		const rmemColumn = 6
		for _, line := range strings.Split(strings.TrimSpace(string(text)), "\n")[1:] {
			f.queued += number(t, strings.Fields(line)[rmemColumn])
		}
	}
	return f
}

func number(t *testing.T, text string) int {
	t.Helper()
	n, err := strconv.Atoi(text)
	scene.Must(t, err)
	return n
}
