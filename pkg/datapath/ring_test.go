package datapath

import "testing"

func TestManySendersCannotUseUpTheWindowUnseen(t *testing.T) {
	class := Class{Size: 1, Count: 256}
	for connections, want := range map[int]int{0: smallestWindow, 100: 100 + smallestWindow, 512: class.Count} {
		r := Ring{number: ConnectionRing}
		r.stock, _ = carve(class, make([]byte, class.Count))
		if got := r.shortfall(connections, 0); got != want {
			t.Errorf("%d buffers are posted for %d connections, want %d", got, connections, want)
		}
	}
}
